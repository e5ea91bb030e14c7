"""The rule of `for_run`, in each step: weigh the batch, and keep its record.

A model contradicts two kinds of label: wrong ones, and right ones that it has not learned yet.
A few samples are held out of the loss for a while, which lets `_review` tell the two apart.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualutils._core import numerics
from dualutils._core.dispatch import formula, write_tables
from dualutils._core.logits import loss
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Replicas
from dualutils.curriculum import _batches, _review
from dualutils.curriculum._base import Numbers, Stepped
from dualutils.curriculum._review import Plan, Status

_READ = ("log_prob", "confidence", "margin", "rival", "label")
_COUNTED_CLASSES = 4096  # Later classes share these counts, as the state cannot know how many come.
_WIDEST_MARGIN = 100.0  # So that a class which -inf rules out gives a number.
# The hash squares the index. Even steps would hold out whole classes where those take turns.
_PRIME, _FACTOR = 32_749, 20_241


class RunState(NamedTuple):
    """What the settings from `DataParameters.for_run` have learned. Their `compute` reads it.

    Attributes:
        samples: `(num_instances, 3)`: the weighted sum of each sample's margins, the sum of those
            weights, and the last probability that the model gave to other classes.
        class_counts: How often each class has been a label.
        histograms: This epoch's held-out samples by confidence, and the others by margin.
        status: What the last review decided.
        history: A few numbers from the reviews so far.
    """

    samples: Array
    class_counts: Array
    histograms: Array
    status: Array
    history: Array


def new_state(size: int) -> RunState:
    tables = np.zeros((size, 3), np.float32), np.zeros(_COUNTED_CLASSES, np.float32)
    return RunState(*tables, *_review.new_tables())


def is_held_out(indices: Array, share: float) -> Array:
    small = indices % _PRIME  # So that every product fits 32 bits.
    return small * _FACTOR % _PRIME * small % _PRIME < math.ceil(share * _PRIME)


def mean_margin(samples: Array) -> Array:
    """It is 0 for a sample that has not been seen."""
    return samples[:, 0] / samples[:, 1].clip(1, None)


@formula(per_sample=True)
def temperature(backend: Backend, state: RunState, labels: Array, indices: Array) -> Array:
    xp, size = backend.xp, state.samples.shape[0]
    ids, in_range = numerics.clip_ids(backend, _batches.flat(backend, indices), size)
    margins = mean_margin(_batches.take(backend, state.samples, ids))
    sigma = xp.where(margins < Status(*state.status).threshold, math.inf, xp.ones_like(margins))
    sigma = numerics.where_valid(backend, in_range, sigma, math.nan)
    return xp.reshape(_batches.spread(backend, sigma, math.prod(labels.shape)), labels.shape)


@formula()
def lowest_margins(backend: Backend, state: RunState, *, n: int) -> Array:
    margins = backend.xp.where(state.samples[:, 1] > 0, mean_margin(state.samples), math.nan)
    return backend.top_indices(-margins, n)


@formula()
def step(
    backend: Backend,
    state: RunState,
    batch: Batch,
    indices: Array,
    numbers: Numbers,
    used: Array,
    *,
    plan: Plan,
    ignore_index: int | None,
    donate: bool,
    replicas: Replicas,
) -> Stepped:
    ids, in_range = numerics.clip_ids(backend, _batches.flat(backend, indices), plan.size)
    weights = used
    if used is None:
        weights, held = _weigh(backend, state, ids, plan)
        weights = backend.outlive(weights) if donate else weights
    losses, _, summary = loss.cross_entropy(
        backend, batch, ignore_index, _READ, numbers.label_smoothing
    )
    losses, mask = _batches.flat(backend, losses), _batches.flat(backend, summary.mask)
    weight, in_range = [_batches.spread(backend, x, losses.shape[0]) for x in (weights, in_range)]
    visits = []
    if used is None and plan.size > 0 and losses.shape[0] > 0:
        counted = numerics.combine_masks(mask, in_range)
        packed = indices.ndim > 1 or ids.shape[0] > plan.batch_size  # Maybe one for each token.
        visits = _observe(backend, state, summary, counted, ids, held, packed=packed)
    losses = _batches.spoil(backend, losses * weight, in_range, mask)
    mean, _, visits = _batches.mean_loss(
        backend, losses, mask, numbers.batch_size, visits, replicas
    )
    if len(visits) > 0:
        state = state if donate else RunState(*map(backend.copy, state))
        state = write_tables(_record, backend, state, *visits, plan=plan)
    return Stepped(mean, state, weights)


def _weigh(backend: Backend, state: RunState, ids: Array, plan: Plan) -> tuple[Array, Array]:
    """Weights in which the others make up for those left out or held out; and who is held out."""
    status = Status(*state.status)
    kept = mean_margin(_batches.take(backend, state.samples, ids)) >= status.threshold
    held = is_held_out(ids, plan.held_out) & (status.epoch < plan.release)
    return (kept > held) * status.scale, held


def _observe(
    backend: Backend,
    state: RunState,
    summary: Summary,
    counted: Array,
    ids: Array,
    held: Array,
    *,
    packed: bool,
) -> list[Array]:
    """Each visit's index and its means; each row's class, and whether it counts.

    A visit is to a sample, or to all the rows of one sequence. The means are of the margin with
    its class term, 1, the margin without it, the confidence, the label's probability, and `held`.
    """
    xp = backend.xp
    log_prob, confidence, margin, rival, label = [
        _batches.flat(backend, backend.stop_gradient(getattr(summary, name))) for name in _READ
    ]
    pair = xp.stack([label, rival])
    pair = pair % _COUNTED_CLASSES if count_classes(summary) >= _COUNTED_CLASSES else pair
    # The model favours the commoner class, which is no evidence against a rare label. The
    # term never lowers a margin, or a label that the model agrees with could be left out.
    priors = xp.log1p(state.class_counts[pair])
    margin = margin.clip(-_WIDEST_MARGIN, _WIDEST_MARGIN)
    spared = margin + (priors[1] - priors[0]).clip(0, None)
    columns = [spared, xp.ones_like(margin), margin, confidence, xp.exp(log_prob)]
    columns.append(_batches.spread(backend, xp.astype(held, margin.dtype), margin.shape[0]))
    counted = numerics.combine_masks(confidence > 0, counted)  # False for NaN.
    values = xp.where(counted[:, None], xp.stack(columns, axis=1), 0.0)
    values = xp.astype(values, state.samples.dtype, copy=False)
    by_row = [pair[0], values[:, 1]]
    if ids.shape[0] < values.shape[0]:
        values = _batches.by_index(backend, values, ids.shape[0]).sum(1)
    if packed:
        # The rows that share an index are one sequence.
        order = backend.top_indices(ids, ids.shape[0])
        ids, values = backend.take_rows(ids, order), backend.take_rows(values, order)
        starts = xp.concat([xp.ones_like(ids[:1]), backend.as_index(ids[1:] != ids[:-1])])
        runs = xp.cumsum(starts, 0) - 1
        values, ids = [backend.sum_rows(x, runs, ids.shape[0]) for x in (values, ids * starts)]
    if packed or ids.shape[0] < counted.shape[0]:
        values = values / values[:, 1:2].clip(1, None)
    return [ids, values, *by_row]


def _record(
    backend: Backend,
    given: Sequence[Array],
    ids: Array,
    values: Array,
    labels: Array,
    counted: Array,
    *,
    plan: Plan,
) -> RunState:
    state = RunState(*given)
    xp, epoch = backend.xp, Status(*state.status).epoch
    seen, raw_margin, confidence, p_label, held = [values[:, i] for i in range(1, 6)]
    old, miss = backend.take_rows(state.samples, ids), seen - p_label
    # The bounds keep an index that a batch repeats from overshooting ever further.
    change = miss - seen * old[:, 2].clip(0, 1)
    # Later visits count for more, so that a sample which the model has learned comes back.
    added = xp.concat([values[:, :2] * (epoch + 1), change[:, None]], axis=1)
    bins = _review.find_bins(backend, held > 0, confidence, mean_margin(old + added))
    columns = seen, xp.astype(raw_margin < 0, seen.dtype), miss, change * change
    found = backend.sum_rows(xp.stack(columns, axis=1), bins, state.histograms.shape[0])
    tables = state.histograms + found, state.status, state.history
    # Written over the old ones, so that a CUDA graph finds them where it left them.
    reviewed = backend.blend(
        [state.histograms, state.status, state.history],
        _review.review_if_due(backend, *tables, plan),
        1.0,
        True,
        True,
    )
    return RunState(
        backend.add_rows(state.samples, ids, added),
        backend.add_rows(state.class_counts, labels, counted),
        *reviewed,
    )
