"""The rule of `for_run`, once an epoch: whether to leave samples out, and below which margin.

While a model learns, the held-out samples improve with the others. While it memorises, only the
others do. And where it is surest of the held-out ones, it disagrees with about the share of labels
that is wrong. All this is read from two small histograms, so no step visits the whole dataset.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import numerics
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

NOBODY = -1e20
"""The threshold while no sample is left out."""

_BINS, _HISTORY = 256, 64
_TOP_LOG_ODDS, _BINS_PER_LOG_ODDS = 12.0, (_BINS - 1) / 20
_TOP_LOG_MARGIN, _BINS_PER_LOG_MARGIN = 5.0, (_BINS - 1) / 12

# The model memorises once the trained samples have gained this much probability, and two standard
# errors, beyond one and a half times what the held-out ones have.
_LEAD, _ERRORS, _PACE = 0.03, 2.0, 1.5
# A short run may end before that. It starts halfway if the estimated share has stopped falling.
# A few held-out samples can show that by chance, so they must also clearly lag the trained ones.
_SETTLED, _MOST_IF_LATE, _MANY_HELD, _CLEAR_GAP = 0.8, 0.5, 1000, 0.75
# A model that gets most held-out labels wrong may only be short of data. If it has already fitted
# many of the labels that the estimate calls wrong, that is the likelier cause.
_MOSTLY_WRONG, _STILL_CONTRADICTED = 0.55, 0.75
_MOST_WRONG = 0.75  # Beyond this, as for text, the labels are uncertain by nature.
_EXTRA = 1.2  # The lowest estimate of a run is too low, and a wrong label costs more than it saves.


class Plan(NamedTuple):
    size: int
    batch_size: int
    epochs: float
    held_out: float
    release: float  # The epoch from which no sample is held out.


class Status(NamedTuple):
    """The entries of `RunState.status`."""

    epoch: Array = 0.0
    threshold: Array = NOBODY  # A sample whose mean margin is lower is left out.
    scale: Array = 1.0  # The weight of the others.
    memorises: Array = 0.0  # 1 once that has been seen.
    began: Array = 0.0  # The epoch after which samples were first left out, or 0.
    share: Array = 1.0  # Of wrong labels.
    early_share: Array = 1.0  # That estimate halfway to the release.
    error: Array = 1.0  # On all held-out samples.
    last_share: Array = 1.0
    last_error: Array = 1.0
    least_lead: Array = _PACE


HISTORY = ("epoch", "trained", "held_out", "wrong_share", "left_out")


def new_tables() -> tuple[NDArray[Any], ...]:
    """The histograms, the status and the history.

    A bin sums 1, whether the prediction was wrong, `1 - p(label)`, and the square of its change.
    """
    histograms, history = np.zeros((2 * _BINS, 4)), np.zeros((_HISTORY, len(HISTORY)))
    return tuple(np.asarray(x, np.float32) for x in (histograms, Status(), history))


def find_bins(backend: Backend, held: Array, confidence: Array, margin: Array) -> Array:
    """Held-out samples by falling confidence; then the others by rising margin, up to 0."""
    xp = backend.xp
    by_confidence = (
        _TOP_LOG_ODDS + xp.log((xp.reciprocal(confidence) - 1).clip(0, None))
    ) * _BINS_PER_LOG_ODDS
    by_margin = (_TOP_LOG_MARGIN - xp.log((-margin).clip(0, None))) * _BINS_PER_LOG_MARGIN
    position = xp.where(held, by_confidence, by_margin).clip(0, _BINS - 1)
    return backend.as_index(position) + ~held * _BINS


def review_if_due(
    backend: Backend, histograms: Array, status: Array, history: Array, plan: Plan
) -> tuple[Array, Array, Array]:
    """The three tables, which it gives up, after a review if they hold an epoch's visits."""
    stretch = max(plan.epochs / _HISTORY, 1)  # Of epochs, whose last review the history keeps.
    numbers = (
        *(plan.size, plan.held_out, plan.release, stretch, _LEAD, _ERRORS, _PACE, _CLEAR_GAP),
        *(_SETTLED, _MOST_IF_LATE, _MOSTLY_WRONG, _STILL_CONTRADICTED, _MOST_WRONG, _EXTRA),
        *(_MANY_HELD, _TOP_LOG_MARGIN, _BINS_PER_LOG_MARGIN, NOBODY),
    )
    if backend.review_epoch((histograms, status, history), numbers):
        return histograms, status, history
    xp, visits = backend.xp, histograms[:, 0].sum()
    waiting = visits < plan.size
    if numerics.drop_if_all_true(backend, waiting) is None:
        return histograms, status, history
    new, row = _review(backend, histograms, Status(*status), visits, plan)
    place = xp.floor(status[0] / stretch).clip(None, _HISTORY - 1)
    is_kept = waiting | (xp.arange(_HISTORY, device=backend.device(history)) != place)
    return (
        histograms * waiting,
        xp.where(waiting, status, xp.stack(list(new))),
        xp.where(is_kept[:, None], history, xp.stack(row)),
    )


