"""Label distribution smoothing: loss weights from the smoothed density of the labels."""

import math
from typing import Any, Literal, cast

from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.imbalance import _bins, _window


def label_density(labels: ArrayT | HostData, edges: Array, *, window: Array = None) -> ArrayT:
    """The count of labels in each bin, smoothed over nearby bins.

    Args:
        labels: Real numbers, of any shape.
        edges: The `(bins + 1,)` rising edges. Labels beyond the ends join the end bins.
        window: An odd number of taps to convolve the counts with, as if zeros lay beyond the ends.
            None leaves the plain counts.

    Returns:
        The `(bins,)` density, in float32.

    >>> label_density([1, 3, 3, 3, 3, 3], [0, 1, 2, 3, 4], window=[0.5, 1, 0.5]).tolist()
    [0.5, 1.0, 3.0, 5.0]
    """
    backend, labels = _read_labels(labels)
    return cast(
        ArrayT,
        _density(backend, labels, bins=_bins.Bins(edges), window=_read_window(window)),
    )


@formula()
def _density(
    backend: Backend, labels: Array, *, bins: _bins.Bins, window: tuple[float, ...]
) -> Array:
    counts = _bins.count(backend, _bins.assign(backend, labels, bins), bins.size)
    return _smooth(backend, backend.widen(counts), window)


def lds_weights(
    labels: ArrayT | HostData,
    edges: Array,
    *,
    reweight: Literal["sqrt_inv", "inverse"] = "sqrt_inv",
    window: Array = None,
    clip: tuple[float, float] | None = None,
) -> ArrayT:
    """A loss weight for each label, higher where labels are rare.

    The count of each bin is clamped, rooted, smoothed and inverted. The authors' code cuts the
    smoothed counts of "inverse" to integers, so a rare label's weight can differ by a few percent.

    Args:
        labels: The labels of the whole training set, of any shape.
        edges: The `(bins + 1,)` rising edges, as from `bin_edges`.
        reweight: "sqrt_inv" takes the square root of the counts, and "inverse" does not.
        window: An odd number of taps, as from `kernel_window`. None does not smooth.
        clip: The `(low, high)` bounds of a bin's count. The paper pairs "inverse" with `(5, 1000)`.

    Returns:
        Float32 weights of the labels' shape, with a mean of 1.

    Raises:
        ValueError: If a label is NaN, all lie in one bin, or over a quarter lie outside the edges.
            For labels that are traced or on an accelerator, the weights concerned are NaN instead.

    >>> lds_weights([0.2, 0.5, 0.7, 0.9, 1.5], [0, 1, 2], reweight="inverse").tolist()
    [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    backend, values = _read_labels(labels)
    bins, seen = _bins.Bins(edges), backend.peek(labels)
    _bins.require_fitting("labels", seen, bins)
    weights = _weights(
        backend,
        values,
        bins=bins,
        root=validation.choice("reweight", reweight, ("sqrt_inv", "inverse")) == "sqrt_inv",
        window=_read_window(window),
        clip=_read_clip(clip),
        checked=seen is not None,
    )
    return cast(ArrayT, weights)


@formula(per_sample=True)
def _weights(
    backend: Backend,
    labels: Array,
    *,
    bins: _bins.Bins,
    root: bool,
    window: tuple[float, ...],
    clip: tuple[float, float],
    checked: bool,
) -> Array:
    xp = backend.xp
    ids = _bins.assign(backend, labels, bins)
    counts = backend.widen(_bins.count(backend, ids, bins.size))
    clipped = numerics.clip(backend, counts, *clip)
    density = _smooth(backend, xp.sqrt(clipped) if root else clipped, window)
    weights = xp.where(counts > 0, 1 / density, 0.0)
    weights = weights * (xp.sum(counts) / xp.sum(counts * weights))
    if not checked and bins.size > 1 and 0 not in labels.shape:
        outside, one_bin = _bins.edges_miss(backend, xp.astype(labels, xp.float32), bins)
        weights = xp.where(outside | one_bin, math.nan, weights)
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
