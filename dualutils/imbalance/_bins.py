"""Sorting labels into bins. A row that belongs to none goes to a spare bin after the last."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.backends import backend_of, load_backend
from dualutils._core.protocol import Backend
from dualutils._core.types import Array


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
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    rising = narrow[:-1] < narrow[1:]
    if not rising.all():
        i = int(rising.argmin())
        raise ValueError(
            f"edges must increase, as float32 numbers, got edges[{i}] = {values[i]} and "
            f"edges[{i + 1}] = {values[i + 1]}"
        )
    return tuple(values.tolist())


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


def assign(backend: Backend, labels: Array, edges: tuple[float, ...], mask: Array = None) -> Array:
    """Each label's bin, flattened. NaN and masked labels get the spare one, `len(edges) - 1`."""
    xp = backend.xp
    labels = xp.astype(backend.stop_gradient(labels), xp.float32, copy=False)
    inner = backend.adopt("edges", np.asarray(edges[1:-1], np.float32), labels)
    counted = labels == labels if mask is None else (labels == labels) & mask
    ids = xp.where(counted, backend.find_bins(inner, labels), len(edges) - 1)
    return ids if ids.ndim == 1 else xp.reshape(ids, (-1,))


def count(backend: Backend, ids: Array, bins: int) -> Array:
    """How many of `assign`'s ids fall in each bin, without the spare one."""
    zeros = backend.xp.zeros(bins + 1, dtype=ids.dtype, device=backend.device(ids))
    return backend.add_rows(zeros, ids, backend.xp.ones_like(ids))[:-1]
