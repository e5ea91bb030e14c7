"""The curriculum's loss, and the sparse momentum step on its tables."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from dualutils._core import collectives, numerics
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Replicas

if TYPE_CHECKING:
    from dualutils.curriculum._parameters import DataParameters


class CurriculumState(NamedTuple):
    """`log_class` and `log_instance` are the log temperatures, or None if not learned."""

    log_class: Array
    log_instance: Array
    class_velocity: Array
    instance_velocity: Array


class Batch(NamedTuple):
    logits: Array
    labels: Array
    indices: Array
    mask: Array


class _Rows(NamedTuple):
    """One table's entries for a batch."""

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


def _look_up(backend: Backend, table: Array, ids: Array) -> _Rows | None:
    if table is None:
        return None
    ids, valid = numerics.safe_ids_if_needed(backend, ids, table.shape[0])
    if table.shape[0] == 0:  # An empty dataset still has padded batches.
        table = backend.xp.zeros(1, dtype=table.dtype, device=backend.device(table))
    log = backend.widen(backend.take_rows(backend.stop_gradient(table), ids))
    return _Rows(ids, valid, log, backend.xp.exp(log))


def _combine(kinds: list[_Rows]) -> tuple[Array, Array]:
    """Each sample's temperature, and whether its ids were in range."""
    valid = (
        kinds[0].valid
        if len(kinds) == 1
        else numerics.combine_masks(kinds[0].valid, kinds[1].valid)
    )
    return total_temperature([rows.temperature for rows in kinds]), valid


@formula(per_sample=True)
def temperature(backend: Backend, state: CurriculumState, labels: Array, indices: Array) -> Array:
    xp = backend.xp
    found = [
        None if table is None else _look_up(backend, table, xp.reshape(ids, (-1,)))
        for table, ids in ((state.log_class, labels), (state.log_instance, indices))
    ]
    kinds = [rows for rows in found if rows is not None]
    if not kinds:
        return xp.ones_like(labels, dtype=xp.float32)
    sigma, valid = _combine(kinds)
    return xp.reshape(numerics.where_valid(backend, valid, sigma, math.nan), labels.shape)


@formula()
def hottest(backend: Backend, table: Array, *, n: int) -> Array:
    return backend.top_indices(table, n)


@formula()
def step(
    backend: Backend,
    state: CurriculumState,
    batch: Batch,
    batch_size: Array,
    *,
    settings: DataParameters,
    donate: bool,
    replicas: Replicas,
) -> tuple[Array, CurriculumState]:
    xp = backend.xp
    logits, labels, indices, mask = _as_rows(backend, batch)
    by_class = _look_up(backend, state.log_class, labels)
    by_instance = _look_up(backend, state.log_instance, indices)
    kinds = [rows for rows in (by_class, by_instance) if rows is not None]
    labels, valid = numerics.safe_ids_if_needed(backend, labels, logits.shape[-1])
    if kinds:
        sigma, in_range = _combine(kinds)
        logits, valid = (
            logits * xp.reciprocal(sigma)[:, None],
            numerics.combine_masks(valid, in_range),
        )

    log_p = backend.log_softmax(logits)
    losses = -numerics.pick(backend, log_p, labels)
    penalties = [
        penalty(rows.log, decay)
        for rows, decay in (
            (by_class, settings.class_decay),
            (by_instance, settings.instance_decay),
        )
        if rows is not None and decay
    ]
    loss, size = _reduce(backend, losses, penalties, valid, mask, batch_size, replicas)
    if not kinds:
        return loss, state

    # d(loss)/d(sigma) = (z_y - sum(p z)) / (B sigma^2), which is (entropy - loss) / (B sigma).
    slope = (backend.entropy(log_p) - backend.stop_gradient(losses)) / (size * sigma)
    # Times sigma, which bounds each kind's factor: an infinite one has slope 0 but gradient NaN.
    finite = xp.isfinite(slope * sigma)
    moves = numerics.drop_if_all_true(
        backend, numerics.combine_masks(numerics.combine_masks(valid, mask), finite)
    )

    def descend(log: Array, velocity: Array, rows: _Rows | None, lr: float, decay: float) -> Array:
        if rows is None:
            return None, None
        gradient = slope * rows.temperature
        if decay:
            gradient = gradient + decay * rows.log
        # A negative id marks a row that changes nothing, so one array carries both facts.
        ids = numerics.where_valid(backend, moves, rows.ids, -1)
        ids, gradient = collectives.join(backend, [ids, gradient], replicas)
        if not donate:
            log, velocity = backend.copy(log), backend.copy(velocity)
        return _sparse_sgd(backend, settings, log, velocity, ids, gradient, lr)

    log_class, class_velocity = descend(
        state.log_class, state.class_velocity, by_class, settings.class_lr, settings.class_decay
    )
    log_instance, instance_velocity = descend(
        state.log_instance,
        state.instance_velocity,
        by_instance,
        settings.instance_lr,
        settings.instance_decay,
    )
    return loss, CurriculumState(log_class, log_instance, class_velocity, instance_velocity)


