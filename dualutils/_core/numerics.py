"""Small formulas on which the frameworks' own functions disagree, or that several topics share."""

import math

from dualutils._core.protocol import Backend
from dualutils._core.types import Array


def safe_ids(ids: Array, size: int) -> tuple[Array, Array]:
    """Ids that any kernel may use, and which of the originals were in [0, size)."""
    valid = (ids >= 0) & (ids < size)
    return ids * valid, valid


def clip_ids(backend: Backend, ids: Array, size: int) -> tuple[Array, Array]:
    """`safe_ids`, with None for the flags if it can be seen for free that all are in range."""
    seen = backend.peek(ids)
    if seen is not None and (seen.size == 0 or (seen.min() >= 0 and seen.max() < size)):
        return ids, None
    if size == 0:
        return safe_ids(ids, size)
    safe = ids.clip(0, size - 1)
    return safe, safe == ids


def absolute(backend: Backend, x: Array) -> Array:
    """`|x|`, with gradient 0 at 0."""
    return backend.xp.where(x == 0, 0.0, backend.xp.abs(x))


def clip(backend: Backend, x: Array, low: float, high: float) -> Array:
    """Clamp `x`, with gradient 1 at the bounds. NaN stays NaN."""
    xp = backend.xp
    return xp.where(x < low, low, xp.where(x > high, high, x))


def count(backend: Backend, flags: Array) -> Array:
    """How many are true, as the backend's index integer."""
    return backend.xp.sum(backend.as_index(flags))


def count_each(backend: Backend, flags: list[Array]) -> Array:
    """A vector with the `count` of each of several arrays of one shape."""
    stacked = backend.as_index(backend.xp.stack(flags))
    return backend.xp.sum(
        backend.xp.reshape(stacked, (len(flags), math.prod(flags[0].shape))), axis=1
    )


def mask_or_ones(backend: Backend, samples: Array, mask: Array) -> Array:
    """`mask`, or all true if there is none."""
    return backend.xp.ones_like(samples, dtype=backend.xp.bool) if mask is None else mask


def drop_if_all_true(backend: Backend, flags: Array) -> Array:
    """`flags`, or None if it can be seen for free that they are all true.

    Eager torch pays for every small operation, so it is worth skipping the guards for rare rows.
    """
    seen = backend.peek(flags)
    return None if seen is not None and seen.all() else flags


def combine_masks(a: Array, b: Array) -> Array:
    """`a & b`, where None is all true."""
    return b if a is None else a if b is None else a & b


def where_valid(backend: Backend, flags: Array, x: Array, otherwise: Array) -> Array:
    """`x` where `flags` is true or None."""
    return x if flags is None else backend.xp.where(flags, x, otherwise)
