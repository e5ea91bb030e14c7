"""Named totals, packed into one vector of exact counts and one of compensated sums.

However many metrics share them, a step then makes one addition of each kind, and two collectives
at most.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dualutils._core import collectives, tallies, validation
from dualutils._core.backends import backend_of
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Replicas

# Indexed additions run one after another, so float32 stays accurate only over short stretches.
_STRETCH = 1024


class Slot(NamedTuple):
    """The place of one named total."""

    name: str
    exact: bool
    shape: tuple[int, ...]
    added: bool = False  # Since 0.2.0. Such counts come last, so an older tally only lacks its end.


class Term(NamedTuple):
    """What each sample adds to a slot."""

    position: Array  # The entry of the slot that it goes to; None for the whole slot.
    value: Array  # None for 1, in an exact slot.


class Totals(NamedTuple):
    """Every slot's entries, end to end. A field is None if no slot is of its kind."""

    tally: Array
    total: Array
    lost: Array  # What rounding has dropped from `total`.


def sizes(slots: Sequence[Slot]) -> tuple[int, int]:
    """How many counts there are, and how many sums."""
    counts = sum([math.prod(slot.shape) for slot in slots if slot.exact])
    return counts, sum([math.prod(slot.shape) for slot in slots if not slot.exact])


def zeros(slots: Sequence[Slot]) -> Totals:
    counts, sums = sizes(slots)
    total, lost = [np.zeros(sums, np.float32) if sums else None for _ in range(2)]
    return Totals(tallies.zeros(counts) if counts else None, total, lost)


def add_batch(
    backend: Backend,
    totals: Totals,
    terms: Sequence[tuple[Slot, Term]],
    mask: Array,
    replicas: Replicas,
) -> Totals:
    """`totals` with a term added to each slot, in order. Positions must be in range."""
    xp, (tally, total, lost) = backend.xp, totals
    exact = [x for added in (False, True) for x in terms if x[0].exact and x[0].added == added]
    few = replicas is None and all([_counts_few(backend, term) for _, term in exact])  # noqa: C419
    counts = _sum_slots(backend, exact, mask, xp.int32 if few else None)
    sums = _sum_slots(backend, [pair for pair in terms if not pair[0].exact], mask, None)
    joined = _over_replicas(backend, [x for x in (counts, sums) if x is not None], replicas)
    if tally is not None:
        tally = tallies.add(backend, tally, joined[0], few=few)
    if total is not None:
        total, lost = _kahan_add(backend, total, joined[-1] + lost)
    return Totals(tally, total, lost)


def _counts_few(backend: Backend, term: Term) -> bool:
    """Whether it adds less than a tally's low digit holds. Then 32 bits do, at half the cost."""
    if term.position is None or not (term.value is None or backend.kind(term.value) == "bool"):
        return False
    return math.prod(term.position.shape) <= tallies.LOW_MASK


def _sum_slots(backend: Backend, terms: list[tuple[Slot, Term]], mask: Array, dtype: Any) -> Array:
    """The slots' entries, end to end. Neighbours of one form are stacked, to share launches."""
    runs: list[list[tuple[Slot, Term]]] = []
    for pair in terms:
        if len(runs) > 0 and _can_stack(runs[-1][0], pair):
            runs[-1].append(pair)
        else:
            runs.append([pair])
    flats = [_sum_run(backend, run, mask, dtype) for run in runs]
    return None if len(flats) == 0 else flats[0] if len(flats) == 1 else backend.xp.concat(flats)


def _can_stack(first: tuple[Slot, Term], other: tuple[Slot, Term]) -> bool:
    (slot, a), (other_slot, b) = first, other
    if a.position is not None and b.position is not None:
        # AUROC's digits have a few positions for each sample.
        several = other_slot.added and a.position.shape == b.position.shape[:-1]
        return bool(slot.exact and (several or a.position.shape == b.position.shape))
    scalars = a.position is None and b.position is None and slot.shape == other_slot.shape == ()
    return bool(scalars and a.value.shape == b.value.shape and a.value.dtype == b.value.dtype)


def _sum_run(backend: Backend, run: list[tuple[Slot, Term]], mask: Array, dtype: Any) -> Array:
    xp, (slot, (position, value)) = backend.xp, run[0]
    if position is None and len(run) == 1:
        return _sum_whole(backend, slot, _masked(backend, slot, value, mask, len(slot.shape)))
    if position is None:
        mask = validation.sample_mask(backend, mask, tuple(value.shape))
        rows = xp.stack([term.value for _, term in run])
        mask = None if mask is None else xp.broadcast_to(mask, rows.shape)
        rows = _masked(backend, slot, rows, mask, 0)
        return xp.sum(xp.reshape(rows, (len(run), math.prod(value.shape))), axis=1)
    if not slot.exact:
        return _sum_by_position(backend, slot, position, _masked(backend, slot, value, mask, 0))

    size, columns, dtype = 0, [], position.dtype if dtype is None else dtype
    for each, term in run:
        moved = term.position + size if size else term.position
        columns.append(moved if moved.ndim > position.ndim else moved[..., None])
        size += each.shape[0]
    joined = columns[0] if len(run) == 1 else xp.concat(columns, axis=-1)
    if all([term.value is None for _, term in run]):  # noqa: C419
        value = xp.ones_like(joined, dtype=dtype)
    else:
        ones = xp.ones_like(columns[0], dtype=xp.bool)
        values = [
            xp.broadcast_to(ones, x.shape) if term.value is None else term.value[..., None]
            for x, (_, term) in zip(columns, run, strict=True)
        ]
        value = xp.astype(xp.concat(values, axis=-1), dtype, copy=False)
    if mask is not None:
        value = value * validation.sample_mask(backend, mask, tuple(position.shape))[..., None]
    return _sum_by_position(backend, Slot(slot.name, True, (size,)), joined, value)


