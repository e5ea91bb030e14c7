"""Label distribution smoothing: loss weights from the smoothed density of the labels."""

import math
from typing import Any, Literal, cast

from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.imbalance import _bins, _window


def label_density(labels: ArrayT | HostData, edges: Array, *, window: Array = None) -> ArrayT:
    """The float32 count of labels in each bin, convolved with `window` as if zeros lay beyond.

    >>> label_density([1, 3, 3, 3, 3, 3], [0, 1, 2, 3, 4], window=[0.5, 1, 0.5]).tolist()
    [0.5, 1.0, 3.0, 5.0]
    """
    backend, labels = _read_labels(labels)
    return cast(
        ArrayT,
        _density(backend, labels, edges=_bins.read_edges(edges), window=_read_window(window)),
    )


@formula()
def _density(
    backend: Backend, labels: Array, *, edges: tuple[float, ...], window: tuple[float, ...]
) -> Array:
    counts = _bins.count(backend, _bins.assign(backend, labels, edges), len(edges) - 1)
    return _smooth(backend, backend.widen(counts), window)


def lds_weights(
    labels: ArrayT | HostData,
    edges: Array,
    *,
    reweight: Literal["sqrt_inv", "inverse"] = "sqrt_inv",
    window: Array = None,
    clip: tuple[float, float] | None = None,
) -> ArrayT:
    """A float32 loss weight for each label, higher where labels are rare, with a mean of 1.

    The count of each bin is clamped to `clip`, rooted for "sqrt_inv" (not for "inverse"),
    convolved with `window`, and inverted. The paper pairs "inverse" with `clip=(5, 1000)`.

    >>> lds_weights([0.2, 0.5, 0.7, 0.9, 1.5], [0, 1, 2], reweight="inverse").tolist()
    [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    backend, labels = _read_labels(labels)
    return cast(
        ArrayT,
        _weights(
            backend,
            labels,
            edges=_bins.read_edges(edges),
            root=validation.choice("reweight", reweight, ("sqrt_inv", "inverse")) == "sqrt_inv",
            window=_read_window(window),
            clip=_read_clip(clip),
        ),
    )


@formula(per_sample=True)
def _weights(
    backend: Backend,
    labels: Array,
    *,
    edges: tuple[float, ...],
    root: bool,
    window: tuple[float, ...],
    clip: tuple[float, float],
) -> Array:
    xp = backend.xp
    ids = _bins.assign(backend, labels, edges)
    counts = backend.widen(_bins.count(backend, ids, len(edges) - 1))
    clipped = numerics.clip(backend, counts, *clip)
    density = _smooth(backend, xp.sqrt(clipped) if root else clipped, window)
    weights = xp.where(counts > 0, 1 / density, 0.0)
    weights = weights * (xp.sum(counts) / xp.sum(counts * weights))
    with_spare = xp.concat([weights, xp.full_like(weights[:1], math.nan)])
    return xp.reshape(backend.take_rows(with_spare, ids), labels.shape)


def _smooth(backend: Backend, counts: Array, window: tuple[float, ...]) -> Array:
    zeros = backend.xp.zeros(len(window) // 2, dtype=counts.dtype, device=backend.device(counts))
    return _window.convolve(backend.xp.concat([zeros, counts, zeros]), window)


def _read_labels(labels: Array) -> tuple[Backend, Array]:
    backend, (values,) = dispatch(labels=labels)
    validation.require_real(backend, "labels", values)
    _bins.require_no_nan(backend, "labels", labels)
    return backend, values


def _read_window(window: Any) -> tuple[float, ...]:
    return (1.0,) if window is None else _window.read_window(window)


def _read_clip(clip: Any) -> tuple[float, float]:
    if clip is None:
        return 0.0, math.inf
    if not isinstance(clip, (tuple, list)) or len(clip) != 2:
        raise TypeError(f"clip must be a pair (low, high) or None, got {clip!r}")
    low = validation.number("clip[0]", clip[0], 0)
    if clip[1] == math.inf:
        return low, math.inf
    return low, validation.number("clip[1]", clip[1], low, above=low == 0)