def _review(
    backend: Backend, histograms: Array, old: Status, visits: Array, plan: Plan
) -> tuple[Status, list[Array]]:
    xp, held, trained = backend.xp, histograms[:_BINS], histograms[_BINS:]
    epoch, sums = old.epoch + visits / plan.size, held.sum(0)
    holding, count = sums[0] > 0, sums[0].clip(1, None)
    _, error, held_miss, noise = sums / count
    trained_count = (visits - sums[0]).clip(1, None)
    trained_miss = trained[:, 2].sum() / trained_count

    # Each error rate is the lowest so far, of its means over two epochs.
    sure = xp.minimum((count / 2 - xp.cumsum(held[:, 0], 0) + held[:, 0]).clip(0, None), held[:, 0])
    sure_error = (sure * held[:, 1] / held[:, 0].clip(1, None)).sum() / (count / 2)
    share = xp.where(holding, xp.minimum(old.share, (sure_error + old.last_share) / 2), old.share)
    least = xp.where(holding, xp.minimum(old.error, (error + old.last_error) / 2), old.error)
    early_share = xp.where(epoch <= plan.release / 2, share, old.early_share)

    lead, is_released = _PACE * held_miss - trained_miss, epoch >= plan.release
    leads = lead - old.least_lead > _LEAD + _ERRORS * xp.sqrt(noise / count)
    is_sure = (count >= _MANY_HELD) | ((held_miss - trained_miss) * xp.sqrt(count) > _CLEAR_GAP)
    is_late = is_released & is_sure & (share > _SETTLED * early_share) & (share < _MOST_IF_LATE)
    memorises = xp.maximum(old.memorises, xp.astype(holding & (leads | is_late), epoch.dtype))

    below = xp.cumsum(trained[:-1, 0], 0) / trained_count
    is_noise = (least <= _MOSTLY_WRONG) | (below[-1] >= _STILL_CONTRADICTED * share)
    acts = (memorises > 0) & is_noise & (share > 0) & (share < _MOST_WRONG)
    dropped = (below <= _EXTRA * share) & acts
    edge = xp.astype(dropped, below.dtype).sum() / _BINS_PER_LOG_MARGIN
    threshold = xp.where(acts, -xp.exp(_TOP_LOG_MARGIN - edge), NOBODY)
    left_out = xp.max(below * dropped)
    scale = 1 / ((1 - left_out) * (1 - plan.held_out * xp.astype(~is_released, below.dtype)))

    began = xp.where((old.began == 0) & (left_out > 0), epoch, old.began)
    least_lead = xp.minimum(old.least_lead, lead)
    new = Status(
        epoch,
        threshold,
        scale,
        memorises,
        began,
        share,
        early_share,
        least,
        sure_error,
        error,
        least_lead,
    )
    return new, [epoch, 1 - trained_miss, holding * (1 - held_miss), share, left_out]