def _as_rows(backend: Backend, batch: Batch) -> Batch:
    """Flatten the sample axes, and clear masked logits before they can spoil a gradient."""
    xp = backend.xp
    logits, labels, indices, mask = batch
    if labels.ndim != 1:
        size = math.prod(labels.shape)
        logits = xp.reshape(logits, (size, logits.shape[-1]))
        labels, indices, mask = [None if x is None else xp.reshape(x, (size,)) for x in batch[1:]]
    logits = backend.widen(logits)
    if mask is not None:
        logits = xp.where(mask[:, None], logits, 0.0)
    return Batch(logits, labels, indices, mask)


def _reduce(
    backend: Backend,
    losses: Array,
    penalties: list[Array],
    valid: Array,
    mask: Array,
    batch_size: Array,
    replicas: Replicas,
) -> tuple[Array, Array | int]:
    """The mean loss plus the summed penalties, and the divisor of that mean."""
    xp = backend.xp
    size = max(losses.shape[0], 1) if batch_size is None else batch_size
    if batch_size is None and (mask is not None or replicas is not None):
        local = numerics.count(backend, numerics.mask_or_ones(backend, losses, mask))
        (size,) = collectives.total(backend, [local], replicas)
    if not isinstance(size, int):
        size = xp.astype(xp.where(size > 0, size, 1), losses.dtype)
    terms = numerics.where_valid(backend, valid, sum(penalties, losses / size), math.nan)
    terms = numerics.where_valid(backend, mask, terms, 0.0)
    return collectives.total(backend, [xp.sum(terms)], replicas)[0], size


def _sparse_sgd(
    backend: Backend,
    settings: DataParameters,
    log: Array,
    velocity: Array,
    ids: Array,
    gradient: Array,
    lr: float,
) -> tuple[Array, Array]:
    """Momentum SGD on the entries in `ids`, once each, writing into `log` and `velocity`."""
    if ids.shape[0] == 0 or log.shape[0] == 0:
        return log, velocity
    moves, any_moves = numerics.drop_if_all_true(backend, ids >= 0), None
    if moves is not None:
        # Shapes are static, so idle rows join some moving row with no gradient. If none moves,
        # they all write entry 0 back as it was.
        highest = backend.xp.max(ids)
        any_moves = highest >= 0
        ids = numerics.where_valid(backend, moves, ids, highest * any_moves)
        gradient = numerics.where_valid(backend, moves, gradient, 0.0)

    old = backend.take_rows(velocity, ids)
    slowed = numerics.where_valid(backend, any_moves, settings.momentum * old, old)
    velocity = backend.add_rows(backend.put_rows(velocity, ids, slowed), ids, gradient)

    old = backend.take_rows(log, ids)
    new = old - lr * backend.take_rows(velocity, ids)
    if settings.bounds is not None:
        new = new.clip(math.log(settings.bounds[0]), math.log(settings.bounds[1]))
    return backend.put_rows(log, ids, numerics.where_valid(backend, any_moves, new, old)), velocity
