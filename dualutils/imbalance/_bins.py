"""Choosing bins, and sorting labels into them."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.backends import backend_of, load_backend
from dualutils._core.dispatch import dispatch
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

_MOST_AUTO_BINS = 200
_TOLERATED_OUTSIDE = 0.25


class Bins:
    """Checked edges, as a formula's setting. A step neither uploads them nor hashes them anew."""

    def __init__(self, edges: Any) -> None:
        self.edges = read_edges(edges)
        self.size, self.inner = len(self.edges) - 1, self.edges[1:-1]
        self.copies: dict[Any, Array] = {}
        self._hash = hash(self.edges)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Bins) and other.edges == self.edges)


def bin_edges(labels: Array, bins: int | Literal["auto"] = "auto") -> NDArray[np.float64]:
    """Edges of equal bins that cover the labels. They are a setting, so always NumPy.

    Args:
        labels: The training labels, of any shape. Infinite ones are left to join the end bins. A
            far outlier widens every bin; leave it out here, and it joins an end bin too.
        bins: How many bins, or "auto" for at most 200. That gives whole-number labels a bin for
            each number, or for each few where they span more than 200. For other labels it is the
            larger of Freedman and Diaconis's count and Sturges's.

    Returns:
        The `(bins + 1,)` rising edges, in float64.

    Raises:
        ValueError: If a label is NaN or none is finite, or if float32 cannot tell the edges apart.

    >>> bin_edges([3, 4, 4, 6]).tolist()
    [2.5, 3.5, 4.5, 5.5, 6.5]
    >>> bin_edges([0.0, 0.3, 1.0], bins=4).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    if isinstance(bins, str):
        validation.choice("bins", bins, ("auto",))
    else:
        bins = validation.integer("bins", bins)
    backend, (array,) = dispatch(labels=labels)
    validation.require_real(backend, "labels", array)
    values = backend.to_numpy(array).astype(np.float64).reshape(-1)
    require_no_nan(load_backend("numpy"), "labels", values)
    values = values[np.isfinite(values)]
    if not len(values):
        raise ValueError("labels must hold at least one finite number, got none")
    low, high = values.min(), values.max()
    if isinstance(bins, str) and (values == np.round(values)).all():
        # With a whole width, every bin holds as many of the possible labels.
        width = math.ceil((high - low + 1) / _MOST_AUTO_BINS)
        edges = low - 0.5 + width * np.arange((high - low) // width + 2)
    else:
        margin = 0.5 if low == high else 0
        count = _count_by_spread(values) if isinstance(bins, str) else bins
        edges = np.linspace(low - margin, high + margin, count + 1)
    if _first_not_rising(edges) is not None:
        raise ValueError(
            f"labels from {low} to {high} are too close together for {len(edges) - 1} bins in "
            "float32. Subtract their mean first, or pass fewer bins"
        )
    return np.asarray(edges, np.float64)


def _count_by_spread(values: NDArray[np.float64]) -> int:
    # NumPy's own "auto" has no upper limit in some releases, so one outlier can exhaust memory.
    low, lower, upper, high = np.percentile(values, [0, 25, 75, 100])
    count = math.log2(len(values)) + 1 if low < high else 1
    if lower < upper:
        count = max(count, (high - low) * len(values) ** (1 / 3) / (2 * (upper - lower)))
    return math.ceil(min(count, _MOST_AUTO_BINS))


def read_vector(name: str, values: Any) -> NDArray[np.float64]:
    """A setting that is a vector of numbers, from host data or any backend's array."""
    source, host = backend_of(values), load_backend("numpy")
    vector = host.adopt(name, values if source is host else source.to_numpy(values))
    validation.require_kind(host, name, vector, "float", "int")
    if vector.ndim != 1:
        raise ValueError(f"{name} must be a vector of numbers, got shape {vector.shape}")
    wide: NDArray[np.float64] = vector.astype(np.float64)
    return wide


