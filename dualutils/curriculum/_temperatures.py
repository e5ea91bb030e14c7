"""The paper's rule: cross-entropy at learned temperatures, and sparse momentum SGD on those."""

import math
from typing import NamedTuple

from dualutils._core import numerics
from dualutils._core.dispatch import formula, write_tables
from dualutils._core.logits import batches, loss
from dualutils._core.logits.batches import Batch
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Array, Replicas
from dualutils.curriculum import _batches
from dualutils.curriculum._base import Numbers, Stepped


class CurriculumState(NamedTuple):
    """What `DataParameters` has learned. The fields of a kind that is not learned are None.

    Attributes:
        log_class: The `(num_classes,)` log temperatures of the classes.
        log_instance: The `(num_instances,)` log temperatures of the samples.
        class_velocity: The momentum of `log_class`.
        instance_velocity: The momentum of `log_instance`.
    """

    log_class: Array
    log_instance: Array
    class_velocity: Array
    instance_velocity: Array


class Rates(NamedTuple):
    """One kind's learning rate, and its weight decay or None."""

    lr: Array
    decay: Array


class _Rows(NamedTuple):
    """One kind's entries for a batch: one for each row, or for each sequence of rows."""

    ids: Array
    valid: Array  # None if all are.
    log: Array
    temperature: Array


def total_temperature(by_kind: list[Array]) -> Array:
    """Each sample's temperature, from that of each learned kind."""
    return sum(by_kind[1:], by_kind[0])


def penalty(log: Array, decay: float) -> Array:
    """The weight decay on each log temperature."""
    return decay / 2 * log**2


def _look_up(
    backend: Backend, table: Array, ids: Array, valid: Array, donate: bool = False
) -> _Rows:
    log = backend.widen(_batches.take(backend, table, ids))
    log = backend.outlive(log) if donate else log
    return _Rows(ids, valid, log, backend.xp.exp(log))


def _entries(
    backend: Backend, state: CurriculumState, labels: Array, indices: Array, donate: bool = False
) -> dict[str, _Rows]:
    found = {}
    for kind, ids in (("class", labels), ("instance", indices)):
        if (table := getattr(state, f"log_{kind}")) is not None:
            clipped = numerics.clip_ids(backend, _batches.flat(backend, ids), table.shape[0])
            found[kind] = _look_up(backend, table, *clipped, donate)
    return found


def _combine(backend: Backend, entries: dict[str, _Rows], rows: int) -> tuple[Array, Array]:
    """Each row's temperature, and whether its ids were in range. Both are None without a kind."""
    valid = None
    for kind in entries.values():
        valid = numerics.combine_masks(valid, _batches.spread(backend, kind.valid, rows))
    by_kind = [_batches.spread(backend, kind.temperature, rows) for kind in entries.values()]
    return total_temperature(by_kind) if by_kind else None, valid


@formula(per_sample=True)
def temperature(backend: Backend, state: CurriculumState, labels: Array, indices: Array) -> Array:
    entries = _entries(backend, state, labels, indices)
    sigma, valid = _combine(backend, entries, math.prod(labels.shape))
    if sigma is None:
        return backend.xp.ones_like(labels, dtype=backend.xp.float32)
    return backend.xp.reshape(numerics.where_valid(backend, valid, sigma, math.nan), labels.shape)


@formula()
def hottest(backend: Backend, state: CurriculumState, *, n: int) -> Array:
    """Wrong labels tie at the upper bound, and are then ranked by how hard they push on it."""
    pushing = backend.top_indices(-state.instance_velocity, state.log_instance.shape[0])
    ranked = backend.top_indices(backend.take_rows(state.log_instance, pushing), n)
    return backend.take_rows(pushing, ranked)


