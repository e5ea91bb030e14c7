"""What a coarse pass yields: where the model looks, how sure it is, and how smooth its maps are."""

import math
from collections.abc import Iterable
from typing import cast

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData


def class_attention(
    layers: Iterable[ArrayT | HostData], *, momentum: float = 0.99, prefix: int = 1
) -> ArrayT:
    """The class token's attention to each patch, averaged over the heads and the layers.

    Args:
        layers: A `(B, heads, T, T)` attention map for each layer, first layer first.
        momentum: From zero, each layer moves the result by
            `A = momentum * A + (1 - momentum) * map`. So 0 gives the last layer alone.
        prefix: How many class and register tokens come before the patches. The class token is
            the first.

    Returns:
        `(B, T - prefix)`, in float32 or wider.

    >>> one_head = [[0.0, 0.25, 0.75], [1.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    >>> class_attention([[[one_head]]], momentum=0.5).tolist()
    [[0.125, 0.375]]
    """
    momentum = validation.number("momentum", momentum, 0, 1)
    prefix = validation.integer("prefix", prefix)
    if layers is None:
        raise TypeError("layers must be a sequence of attention maps, got None")
    # Named one by one, since dispatch would stack a list, and only one row of each map is needed.
    named = {f"layers[{i}]": layer for i, layer in enumerate(layers)}
    if not named:
        raise ValueError("layers must hold at least one attention map, got none")
    backend, maps = dispatch(**named)
    for name, layer in zip(named, maps, strict=True):
        validation.require_real(backend, name, layer)
        shape = tuple(layer.shape)
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ValueError(
                f"{name} must have shape (batch, heads, T, T), got {shape}. Pass one map as [map]"
            )
        if (shape[0], shape[3]) != (maps[0].shape[0], maps[0].shape[3]):
            raise ValueError(
                f"{name} must have the batch and tokens of layers[0], {tuple(maps[0].shape)}, "
                f"got {shape}"
            )
    if prefix > maps[0].shape[3]:
        raise ValueError(f"prefix must be at most the {maps[0].shape[3]} tokens, got {prefix}")
    return cast(ArrayT, _class_attention(backend, maps, momentum=momentum, prefix=prefix))


@formula(per_sample=True)
def _class_attention(backend: Backend, maps: list[Array], *, momentum: float, prefix: int) -> Array:
    average = 0.0
    for layer in maps:
        row = backend.xp.mean(backend.widen(layer[:, :, 0, prefix:]), axis=1)
        average = momentum * average + (1 - momentum) * row
    return average


def confident(logits: ArrayT | HostData, threshold: float | Array) -> ArrayT:
    """Whether each sample's top probability is at least a threshold. NaN is not.

    Args:
        logits: `(..., C)`, or log-probabilities, with at least two classes.
        threshold: A probability, as a number or a scalar array.

    Returns:
        `(...)` booleans.

    >>> confident([[4.0, 0.0], [0.1, 0.0]], 0.9).tolist()
    [True, False]
    """
    backend, (logits, level) = dispatch(logits=logits, threshold=threshold)
    validation.sample_shape(backend, logits, min_classes=2)
    class_labels.refuse_probabilities(backend, logits)
    validation.require_kind(backend, "threshold", level, "float", "int")
    if level.ndim != 0:
        raise ValueError(f"threshold must be a scalar, got shape {tuple(level.shape)}")
    if isinstance(threshold, (int, float)):
        validation.number("threshold", threshold, 0, 1)
    return cast(ArrayT, _confident(backend, logits, level))


@formula(per_sample=True)
def _confident(backend: Backend, logits: Array, threshold: Array) -> Array:
    xp = backend.xp
    logits = backend.widen(backend.stop_gradient(logits))
    # Unlike exp(log_softmax), this gives exactly 1 / n for n equal logits.
    top = 1 / xp.sum(xp.exp(logits - xp.max(logits, axis=-1, keepdims=True)), axis=-1)
    return top >= xp.astype(threshold, top.dtype)


def smoothness_loss(maps: ArrayT | HostData) -> ArrayT:
    """The mean absolute difference between neighbouring cells.

    Args:
        maps: `(B, A, C, H, W)`. Neighbours lie along H and W.

    Returns:
        `(B, C)`, averaged over A and over four directions: across, down and both diagonals. A
        direction with no neighbours adds 0.

    >>> smoothness_loss([[[[[0.0, 1.0], [0.0, 1.0]]]]]).tolist()
    [[0.75]]
    """
    backend, (maps,) = dispatch(maps=maps)
    validation.require_real(backend, "maps", maps)
    if maps.ndim != 5:
        raise ValueError(f"maps must have shape (B, A, C, H, W), got {tuple(maps.shape)}")
    return cast(ArrayT, _smoothness_loss(backend, maps))


@formula(per_sample=True)
def _smoothness_loss(backend: Backend, maps: Array) -> Array:
    maps = backend.widen(maps)

    def mean_size(steps: Array) -> Array:
        pairs = math.prod([steps.shape[axis] for axis in (1, 3, 4)])
        return backend.xp.sum(numerics.absolute(backend, steps), axis=(1, 3, 4)) / max(pairs, 1)

    across = mean_size(maps[..., :, 1:] - maps[..., :, :-1])
    down = mean_size(maps[..., 1:, :] - maps[..., :-1, :])
    down_right = mean_size(maps[..., 1:, 1:] - maps[..., :-1, :-1])
    down_left = mean_size(maps[..., 1:, :-1] - maps[..., :-1, 1:])
    return (across + down + down_right + down_left) / 4
