"""Reading a batch of logits, labels and dataset indices, and laying it out as rows."""

import math
from typing import NamedTuple

import numpy as np

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.protocol import Backend
from dualutils._core.types import Array


class Batch(NamedTuple):
    """The classes are on the last axis. `indices` cover the samples' leading axes, or are None."""

    logits: Array
    labels: Array  # Class ids, or soft targets of the logits' shape.
    indices: Array
    mask: Array


def is_soft(batch: Batch) -> bool:
    # Not a property, which torch 2.7 cannot compile on a NamedTuple.
    return len(batch.labels.shape) == len(batch.logits.shape)


def read(
    backend: Backend,
    arrays: Batch,
    given: Batch,
    *,
    num_classes: int | None,
    num_instances: int | None,
    ignore_index: int | None,
    class_axis: int,
    allow_soft: bool,
) -> Batch:
    """Check the dispatched `arrays`. `given` is what the caller passed, and may be on the host."""
    logits = class_labels.classes_last(backend, arrays.logits, class_axis)
    shape = validation.sample_shape(backend, logits)
    if num_classes not in (None, logits.shape[-1]):
        raise ValueError(
            f"logits must have num_classes={num_classes} entries on class_axis={class_axis}, "
            f"got shape {tuple(arrays.logits.shape)}"
        )
    mask = validation.sample_mask(backend, arrays.mask, shape)
    if allow_soft and _are_soft(backend, arrays):
        if ignore_index is not None:
            raise ValueError("ignore_index needs integer labels; with soft targets, pass mask=")
        labels = class_labels.classes_last(backend, arrays.labels, class_axis, "labels")
    else:
        labels = class_labels.class_ids(backend, arrays.labels, shape, class_axis)
        class_labels.require_known(
            backend, given.labels, logits.shape[-1], given.mask, ignore_index
        )
    if num_instances is None:
        return Batch(logits, labels, None, mask)
    indices = read_indices(backend, arrays.indices, shape)
    require_known_indices(backend, given, shape, num_instances, ignore_index)
    return Batch(logits, labels, indices, mask)


def _are_soft(backend: Backend, arrays: Batch) -> bool:
    if arrays.labels is None or backend.kind(arrays.labels) != "float":
        return False
    if arrays.labels.shape != arrays.logits.shape and 0 not in arrays.labels.shape:
        raise TypeError(
            "labels must be integers, or soft targets of the logits' shape "
            f"{tuple(arrays.logits.shape)}; got {arrays.labels.dtype} of shape "
            f"{tuple(arrays.labels.shape)}"
        )
    return tuple(arrays.labels.shape) == tuple(arrays.logits.shape)


def read_indices(backend: Backend, indices: Array, shape: tuple[int, ...]) -> Array:
    """One index for each sample, or for each sequence or image of them."""
    if indices is None:
        raise ValueError("indices must give each sample's position in the dataset, got None")
    if tuple(indices.shape) != shape:
        for axes in range(1, len(shape)):
            if tuple(indices.shape) in (shape[:axes], (*shape[:axes], 1)):
                return validation.sample_ids(backend, "indices", indices, shape[:axes])
    return validation.sample_ids(backend, "indices", indices, shape)


def require_known_indices(
    backend: Backend, given: Batch, shape: tuple[int, ...], size: int, ignore_index: int | None
) -> None:
    """Raise `IndexError` for an index that counts and is out of range, if that is free to see."""
    indices = backend.peek(given.indices)
    if indices is None or indices.size == 0 or (indices.min() >= 0 and indices.max() < size):
        return
    counted = np.ones(math.prod(shape), bool)
    for source, skipped in ((given.mask, False), (given.labels, ignore_index)):
        if source is not None and skipped is not None:
            values = backend.peek(source)
            if values is None or values.size == 0:
                return
            counted &= np.repeat(values.reshape(-1) != skipped, counted.size // values.size)
    used = counted.reshape(indices.size, -1).any(axis=1)
    validation.require_in_range(backend, "indices", indices, size, used)


def flatten(backend: Backend, batch: Batch, ignore_index: int | None) -> Batch:
    """One row for each sample, in float32 or wider, with the ignored labels masked."""
    logits, labels, indices, mask = batch
    if logits.ndim != 2:
        xp, rows = backend.xp, math.prod(logits.shape[:-1])
        logits = xp.reshape(logits, (rows, logits.shape[-1]))
        labels = xp.reshape(labels, logits.shape if is_soft(batch) else (rows,))
        mask = None if mask is None else xp.reshape(mask, (rows,))
        indices = None if indices is None else xp.reshape(indices, (math.prod(indices.shape),))
    return Batch(
        backend.widen(logits), labels, indices, class_labels.counted(labels, mask, ignore_index)
    )


def safe_ids(backend: Backend, ids: Array, size: int) -> tuple[Array, Array]:
    """Ids that any kernel may use, and which were in range: None if all can be seen to be."""
    seen = backend.peek(ids)
    if seen is not None and (seen.size == 0 or (seen.min() >= 0 and seen.max() < size)):
        return ids, None
    if size == 0:
        return numerics.safe_ids(ids, size)
    safe = ids.clip(0, size - 1)
    return safe, safe == ids


def by_index(backend: Backend, x: Array, count: int) -> Array:
    """`(rows, ...)` as `(count, rows of each index, ...)`."""
    return backend.xp.reshape(x, (count, x.shape[0] // max(count, 1), *x.shape[1:]))


def spread(backend: Backend, x: Array, rows: int) -> Array:
    """Repeat each index's value for all of its rows. None stays None."""
    if x is None or x.shape[0] == rows:
        return x
    wide = backend.xp.broadcast_to(x[:, None], (x.shape[0], rows // x.shape[0]))
    return backend.xp.reshape(wide, (rows,))
