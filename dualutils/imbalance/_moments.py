"""Adding a batch of features to the moments of their bins."""

from dualutils._core import collectives, tallies
from dualutils._core.moments import Moments, divide, merge, sizes
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Replicas

# Added to a count, this changes none but 0, and so turns 0 / 0 into 0 in one operation.
_TINY = 1e-30
# Going by rows launches more operations, which only pays if it skips this many table entries.
_WORTH_SKIPPING = 2**15


def add_batch(
    backend: Backend, moments: Moments, rows: Array, ids: Array, counted: Array, donate: bool
) -> Moments:
    """Add `(N, D)` rows to the bins `ids`. Rows that are not `counted` may hold anything.

    The rows are summed in slots, with a spare slot for those that do not count. A slot is a bin,
    unless the bins far outnumber the rows. Then it is the last row of each bin, so that the work
    does not grow with the bins.
    """
    xp, device = backend.xp, backend.device(rows)
    (bins, width), length = moments.origin.shape, rows.shape[0]
    if length == 0:
        return moments if donate else Moments(*[backend.copy(x) for x in moments])
    by_row = (bins - 2 * length) * width > _WORTH_SKIPPING

    slots = xp.where(counted, ids, bins)
    tally = _tally(backend, slots, bins)
    last = backend.last_positions(slots, bins + 1)
    before, added = sizes(backend, moments), xp.astype(tally[1], moments.origin.dtype)[:, None]
    if by_row:
        slots = xp.where(counted, backend.take_rows(last, slots), length)
        before, added = backend.take_rows(before, ids), backend.take_rows(added, ids)
        members = rows
        used = (slots == xp.arange(length, dtype=slots.dtype, device=device))[:, None]
    else:
        members, used = backend.take_rows(rows, last[:-1]), added > 0

    def grow(table: Array, change: Array) -> Array:
        change = xp.astype(change, table.dtype, copy=False)
        if by_row:
            return backend.add_rows(table if donate else backend.copy(table), ids, change)
        if not donate:
            return table + change
        table += change
        return table

    origin = grow(moments.origin, xp.where(used & (before == 0), members, 0.0))

    # With the middle axis that its scatters give their rows, XLA squares these in place.
    def per_row(table: Array, ids: Array) -> Array:
        return backend.take_rows(table, ids)[:, None]

    centred = rows[:, None] - per_row(origin, ids)
    centred -= per_row(moments.offset, ids)
    # Summed apart from the state, in whose far larger totals a single row would be rounded away.
    total = backend.sum_rows(xp.reshape(centred, rows.shape), slots, before.shape[0])
    move = total / (before + added + _TINY)
    centred -= per_row(move, slots * counted if by_row else ids)
    centred *= centred
    squares = backend.sum_rows(xp.reshape(centred, rows.shape), slots, before.shape[0])
    # The earlier rows now lie `move` further from the mean.
    squares = backend.add_product(squares, move * before, move)
    return Moments(
        tallies.merge(backend, moments.tally, tally),
        origin,
        grow(moments.offset, move),
        grow(moments.squares, squares),
    )


def _tally(backend: Backend, slots: Array, bins: int) -> Array:
    """A batch's counts, as a tally: they fit its low digit."""
    xp = backend.xp
    zeros = xp.zeros(2 * bins + 1, dtype=xp.int32, device=backend.device(slots))
    digits = backend.add_rows(zeros, slots + bins, xp.ones_like(slots, dtype=xp.int32))
    return xp.reshape(digits[:-1], (2, bins))


def add_batches(
    backend: Backend,
    moments: Moments,
    rows: Array,
    ids: Array,
    counted: Array,
    donate: bool,
    replicas: Replicas,
) -> Moments:
    """`add_batch` for the batches of all replicas."""
    xp = backend.xp
    no_counts = xp.zeros_like(moments.tally)
    empty = Moments(no_counts, *[xp.zeros_like(x, dtype=rows.dtype) for x in tuple(moments)[1:]])
    own = add_batch(backend, empty, rows, ids, counted, donate=True)
    counts, *tables = _pool(backend, own, replicas)
    batch = Moments(tallies.add(backend, no_counts, counts), *tables)
    return merge(backend, moments, batch, donate=donate)


def _pool(backend: Backend, batch: Moments, replicas: Replicas) -> list[Array]:
    """Sum over the replicas: first for the global mean, then for the squares about that mean."""
    xp = backend.xp
    tally, origin, offset, squares = batch
    own = xp.astype(tally[1], origin.dtype)[:, None]
    counts, total = collectives.total(backend, [tally[1], own * (origin + offset)], replicas)
    size = xp.astype(counts, origin.dtype)[:, None]
    shared = divide(backend, total, size)
    gap = (origin - shared) + offset
    total, squares = collectives.total(backend, [own * gap, squares + own * gap * gap], replicas)
    # The shared origin is the mean but for rounding, so this subtraction loses nothing.
    offset = divide(backend, total, size)
    squares = squares - total * offset
    return [counts, shared, offset, xp.where(squares < 0, 0.0, squares)]