def read_edges(edges: Any) -> tuple[float, ...]:
    values = read_vector("edges", edges)
    if len(values) < 2:
        raise ValueError(f"edges must hold at least 2 numbers, for one bin, got {len(values)}")
    if (i := _first_not_rising(values)) is not None:
        raise ValueError(
            f"edges must increase, as float32 numbers, got edges[{i}] = {values[i]} and "
            f"edges[{i + 1}] = {values[i + 1]}"
        )
    return tuple(values.tolist())


def _first_not_rising(edges: NDArray[Any]) -> int | None:
    with np.errstate(over="ignore"):
        narrow = edges.astype(np.float32)
    rising = narrow[:-1] < narrow[1:]
    return None if rising.all() else int(rising.argmin())


def edges_miss(backend: Backend, labels: Array, bins: Bins) -> tuple[Array, Array]:
    """Whether too many of the float32 `labels` lie outside the edges; and if all share a bin.

    Edges on another scale than the labels' would pass unnoticed, since the end bins take the rest.
    """
    xp, size = backend.xp, math.prod(labels.shape)
    outside = xp.sum((labels < bins.edges[0]) | (labels > bins.edges[-1]))
    ids, _ = find(backend, xp.stack([xp.min(labels), xp.max(labels)]), bins)
    differ = xp.min(labels) < xp.max(labels)
    return outside > size * _TOLERATED_OUTSIDE, differ & (ids[0] == ids[1])


def require_fitting(name: str, labels: NDArray[Any] | None, bins: Bins) -> None:
    """Raise if the edges miss the labels. Those that cannot be seen are None."""
    if labels is None or labels.size == 0 or bins.size == 1:
        return
    with np.errstate(over="ignore"):
        outside, one_bin = edges_miss(load_backend("numpy"), labels.astype(np.float32), bins)
    if outside or one_bin:
        problem = f"over a quarter of {name} lie outside the edges"
        problem = problem if outside else f"all {name} lie in one of the {bins.size} bins"
        raise ValueError(
            f"{problem}, so rare labels cannot be told from common ones. The labels run from "
            f"{labels.min():g} to {labels.max():g}, and the edges from {bins.edges[0]:g} to "
            f"{bins.edges[-1]:g}. Use edges=dualutils.imbalance.bin_edges({name}); or, to pool the "
            "labels beyond an end on purpose, make that edge infinite"
        )


def require_no_nan(backend: Backend, name: str, labels: Any, mask: Any = None) -> None:
    """Raise for an unmasked NaN label, if that can be seen for free.

    As with `validation.require_in_range`, pass the caller's own `labels` and `mask`.
    """
    values = backend.peek(labels)
    position = (
        None if values is None else validation.first_unmasked(backend, values != values, mask)
    )
    if position is not None:
        raise ValueError(f"{name} must not be NaN, got NaN at position {position}")


def find(backend: Backend, labels: Array, bins: Bins, mask: Array = None) -> tuple[Array, Array]:
    """Each label's bin, flattened, and whether it counts: NaN and masked labels do not."""
    xp = backend.xp
    labels = xp.astype(backend.stop_gradient(labels), xp.float32, copy=False)
    ids = backend.find_bins(backend.constant(bins.inner, labels, bins.copies), labels)
    counted = labels == labels if mask is None else (labels == labels) & mask
    if ids.ndim == 1:
        return ids, counted
    return xp.reshape(ids, (-1,)), xp.reshape(counted, (-1,))


def assign(backend: Backend, labels: Array, bins: Bins, mask: Array = None) -> Array:
    """Each label's bin, flattened. Those that do not count get a spare bin, after the last."""
    ids, counted = find(backend, labels, bins, mask)
    return backend.xp.where(counted, ids, bins.size)


def count(backend: Backend, ids: Array, bins: int) -> Array:
    """How many of `assign`'s ids fall in each bin, without the spare one."""
    zeros = backend.xp.zeros(bins + 1, dtype=ids.dtype, device=backend.device(ids))
    return backend.add_rows(zeros, ids, backend.xp.ones_like(ids))[:-1]