@formula()
def step(
    backend: Backend,
    state: CurriculumState,
    batch: Batch,
    indices: Array,
    numbers: Numbers,
    rates: dict[str, Rates],
    used: dict[str, _Rows] | None,
    *,
    momentum: float,
    bounds: tuple[float, float] | None,
    ignore_index: int | None,
    donate: bool,
    replicas: Replicas,
) -> Stepped:
    xp, shape = backend.xp, batches.sample_shape(batch)
    entries = used
    if entries is None:
        labels = None if state.log_class is None else loss.classes_of(backend, batch)
        entries = _entries(backend, state, labels, indices, donate)
    learns = used is None and len(entries) > 0
    sigma, in_range = _combine(backend, entries, math.prod(shape))
    losses, weight, summary = loss.cross_entropy(
        backend,
        batch,
        ignore_index,
        ("entropy",) if len(entries) > 0 else (),
        numbers.label_smoothing,
        None if sigma is None else xp.reshape(sigma, shape),
    )
    mask, pulls = _batches.flat(backend, summary.mask), {}
    if learns:
        # -d(loss)/d(log sigma) is the loss minus the entropy. NaN marks a row that moves nothing.
        entropy = summary.entropy if weight is None else summary.entropy * weight
        slope = backend.stop_gradient(losses) - backend.stop_gradient(entropy)
        moves = numerics.combine_masks(mask, in_range)
        moves = numerics.combine_masks(moves, xp.isfinite(sigma) if bounds is None else None)
        slope = numerics.where_valid(backend, moves, _batches.flat(backend, slope), math.nan)
        share = sigma if len(entries) > 1 else None
        pulls = {kind: _pull(backend, slope, rows, share) for kind, rows in entries.items()}

    mean, size, joined = _batches.mean_loss(
        backend,
        _batches.spoil(backend, _batches.flat(backend, losses), in_range, mask),
        mask,
        numbers.batch_size,
        [x for kind, pull in pulls.items() for x in (entries[kind].ids, pull)],
        replicas,
        _penalties(backend, entries, rates, mask),
    )
    limits = None if bounds is None else (math.log(bounds[0]), math.log(bounds[1]))
    for n, kind in enumerate(pulls):
        names, (ids, pull) = (f"log_{kind}", f"{kind}_velocity"), joined[2 * n : 2 * n + 2]
        tables = [getattr(state, name) for name in names]
        if ids.shape[0] > 0 and tables[0].shape[0] > 0:
            log = (
                entries[kind].log
                if replicas is None
                else _look_up(backend, tables[0], ids, None).log
            )
            tables = tables if donate else [backend.copy(x) for x in tables]
            arguments = ids, log, pull, size, *rates[kind]
            tables = write_tables(
                _descend, backend, tables, *arguments, momentum=momentum, limits=limits
            )
            state = replace(state, **dict(zip(names, tables, strict=True)))
    return Stepped(mean, state, entries)


def _descend(
    backend: Backend,
    tables: list[Array],
    ids: Array,
    log: Array,
    pull: Array,
    size: Array,
    lr: Array,
    decay: Array,
    *,
    momentum: float,
    limits: tuple[float, float] | None,
) -> tuple[Array, Array]:
    gradient = pull / -size if decay is None else pull / -size + decay * log
    return backend.descend_rows((tables[0], tables[1]), ids, log, gradient, lr, momentum, limits)


def _pull(backend: Backend, slope: Array, kind: _Rows, sigma: Array) -> Array:
    """Each entry's share of the rows' `slope`. `sigma` is None if it has the whole."""
    xp, rows, count = backend.xp, slope.shape[0], kind.ids.shape[0]
    if sigma is not None:
        slope = slope * (_batches.spread(backend, kind.temperature, rows) / sigma)
    if count == rows:
        return slope
    slope = _batches.by_index(backend, slope, count)
    moves = xp.isfinite(slope)
    return xp.where(moves.any(-1), xp.where(moves, slope, 0.0).sum(-1), math.nan)


def _penalties(
    backend: Backend, entries: dict[str, _Rows], rates: dict[str, Rates], mask: Array
) -> Array:
    """The weight decay, summed over the entries that a counted row uses. None without any."""
    total = None
    for kind, rows in entries.items():
        if rates[kind].decay is not None:
            terms = penalty(rows.log, rates[kind].decay)
            if mask is not None:
                used = _batches.by_index(backend, mask, terms.shape[0]).any(-1)
                terms = backend.xp.where(used, terms, 0.0)
            total = terms.sum() if total is None else total + terms.sum()
    return total
