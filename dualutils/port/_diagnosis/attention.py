"""Attention's head count, mask and scale, read from each side's attention weights."""

import math
from collections.abc import Iterator

import numpy as np

from dualutils.port._diagnosis.stretch import Cause, Side, Stretch
from dualutils.port._search import softmax
from dualutils.port._search.alignment import relative_error
from dualutils.port._views import Values


def attention(stretch: Stretch) -> Iterator[Cause]:
    if not stretch.differs:
        return
    torch, flax = _weights(stretch.torch), _weights(stretch.flax)
    if torch is None or flax is None or torch.shape[-2:] != flax.shape[-2:]:
        return
    if torch.size != flax.size:
        batch = next((len(x) for x in (torch, flax) if x.ndim == 4), 1)
        theirs, ours = (math.prod(x.shape[:-2]) // batch for x in (torch, flax))
        yield Cause(
            f"Flax's attention has {ours} heads, torch's has {theirs}. Use num_heads={theirs}."
        )
        return
    torch, flax = (x.reshape(-1, *x.shape[-2:]).astype(np.float64) for x in (torch, flax))
    if relative_error(flax, torch) <= stretch.tolerance:
        return
    causes = [*_mask(torch == 0, flax == 0), *_scale(torch, flax)]
    yield from causes or [
        Cause(
            "The attention weights differ, but not by a mask or a scale. Compare the position "
            "encodings and biases, and how the heads are split."
        )
    ]


def _weights(side: Side) -> Values | None:
    node = softmax.find(side.activations, side.activations.__getitem__)
    return side.activations[node] if node else None


def _mask(torch: Values, flax: Values) -> Iterator[Cause]:
    future = np.triu(np.ones(torch.shape[-2:], bool), 1)
    is_torch_causal, is_flax_causal = (future.any() and x[:, future].all() for x in (torch, flax))
    if is_torch_causal and not is_flax_causal:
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