def _over_replicas(backend: Backend, vectors: list[Array], replicas: Replicas) -> list[Array]:
    xp = backend.xp
    if replicas is None or len(vectors) == 1 or vectors[0].dtype != xp.int64:
        return collectives.total(backend, vectors, replicas)
    # Where there are 64 bits, a float holds a step's counts exactly, and one message carries all.
    joined = xp.concat([xp.astype(x, xp.float64) for x in vectors])
    (joined,), size = collectives.total(backend, [joined], replicas), vectors[0].shape[0]
    return [xp.astype(joined[:size], xp.int64), joined[size:]]


def _masked(backend: Backend, slot: Slot, value: Array, mask: Array, own_axes: int) -> Array:
    """`value` in the slot's dtype, and 0 in masked samples. Its `own_axes` follow the samples'."""
    value = backend.as_index(value) if slot.exact else backend.widen(value)
    if mask is None:
        return value
    samples = tuple(value.shape[: value.ndim - own_axes])
    if tuple(mask.shape) != samples:
        mask = validation.sample_mask(backend, mask, samples)
    mask = mask[(...,) + (None,) * own_axes] if own_axes else mask
    return value * mask if slot.exact else backend.xp.where(mask, value, 0.0)


def _sum_whole(backend: Backend, slot: Slot, value: Array) -> Array:
    xp = backend.xp
    if value.ndim == 1 and len(slot.shape) == 0:
        return xp.sum(value, axis=0, keepdims=True)
    size = math.prod(slot.shape)
    count = math.prod(value.shape) // size
    # Copied so that each entry's terms lie side by side, which NumPy sums pairwise.
    value = xp.reshape(xp.reshape(value, (count, size)).T, (size * count,))
    return xp.sum(xp.reshape(value, (size, count)), axis=1)


def _sum_by_position(backend: Backend, slot: Slot, position: Array, value: Array) -> Array:
    xp, (size,), count = backend.xp, slot.shape, math.prod(position.shape)
    if position.ndim != 1:
        position, value = xp.reshape(position, (count,)), xp.reshape(value, (count,))
    stretch, device = max(_STRETCH, size), backend.device(value)
    if slot.exact or count <= stretch:
        return backend.add_rows(xp.zeros(size, dtype=value.dtype, device=device), position, value)
    rows = (count + stretch - 1) // stretch
    position = position * rows + xp.arange(count, device=device) // stretch
    table = xp.zeros(size * rows, dtype=value.dtype, device=device)
    return xp.sum(xp.reshape(backend.add_rows(table, position, value), (size, rows)), axis=1)


def _kahan_add(backend: Backend, total: Array, step: Array) -> tuple[Array, Array]:
    """The new total and what it lost, in the old total's dtype, so that any two states can sync."""

    def narrow(x: Array) -> Array:
        return x if x.dtype == total.dtype else backend.xp.astype(x, total.dtype)

    rounded = narrow(total + step)
    lost = narrow(step - (rounded - total))
    return rounded, backend.xp.nan_to_num(lost, nan=0.0, posinf=0.0, neginf=0.0)


@formula()
def merge(backend: Backend, a: Totals, b: Totals) -> Totals:
    tally = None if a.tally is None else tallies.merge(backend, a.tally, b.tally)
    if a.total is None:
        return Totals(tally, None, None)
    return Totals(tally, *_kahan_add(backend, a.total, b.total + (a.lost + b.lost)))


def read(totals: Totals, layouts: Sequence[Sequence[Slot]]) -> list[dict[str, Any]]:
    """Each layout's totals by name, as NumPy int64 and float64. Waits for the device."""
    rest: dict[bool, Any] = {}
    if totals.tally is not None:
        rest[True] = tallies.read_array(totals.tally)
    if totals.total is not None:
        rest[False] = sum(backend_of(x).to_numpy(x).astype(np.float64) for x in totals[1:])
    found: list[dict[str, Any]] = [{} for _ in layouts]
    places = [(named, slot) for named, slots in zip(found, layouts, strict=True) for slot in slots]
    for named, (name, exact, shape, _) in sorted(places, key=lambda place: place[1].added):
        entries, rest[exact] = np.split(rest[exact], [math.prod(shape)])
        named[name] = entries.reshape(shape)[()]
    return found
