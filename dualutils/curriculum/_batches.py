"""Reading a batch of logits, labels and dataset indices, and laying it out as rows."""

import math
from typing import Any

import numpy as np

from dualutils._core import collectives, validation
from dualutils._core.logits import batches, loss
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Replicas


def read(
    given: Batch,
    indices: Array,
    state: Any,
    *,
    num_instances: int | None,
    ignore_index: int | None,
    class_axis: int,
    allow_soft: bool,
) -> tuple[Backend, Batch, Array, Any]:
    """Dispatch and check. The indices cover the samples' leading axes, or are None if unused."""
    backend, arrays, (ids, state) = batches.dispatch_head(given, indices=indices, state=state)
    batch = batches.read(backend, arrays, given, ignore_index, class_axis, allow_soft=allow_soft)
    if num_instances is None:
        return backend, batch, None, state
    shape = batches.sample_shape(batch)
    ids = read_indices(backend, ids, shape)
    _require_known_indices(backend, given, indices, shape, num_instances, ignore_index)
    return backend, batch, ids, state


def read_indices(backend: Backend, indices: Array, shape: tuple[int, ...]) -> Array:
    """One index for each sample, or for each sequence or image of them."""
    if indices is None:
        raise ValueError("indices must give each sample's position in the dataset, got None")
    if tuple(indices.shape) != shape:
        for axes in range(1, len(shape)):
            if tuple(indices.shape) in (shape[:axes], (*shape[:axes], 1)):
                return validation.sample_ids(backend, "indices", indices, shape[:axes])
    return validation.sample_ids(backend, "indices", indices, shape)


def _require_known_indices(
    backend: Backend,
    given: Batch,
    given_indices: Array,
    shape: tuple[int, ...],
    size: int,
    ignore_index: int | None,
) -> None:
    """Raise `IndexError` for an index that counts and is out of range, if that is free to see."""
    indices = backend.peek(given_indices)
    if indices is None or indices.size == 0 or (indices.min() >= 0 and indices.max() < size):
        return
    counted = np.ones(math.prod(shape), bool)
    summarised = given.logits.mask if isinstance(given.logits, Summary) else None
    for source, skipped in ((given.mask, False), (summarised, False), (given.labels, ignore_index)):
        if source is not None and skipped is not None:
            values = backend.peek(source)
            if values is None or values.size == 0:
                return
            counted &= np.repeat(values.reshape(-1) != skipped, counted.size // values.size)
    used = counted.reshape(indices.size, -1).any(axis=1)
    validation.require_in_range(backend, "indices", indices, size, used)


def flat(backend: Backend, x: Array) -> Array:
    """One value for each sample, as a vector. None stays None."""
    return x if x is None or x.ndim == 1 else backend.xp.reshape(x, (math.prod(x.shape),))


def by_index(backend: Backend, x: Array, count: int) -> Array:
    """`(rows, ...)` as `(count, rows of each index, ...)`."""
    return backend.xp.reshape(x, (count, x.shape[0] // max(count, 1), *x.shape[1:]))


def spread(backend: Backend, x: Array, rows: int) -> Array:
    """Repeat each index's value for all of its rows. None stays None."""
    if x is None or x.shape[0] == rows:
        return x
    wide = backend.xp.broadcast_to(x[:, None], (x.shape[0], rows // x.shape[0]))
    return backend.xp.reshape(wide, (rows,))


def take(backend: Backend, table: Array, ids: Array) -> Array:
    """`table[ids]`, with no gradient. An empty dataset still has padded batches, and gives 0."""
    if table.shape[0] == 0:
        shape, device = (1, *table.shape[1:]), backend.device(table)
        table = backend.xp.zeros(shape, dtype=table.dtype, device=device)
    return backend.take_rows(backend.stop_gradient(table), ids)


def spoil(backend: Backend, losses: Array, in_range: Array, mask: Array) -> Array:
    """NaN for each row that counts, and has an id that is out of range."""
    if in_range is None:
        return losses
    return backend.xp.where(in_range if mask is None else in_range >= mask, losses, math.nan)


def mean_loss(
    backend: Backend,
    losses: Array,
    mask: Array,
    batch_size: Array,
    rows: list[Array],
    replicas: Replicas,
    penalty: Array = None,
) -> tuple[Array, Array, list[Array]]:
    """The mean loss over all replicas plus their `penalty`, its divisor, and all of their `rows`.

    It makes one collective. Masked rows' `losses` are 0.
    """
    xp, total, count = backend.xp, losses.sum(), losses.shape[0] if mask is None else mask.sum()
    if replicas is not None:
        zero = xp.zeros_like(total)
        own = xp.stack([total, zero + count, zero if penalty is None else zero + penalty])[None]
        every, *rows = collectives.join(backend, [own, *rows], replicas)
        totals, rows = every.sum(0), [backend.stop_gradient(x) for x in rows]
        total, fixed = totals[0], backend.stop_gradient(totals)
        count, penalty = fixed[1], None if penalty is None else fixed[2]
    size = loss.divisor(backend, count if batch_size is None else batch_size, total)
    return total / size if penalty is None else total / size + penalty, size, rows
