"""AUROC in fixed memory, from histograms of the scores."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dualutils._core import validation
from dualutils._core.labels import PROBABILITY_SLACK
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array
from dualutils.metrics import _histograms, _layout, _reading, _refusals, _update
from dualutils.metrics._summed import BuiltIn
from dualutils.metrics._totals import Totals

_MOST_UNRESOLVED = 0.01
_KINDS, _UNIFORM, _PROBABILITIES, _BAD_LABEL = 4, 1, 2, 3  # Of sample. 0 is the usual one.


class AUROCState(NamedTuple):
    """The state of `AUROC`.

    Attributes:
        totals: The exact histograms, under a label of the metric's settings.
    """

    totals: dict[str, Totals]

    def _from_stored(self, *stored: Any) -> dict[str, Any]:
        return _layout.from_stored(self, *stored)


@dataclass(frozen=True)
class AUROC(BuiltIn[AUROCState]):
    """`auroc` over many batches. Scores that share a bin count as tied.

    `update` takes scores and labels in one of three forms:

    - a probability, logit or other score for each binary label;
    - `(..., C)` logits or log-probabilities, which go through a softmax, and `(...)` classes;
    - with `num_classes`, `(..., C)` scores and binary labels of the same shape.

    `compute` gives `auroc`, and `error_bound`, the most by which the exact area can differ from
    it. With `num_classes`, they are means over the classes, and `class_auroc` is `(C,)`. A class
    that lacks positives or negatives is NaN there, and is left out of the means.

    `compute` raises if scores that the bins cannot tell apart leave over 0.01 of the area in doubt.
    One curve knows equal scores from close ones, and gives them their exact area. With
    `num_classes` it raises for both, unless every row is uniform, as from a head of zeros.

    Args:
        bins: How many bins, of 16 bytes for each class. They suit logits and probabilities.
        num_classes: C, to score each class against the rest. Without it there is one curve, whose
            bins also follow the scores to any offset and scale, for 256 KiB more.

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
    _added: ClassVar[tuple[str, ...]] = ("digits",)

    def __post_init__(self) -> None:
        bins, classes = validation.integer("bins", self.bins, minimum=2), self.num_classes
        classes = None if classes is None else validation.integer("num_classes", classes, minimum=2)
        if bins > 2**20:
            raise ValueError(f"bins must be at most {2**20}, got {bins}")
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
            mask: True or nonzero for the samples that count, along the samples' leading axes.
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
        histograms = _layout.counts(self, size, "Pass fewer bins")
        digits = {} if self.num_classes else {"digits": np.zeros(_histograms.DIGIT_COUNTS, np.int8)}
        return {"histograms": histograms, "kinds": np.zeros(_KINDS, int), **digits}

    def _needs_logits(self) -> bool:
        return self.num_classes is not None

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
        elif scores.ndim > 1 and scores.shape[-1] > 1:
            raise ValueError(
                f"scores and labels of shape {tuple(scores.shape)} can be read two ways. If the "
                f"last axis holds a label for each class, use "
                f"AUROC(num_classes={scores.shape[-1]}). To pool all scores, pass scores[..., None]"
            )

    def _terms(self, backend: Backend, batch: Batch, summary: Any) -> dict[str, Any]:
        xp, labels, fingerprints = backend.xp, batch.labels, None
        if not _reading.has_classes(batch):
            ranked = scores = backend.widen(batch.logits)
            fingerprints = summary
            row = backend.as_index(labels == 1)
            kind = (labels != row) * _BAD_LABEL
        elif self.num_classes is None:
            row, kind = summary.label.clip(None, 1), (summary.label == 2) * _BAD_LABEL
            ranked = xp.where(summary.label == 1, summary.margin, -summary.margin)
            # The odds of class 1, which are 1 where it leads, times the leader's probability.
            scores = xp.exp(ranked.clip(None, 0)) * summary.confidence
        else:
            adds_up = abs(summary.sum_of_logits - 1) < PROBABILITY_SLACK
            is_uniform = summary.confidence < (1 + 1e-6) / self.num_classes
            kind = xp.where(adds_up, _PROBABILITIES, is_uniform * _UNIFORM)
            kind = xp.where(summary.label == self.num_classes, _BAD_LABEL, kind)
            logits = backend.widen(batch.logits)
            odds = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
            scores = odds * summary.confidence[..., None]
        if self.num_classes is not None:
            classes = xp.arange(self.num_classes, device=backend.device(labels))
            row = 2 * classes + (
                labels[..., None] == classes if _reading.has_classes(batch) else row
            )
        softmaxed = _reading.has_classes(batch)
        bins = _histograms.find_bins(backend, scores, self.bins, are_probabilities=softmaxed)
        position = row * (self.bins + 1) + bins
        terms = {"histograms": (position, 1), "kinds": (backend.as_index(kind), 1)}
        if self.num_classes is None:
            terms["digits"] = _histograms.find_digits(backend, ranked, row, fingerprints), 1
        return terms

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The area and its bound, from the `totals` that `zeros` names."""
        kinds, counts = totals["kinds"], totals["histograms"].reshape(-1, 2, self.bins + 1)
        _refusals.no_bad_labels(kinds[_BAD_LABEL], binary=True)
        if len(counts) > 2:  # A second softmax keeps the order of two classes.
            _refusals.no_probability_rows(kinds[_PROBABILITIES], kinds.sum())
        areas, bounds, unresolved = _histograms.areas(counts, totals.get("digits"))
        scored = ~np.isnan(areas)
        area, bound, unresolved = (
            x[scored].sum() / scored.sum() for x in (areas, bounds, unresolved)
        )
        if unresolved > _MOST_UNRESOLVED and kinds[_UNIFORM] < kinds.sum():
            raise ValueError(
                f"AUROC could be off by {bound:.3f}, since its bins cannot tell these scores "
                "apart. Bring them to the scale of logits (take the log of likelihoods, subtract "
                "an offset, leave out a sigmoid), or gather them and call auroc"
            )
        if counts.any() and not scored.all():
            message = "AUROC has no area for a class that lacks positives or negatives"
            validation.warn_once("AUROC lacking", message)
        per_class = {} if self.num_classes is None else {"class_auroc": areas}
        return {"auroc": area, "error_bound": bound, **per_class}
