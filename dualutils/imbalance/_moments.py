"""The moments of each bin's features in one batch, over all replicas."""

from dualutils._core import collectives, tallies
from dualutils._core.moments import Moments, divide
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Replicas
from dualutils.imbalance import _bins


def of_batch(
    backend: Backend, rows: Array, ids: Array, empty: Moments, replicas: Replicas
) -> Moments:
    """The moments of `(N, D)` rows, over all replicas. `empty` gives only shapes and dtypes.

    Rows in the spare bin are summed like any other and then dropped, so they may hold anything.
    """
    xp = backend.xp
    bins, width = empty.origin.shape

    def zeros() -> Array:
        return xp.zeros((bins + 1, width), dtype=rows.dtype, device=backend.device(rows))

    counts = _bins.count(backend, ids, bins + 1)
    size = xp.astype(counts, rows.dtype)[:, None]
    origin = zeros()
    if rows.shape[0]:
        members = backend.take_rows(rows, backend.last_positions(ids, bins + 1))
        origin = xp.where(size > 0, members, origin)
    centred = rows - backend.take_rows(origin, ids)
    offset = divide(backend, backend.add_rows(zeros(), ids, centred), size)
    centred -= backend.take_rows(offset, ids)
    centred *= centred
    squares = backend.add_rows(zeros(), ids, centred)

    counts, origin, offset, squares = counts[:-1], origin[:-1], offset[:-1], squares[:-1]
    if replicas is not None:
        counts, origin, offset, squares = _pool(backend, counts, origin, offset, squares, replicas)
    tally = tallies.add(backend, xp.zeros_like(empty.tally), counts)
    return Moments(tally, origin, offset, squares)


def _pool(
    backend: Backend,
    counts: Array,
    origin: Array,
    offset: Array,
    squares: Array,
    replicas: Replicas,
) -> tuple[Array, Array, Array, Array]:
    """Sum over the replicas: first for the global mean, then for the squares about that mean."""
    xp = backend.xp
    own = xp.astype(counts, origin.dtype)[:, None]
    counts, total = collectives.total(backend, [counts, own * (origin + offset)], replicas)
    size = xp.astype(counts, origin.dtype)[:, None]
    shared = divide(backend, total, size)
    gap = (origin - shared) + offset
    total, squares = collectives.total(backend, [own * gap, squares + own * gap * gap], replicas)
    # The shared origin is the mean but for rounding, so this subtraction loses nothing.
    offset = divide(backend, total, size)
    squares = squares - total * offset
    return counts, shared, offset, xp.where(squares < 0, 0.0, squares)
