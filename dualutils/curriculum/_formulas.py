"""The curriculum's loss, and the sparse momentum step on its tables."""

import math
from typing import NamedTuple, TypeVar

from dualutils._core import collectives, numerics
from dualutils._core.dispatch import formula, write_tables
from dualutils._core.logits import batches, loss
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import count_classes
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Replicas
from dualutils.curriculum import _batches, _guard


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


class RunState(NamedTuple):
    """What the settings from `DataParameters.for_run` have learned.

    Attributes:
        log_class: None, as the classes have no temperature.
        log_instance: The `(num_instances,)` log temperatures of the samples.
        class_velocity: None.
        instance_velocity: What is left of each sample's patience. Below zero, it is a suspect.
        gauge: Three numbers that say whether the model memorises: the running means of the
            excess's positive part and of the excess, and the peak of the first.
    """

    log_class: Array
    log_instance: Array
    class_velocity: Array
    instance_velocity: Array
    gauge: Array


State = TypeVar("State", CurriculumState, RunState)


class Rates(NamedTuple):
    """The numbers that a user may schedule, which are data to a compiled step. None is unused."""

    lrs: tuple[Array, Array]  # For the classes, then the instances.
    decays: tuple[Array, Array]
    label_smoothing: Array


class _Rows(NamedTuple):
    """One table's entries for a batch: one for each row, or for each sequence of rows."""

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


def _look_up(backend: Backend, table: Array, ids: Array, valid: Array) -> _Rows:
    if table.shape[0] == 0:  # An empty dataset still has padded batches.
        table = backend.xp.zeros(1, dtype=table.dtype, device=backend.device(table))
    log = backend.widen(backend.take_rows(backend.stop_gradient(table), ids))
    return _Rows(ids, valid, log, backend.xp.exp(log))


def _combine(backend: Backend, kinds: list[_Rows], rows: int) -> tuple[Array, Array]:
    """Each row's temperature, and whether its ids were in range."""
    valid = None
    for kind in kinds:
        valid = numerics.combine_masks(valid, _batches.spread(backend, kind.valid, rows))
    return total_temperature([_batches.spread(backend, k.temperature, rows) for k in kinds]), valid


@formula(per_sample=True)
def temperature(backend: Backend, state: State, labels: Array, indices: Array) -> Array:
    xp = backend.xp
    kinds = [
        _look_up(
            backend, table, *numerics.clip_ids(backend, _batches.flat(backend, ids), len(table))
        )
        for table, ids in ((state.log_class, labels), (state.log_instance, indices))
        if table is not None
    ]
    if not kinds:
        return xp.ones_like(labels, dtype=xp.float32)
    sigma, valid = _combine(backend, kinds, math.prod(labels.shape))
    return xp.reshape(numerics.where_valid(backend, valid, sigma, math.nan), labels.shape)


@formula()
def hottest(backend: Backend, table: Array, *, n: int) -> Array:
    return backend.top_indices(table, n)


@formula()
def step(
    backend: Backend,
    state: State,
    batch: Batch,
    indices: Array,
    batch_size: Array,
    rates: Rates,
    *,
    momentum: float,
    bounds: tuple[float, float] | None,
    window: int | None,
    ignore_index: int | None,
    learn: bool,
    donate: bool,
    replicas: Replicas,
) -> tuple[Array, State]:
    xp = backend.xp
    rows = math.prod(batches.sample_shape(batch))

    # `kinds` maps a table's position in the state (0 for classes, 1 for instances) to its rows.
    kinds: dict[int, _Rows] = {}
    if state.log_class is not None:
        labels = _batches.flat(backend, loss.classes_of(backend, batch))
        ids, _ = numerics.clip_ids(backend, labels, count_classes(batch.logits))
        kinds[0] = _look_up(backend, state.log_class, ids, None)
    if state.log_instance is not None:
        size = state.log_instance.shape[0]
        found = numerics.clip_ids(backend, _batches.flat(backend, indices), size)
        kinds[1] = _look_up(backend, state.log_instance, *found)
    sigma, in_range = _combine(backend, list(kinds.values()), rows) if kinds else (None, None)

    learn = learn and len(kinds) > 0
    losses, excess, mask = _cross_entropy(
        backend,
        batch,
        ignore_index,
        rates.label_smoothing,
        sigma,
        of_softmax=window is None,
        learn=learn,
    )
    if in_range is not None:
        losses = xp.where(in_range if mask is None else in_range >= mask, losses, math.nan)
    pulls = {}
    if learn:
        # NaN marks a row that moves nothing.
        excess = numerics.where_valid(
            backend, numerics.combine_masks(mask, in_range), excess, math.nan
        )
        if bounds is None:
            excess = xp.where(xp.isfinite(sigma), excess, math.nan)
        for i, kind in kinds.items():
            share = sigma if len(kinds) > 1 else None
            pulls[i] = _pull(backend, excess, kind, share, average=window is not None)

    decay = _penalties(backend, kinds, rates, mask)
    total, count = losses.sum(), rows if mask is None else mask.sum()
    if replicas is not None:
        (total, count, decay), kinds, pulls = _share(
            backend, state, (total, count, decay), kinds, pulls, replicas
        )
    size = loss.divisor(backend, count if batch_size is None else batch_size, total)
    mean = total / size

    tables = list(state)
    limits = None if bounds is None else (math.log(bounds[0]), math.log(bounds[1]))
    for i, pull in pulls.items():
        if pull.shape[0] == 0 or state[i].shape[0] == 0:
            continue
        fields = [i, i + 2] if window is None else [i, i + 2, 4]
        own = [tables[n] if donate else backend.copy(tables[n]) for n in fields]
        numbers = kinds[i].ids, kinds[i].log, pull, size, rates.lrs[i], rates.decays[i]
        own = write_tables(
            _descend, backend, own, *numbers, momentum=momentum, limits=limits, window=window
        )
        for n, table in zip(fields, own, strict=True):
            tables[n] = table
    return mean if decay is None else mean + decay, type(state)(*tables)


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
    window: int | None,
) -> list[Array]:
    """Step one kind's temperatures and velocities, and with a `window` the gauge after them."""
    gauges = []
    if window is None:
        gradient = pull / -size
    else:
        verdict = _guard.judge(tables[2])
        gradient, lr = -_guard.evidence(backend, pull, verdict), lr * verdict.heats
        gauges.append(_guard.observe(backend, tables[2], pull, window))
    if decay is not None:
        gradient = gradient + decay * log
    pair = tables[0], tables[1]
    return [*backend.descend_rows(pair, ids, log, gradient, lr, momentum, limits), *gauges]


