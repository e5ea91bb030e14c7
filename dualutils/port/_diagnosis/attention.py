"""Attention's heads, mask, scale and rotary embedding, read from each side's values."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from dualutils.port._diagnosis.stretch import Cause, Stretch
from dualutils.port._search import softmax
from dualutils.port._search.problem import TOLERANCE
from dualutils.port._search.rotary import rotations
from dualutils.port._views import Values


def attention(stretch: Stretch) -> Iterator[Cause]:
    # Slow frequencies show little on a short input, and less than half precision rounds.
    if stretch.error > TOLERANCE and (sentence := _rotary(stretch)):
        yield Cause(sentence)
        return
    if not stretch.differs or stretch.has_experts:  # A router's softmax is no attention.
        return
    sides = stretch.torch.activations, stretch.flax.activations
    torch, flax = (x[node] if (node := softmax.find(x, x.__getitem__)) else None for x in sides)
    if torch is None or flax is None or torch.shape[-2:] != flax.shape[-2:]:
        return
    batch = next((len(x) for x in (torch, flax) if x.ndim == 4), 1)
    if torch.size != flax.size:
        theirs, ours = (math.prod(x.shape[:-2]) // batch for x in (torch, flax))
        yield Cause(
            f"Flax's attention has {ours} heads, torch's has {theirs}. Use num_heads={theirs}."
        )
        return
    torch, flax = (x.reshape(-1, *x.shape[-2:]).astype(np.float64) for x in (torch, flax))
    # The two may hold their heads in different orders.
    distances = cdist(flax.reshape(len(flax), -1), torch.reshape(len(torch), -1)).min(axis=1)
    agrees = distances <= stretch.tolerance * np.linalg.norm(flax, axis=(1, 2))
    if (agreeing := agrees.mean()) == 1:
        return
    # A small error in every head may also leave some of them within the tolerance.
    stand_out = distances[~agrees].min() > 10 * distances[agrees].max(initial=0)
    heads = np.arange(len(torch) // batch)
    groups = [size for size in heads[2:] if len(heads) % size == 0]
    if stand_out and agreeing in (np.mean(heads // n == heads % (len(heads) // n)) for n in groups):
        yield Cause(
            "Only some heads attend as torch's do: the key heads are repeated in another order. "
            "transformers repeats them as 0, 0, 1, 1. Use jnp.repeat for that, not jnp.tile, or "
            "split the query heads as (key heads, group)."
        )
        return
    causes = [*_mask(torch == 0, flax == 0), *_scale(torch, flax)]
    yield from causes or [Cause("The attention weights differ, and the cause was not found.")]


def _rotary(stretch: Stretch) -> str | None:
    found = [next(rotations(s.nodes, s.value), None) for s in (stretch.torch, stretch.flax)]
    if found[0] is None or found[1] is None:
        return None
    (_, their_row), (x, row) = found[0], found[1]
    torch, flax = (np.arcsin(np.unique(sines).clip(0, 1))[::-1] for sines in (their_row, row))
    if len(torch) != len(flax):
        return f"Flax rotates {2 * len(flax)} of a head's features. Rotate {2 * len(torch)}."
    if not np.allclose(np.sin(flax), np.sin(torch), 1e-2, 1e-7):
        if (theirs := _base(torch)) and (ours := _base(flax)):
            return f"Flax's rotary base is {ours:,}, torch's is {theirs:,}. Use {theirs:,}."
        ratios = " to ".join(dict.fromkeys(f"{end(flax / torch):.3g}" for end in (min, max)))
        return (
            f"Flax's rotary frequencies are {ratios} times torch's. "
            "Scale them as torch does: see transformers' config.rope_parameters."
        )
    if not stretch.differs:
        return None
    turned, half = np.abs(stretch.flax.value(x)), len(flax)
    before = [np.abs(y) for y in stretch.flax.activations.values() if y.shape == turned.shape]
    pairs_halves = any(np.array_equal(np.roll(y, half, -1), turned) for y in before)
    if len(row) == 2 * half and pairs_halves != np.array_equal(row[:half], row[half:]):
        pairs, fix = ("halves", "concatenate") if pairs_halves else ("neighbours", "repeat")
        return f"Flax rotates {pairs}, but its angles are not paired so. Double them by jnp.{fix}."
    if np.abs(flax / torch - 1).max() > 1e-4 and stretch.tolerance == TOLERANCE:
        return "The rotary frequencies differ by a rounding. Load with dtype=; a cast rounds them."
    return None


def _base(frequencies: Values) -> int | None:
    """The base whose powers these are, to three digits."""
    powers = np.arange(len(frequencies)) / len(frequencies)
    base = frequencies[-1] ** (-1 / powers[-1])
    is_geometric = np.allclose(base**-powers, frequencies, 1e-2, 0)
    return round(float(f"{base:.3g}")) if is_geometric else None


def _mask(torch: Values, flax: Values) -> Iterator[Cause]:
    future = np.triu(np.ones(torch.shape[-2:], bool), 1)
    is_torch_causal, is_flax_causal = (future.any() and x[:, future].all() for x in (torch, flax))
    theirs, ours = ((~x).sum(-1).max() for x in (torch, flax))
    beyond = future | np.tri(*future.shape, -theirs, dtype=bool)
    if is_flax_causal and theirs != ours and (torch == beyond).all():
        yield Cause(f"A query sees {ours} keys in Flax, {theirs} in torch. Use torch's window.")
    elif is_torch_causal and not is_flax_causal:
        yield Cause("torch's attention is causal, and Flax's is not. Pass a causal mask.")
    elif is_flax_causal and not is_torch_causal:
        yield Cause("Flax's attention is causal, and torch's is not. Remove the causal mask.")
    elif (torch != flax).any():
        yield Cause(
            "The attention masks hide different positions. Flax's mask marks those to keep; a "
            "boolean mask for torch's MultiheadAttention marks those to hide."
        )


def _scale(torch: Values, flax: Values) -> Iterator[Cause]:
    ratio = softmax.logit_ratio(torch, flax)
    if ratio and abs(ratio - 1) > 1e-3:
        yield Cause(
            f"Flax's attention logits are {ratio:.4g} times torch's, so the scale differs. "
            f"Multiply the queries by {1 / ratio:.4g}."
        )
