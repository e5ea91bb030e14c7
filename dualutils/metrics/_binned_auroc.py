"""AUROC in fixed memory, from histograms of the scores."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dualutils._core import validation
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array
from dualutils.metrics import _reading, _update
from dualutils.metrics._summed import BuiltIn
from dualutils.metrics._totals import Totals

_LOGIT_SCALE = 4.0  # Half of the bins beyond each end of [0, 1] lie within this distance of it.
_LOOSE_BOUND = 0.01
# The kinds of sample that are counted, for `compute` to warn of.
_KINDS = _USUAL, _ODD_LABEL, _PROBABILITIES, _BAD_LABEL = range(4)


class AUROCState(NamedTuple):
    """The state of `AUROC`.

    Attributes:
        totals: The exact histograms, under a label of the metric's settings.
    """

    totals: dict[str, Totals]


@dataclass(frozen=True)
class AUROC(BuiltIn):
    """`auroc` over many batches. Scores that share a bin count as tied.

    `update` takes scores and labels in one of three forms:

    - a probability, logit or other score for each binary label;
    - `(..., C)` logits or log-probabilities, which go through a softmax, and `(...)` classes;
    - with `num_classes`, `(..., C)` scores and binary labels of the same shape.

    `compute` gives `auroc`, and `error_bound`, the most by which the exact area can differ from
    it. With `num_classes`, they are means over the classes, and `class_auroc` is `(C,)`. A class
    that lacks positives or negatives is NaN there, and is left out of the means.

    Args:
        bins: How many bins. They cover all real numbers, and are finest near 0 and 1. The state
            takes 16 bytes for each bin and class.
        num_classes: C, to score each class against the rest. Without it there are two classes.

    >>> metric = AUROC()
    >>> metric.compute(metric.update(metric.init(), [0.1, 0.4, 0.5, 0.9], [0, 1, 0, 1]))
    {'auroc': 0.75, 'error_bound': 0.0}
    """

    bins: int = 4096
    _: KW_ONLY
    num_classes: int | None = None

    _state: ClassVar[type[Any]] = AUROCState
    _reads: ClassVar[_update.Reads] = "scores"
    _fields: ClassVar[tuple[str, ...]] = ("confidence", "sum_of_logits", "margin", "label")

    def __post_init__(self) -> None:
        bins, classes = validation.integer("bins", self.bins, minimum=2), self.num_classes
        classes = None if classes is None else validation.integer("num_classes", classes, minimum=2)
        if bins > 2**20 or bins * (classes or 1) > 2**28:
            raise ValueError(
                f"{bins} bins for {classes or 2} classes are too many; pass fewer bins, "
                "or gather the scores and call auroc"
            )
        validation.set_fields(self, bins=bins, num_classes=classes)
        self._planned()

    def update(  # type: ignore[override]
        self,
        state: Any,
        scores: Array,
        labels: Array,
        *,
        mask: Array = None,
        ignore_index: int | None = None,
        class_axis: int = -1,
        across: Across = None,
    ) -> Any:
        """Add a batch.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            scores: One for each binary label, or `(..., C)` logits. Without `num_classes`, also
                the `logits.Summary` of two classes.
            labels: Binary labels of the scores' shape, or `(...)` integer classes.
            mask: Boolean, true for the samples that count, along the samples' leading axes.
            ignore_index: A label whose samples do not count, such as -100.
            class_axis: The scores' axis of classes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        return self._updated(state, (scores, labels), mask, ignore_index, class_axis, across)

    def zeros(self) -> dict[str, Any]:
        """The counts: for each class, its negatives' bins and its positives'. Bin 0 is NaN's."""
        size = (self.num_classes or 1) * 2 * (self.bins + 1)
        return {"histograms": np.zeros(size, np.int8), "kinds": np.zeros(len(_KINDS), int)}

    def _check(self, batch: Batch) -> None:
        scores = batch.logits
        if isinstance(scores, Summary):
            if self.num_classes is not None or count_classes(scores) != 2:
                validation.refuse_summary("AUROC of each class")
        elif self.num_classes is not None or _reading.has_classes(batch):
            if scores.ndim == 0 or scores.shape[-1] != (self.num_classes or 2):
                raise ValueError(
                    f"scores have shape {tuple(scores.shape)} with the classes last, but "
                    f"num_classes is {self.num_classes}; for more than two classes, it must match"
                )
        elif scores.ndim == 2 and scores.shape[-1] > 1:
            validation.warn_once(
                "AUROC pools",
                "AUROC pools scores and labels of one shape into one curve. If each column is a "
                "class, pass num_classes=; if not, flatten both",
            )

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        xp, labels = backend.xp, batch.labels
        classes = xp.arange(self.num_classes or 1, device=backend.device(labels))
        if not _reading.has_classes(batch):
            scores, positive = backend.widen(batch.logits), labels != 0
            bad, kind = labels != labels, backend.as_index(positive & (labels != 1)) * _ODD_LABEL
        else:
            adds_up = abs(summary.sum_of_logits - 1) < _reading.PROBABILITY_SLACK
            bad = summary.label == count_classes(summary)
            kind = backend.as_index(adds_up) * _PROBABILITIES
            if self.num_classes is None:
                positive = summary.label == 1
                # The odds of class 1, which are 1 where it leads, times the leader's probability.
                lead = xp.where(positive, summary.margin, -summary.margin)
                scores = xp.exp(lead.clip(None, 0)) * summary.confidence
            else:
                positive, logits = labels[..., None] == classes, backend.widen(batch.logits)
                odds = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
                scores = odds * summary.confidence[..., None]
        histogram = backend.as_index(positive)
        if self.num_classes is not None:
            histogram = histogram + 2 * classes
        position = histogram * (self.bins + 1) + _find_bins(backend, scores, self.bins)
        return {"histograms": (position, 1), "kinds": (xp.where(bad, _BAD_LABEL, kind), 1)}

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The area and its bound, from the `totals` that `zeros` names."""
        counts = totals["histograms"].reshape(-1, 2, self.bins + 1).astype(np.float64)
        negatives, positives = counts[:, 0], counts[:, 1]
        pairs = positives.sum(axis=1) * negatives.sum(axis=1)
        areas = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1) / pairs
        # A pair in one bin was counted as half, and is truly 0, half or 1. Two NaNs do tie.
        bounds = (positives * negatives)[:, 1:].sum(axis=1) / (2 * pairs)
        if totals["kinds"][_BAD_LABEL]:
            areas = np.full_like(areas, math.nan)
        scored = pairs > 0
        area, bound = (x[scored].sum() / scored.sum() for x in (areas, bounds))
        _warn(totals["kinds"], len(areas), lacking=counts.any() and not scored.all(), bound=bound)
        per_class = {} if self.num_classes is None else {"class_auroc": areas}
        return {"auroc": area, "error_bound": bound, **per_class}


def _find_bins(backend: Backend, scores: Array, bins: int) -> Array:
    """Bins from 1 that never fall as the score rises, and 0 for NaN.

    Half are for [0, 1], by fourth roots that spread out probabilities near either end. A quarter
    are for each side of it. Roots and quotients round alike everywhere, as logarithms do not.
    """
    xp, inside = backend.xp, scores.clip(0, 1)
    within = xp.sqrt(xp.sqrt(inside)) - xp.sqrt(xp.sqrt(1 - inside))
    under, over = [xp.reciprocal(1 + x.clip(0) / _LOGIT_SCALE) for x in (-scores, scores - 1)]
    position = ((within + (under - over) + 2) * (bins / 4)).clip(0, bins - 1) + 1
    return backend.as_index(xp.nan_to_num(position))


def _warn(kinds: Any, curves: int, *, lacking: bool, bound: float) -> None:
    bad, odd, padding = (
        kinds[_BAD_LABEL],
        kinds[_ODD_LABEL],
        "If they are padding, pass ignore_index=",
    )
    if bad:
        cause, text = "bad", f"is NaN, since {bad} labels were NaN or no class. {padding}"
    elif odd:
        cause, text = (
            "odd",
            f"counted {odd} labels that were neither 0 nor 1 as positive. {padding}",
        )
    elif curves > 2 and kinds[_PROBABILITIES] > kinds[_USUAL]:
        cause = "probabilities"  # With two classes, a second softmax keeps the order.
        text = "took the softmax of what look like probabilities. Pass logits or log-probabilities"
    elif lacking:
        cause, text = "lacking", "has no area for a class that lacks positives or negatives"
    elif bound > _LOOSE_BOUND:
        cause = "loose"
        text = (
            f"may be off by {bound:.3f}, since many scores share a bin. Pass more bins, "
            "or gather the scores and call auroc"
        )
    else:
        return
    validation.warn_once(("AUROC", cause), f"AUROC {text}")
