"""Attention's head count, mask and scale, read from each side's attention weights."""

import math
from collections.abc import Iterator

import numpy as np

from dualutils.port._diagnosis.stretch import Cause, Side, Stretch
from dualutils.port._matching.alignment import relative_error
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
    for node, x in side.activations.items():
        is_normalised = node.op == "div" or "softmax" in node.op
        if is_normalised and x.ndim > 1 and (x >= 0).all() and np.allclose(x.sum(-1), 1, 0, 1e-4):
            return x
    return None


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
    """The logarithms of the weights are the logits, up to a constant in each row."""
    seen = (torch > 1e-30) & (flax > 1e-30)
    theirs, ours = (np.log(np.where(seen, x, 1)) for x in (torch, flax))
    count = np.maximum(seen.sum(-1, keepdims=True), 1)
    theirs, ours = (seen * (x - x.sum(-1, keepdims=True) / count) for x in (theirs, ours))
    ratio = (ours * theirs).sum() / max(np.square(theirs).sum(), 1e-30)
    if ratio > 0 and abs(ratio - 1) > 1e-3 and relative_error(ours, ratio * theirs) < 1e-2:
        yield Cause(
            f"Flax's attention logits are {ratio:.4g} times torch's, so the scale differs. "
            f"Multiply the queries by {1 / ratio:.4g}."
        )