def _cross_entropy(
    backend: Backend,
    batch: Batch,
    ignore_index: int | None,
    smoothing: Array,
    sigma: Array,
    *,
    of_softmax: bool,
    learn: bool,
) -> tuple[Array, Array, Array]:
    """Each row's loss, with `learn` that less its entropy, and its mask, as vectors.

    `sigma` divides the logits if it is `of_softmax`, and otherwise the results.
    """
    temperature = None
    if sigma is not None and of_softmax:
        temperature, sigma = backend.xp.reshape(sigma, batches.sample_shape(batch)), None
    losses, weight, summary = loss.cross_entropy(
        backend, batch, ignore_index, ("entropy",) if learn else (), smoothing, temperature
    )
    excess = None
    if learn:
        # -d(loss)/d(log sigma), for a softmax temperature.
        entropy = backend.stop_gradient(summary.entropy)
        excess = backend.stop_gradient(losses) - (entropy if weight is None else entropy * weight)
    found = [_batches.flat(backend, x) for x in (losses, excess)]
    losses, excess = [x if x is None or sigma is None else x / sigma for x in found]
    return losses, excess, _batches.flat(backend, summary.mask)


def _pull(backend: Backend, excess: Array, kind: _Rows, sigma: Array, *, average: bool) -> Array:
    """Each entry's share of the rows' `excess`. `sigma` is None if it has the whole."""
    xp, rows, count = backend.xp, excess.shape[0], kind.ids.shape[0]
    if sigma is not None:
        excess = excess * (_batches.spread(backend, kind.temperature, rows) / sigma)
    if count == rows:
        return excess
    excess = _batches.by_index(backend, excess, count)
    moves = xp.isfinite(excess)
    total = xp.where(moves, excess, 0.0).sum(-1)
    if average:
        total = total / xp.astype(moves.sum(-1).clip(1, None), total.dtype)
    return xp.where(moves.any(-1), total, math.nan)


def _penalties(backend: Backend, kinds: dict[int, _Rows], rates: Rates, mask: Array) -> Array:
    """The weight decay, summed over the entries that a counted row uses. None without any."""
    total = None
    for i, kind in kinds.items():
        if rates.decays[i] is not None:
            terms = penalty(kind.log, rates.decays[i])
            if mask is not None:
                used = _batches.by_index(backend, mask, terms.shape[0]).any(-1)
                terms = backend.xp.where(used, terms, 0.0)
            total = terms.sum() if total is None else total + terms.sum()
    return total


def _share(
    backend: Backend,
    state: State,
    sums: tuple[Array, Array, Array],
    kinds: dict[int, _Rows],
    pulls: dict[int, Array],
    replicas: Replicas,
) -> tuple[list[Array], dict[int, _Rows], dict[int, Array]]:
    """The loss's three sums over all replicas, and all of their rows, in one collective."""
    xp, (total, count, decay) = backend.xp, sums
    zero = xp.zeros_like(total)
    own = xp.stack([total, zero + count, zero if decay is None else zero + decay])[None]
    rows: list[Array] = [x for i, pull in pulls.items() for x in (kinds[i].ids, pull)]
    every, *rows = collectives.join(backend, [own, *rows], replicas)
    totals = every.sum(0)
    fixed = backend.stop_gradient(totals)
    return (
        [totals[0], fixed[1], None if decay is None else fixed[2]],
        {i: _look_up(backend, state[i], rows[2 * n], None) for n, i in enumerate(pulls)},
        {i: backend.stop_gradient(rows[2 * n + 1]) for n, i in enumerate(pulls)},
    )
