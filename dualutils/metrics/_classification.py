"""Scores of the predicted classes: precision, recall, F1, IoU and the confusion matrix."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils.metrics import _layout, _refusals
from dualutils.metrics._summed import BuiltIn
from dualutils.metrics._totals import Totals


class ClassificationState(NamedTuple):
    """The state of `Classification`.

    Attributes:
        totals: The exact counts, under a label of the metric's settings.
    """

    totals: dict[str, Totals]


@dataclass(frozen=True)
class Classification(BuiltIn[ClassificationState]):
    """Per-class and averaged scores of the highest logit, from exact counts.

    `update` takes `(..., C)` logits or probabilities, and `(...)` labels. `compute` gives the
    floats `accuracy`, `balanced_accuracy`, `macro_precision`, `macro_recall`, `macro_f1`,
    `weighted_f1`, `mean_iou`, `mcc` and `kappa`, and the `(C,)` arrays `precision`, `recall`,
    `f1`, `iou` and `support`.

    As in scikit-learn, a class's 0 / 0 is 0, a macro mean is over the classes that were labelled
    or predicted, and `balanced_accuracy` is over those that were labelled. A row of NaN, or one
    that predicts the `ignore_index`, is wrong and predicts no class.

    Args:
        num_classes: C, at least 2.
        matrix: Also give `confusion`, `(C, C)` counts with a row for each true class. The state
            then takes 8 bytes for each pair, which every update copies, and not 24 for each class.

    >>> metric = Classification(3)
    >>> result = metric.compute(metric.update(metric.init(), [[2, 1, 0]] * 4, [0, 0, 0, 1]))
    >>> result["accuracy"], result["macro_recall"], result["support"].tolist()
    (0.75, 0.5, [3, 1, 0])
    """

    num_classes: int
    _: KW_ONLY
    matrix: bool = False

    _state: ClassVar[type[Any]] = ClassificationState
    _fields: ClassVar[tuple[str, ...]] = ("label", "predicted")

    def __post_init__(self) -> None:
        classes = validation.integer("num_classes", self.num_classes, minimum=2)
        matrix = validation.flag("matrix", self.matrix)
        validation.set_fields(self, num_classes=classes, matrix=matrix)
        self._planned()

    def zeros(self) -> dict[str, Any]:
        """The counts. One spare class takes the bad labels, and the predictions of no class."""
        size = self.num_classes + 1
        if self.matrix:
            return {"pairs": _layout.counts(self, size * size, "Only `confusion` needs the matrix")}
        return {name: np.zeros(size, np.int8) for name in ("labelled", "predicted", "hits")}

    def _check(self, batch: Batch) -> None:
        if count_classes(batch.logits) != self.num_classes:
            raise ValueError(
                f"logits must have num_classes={self.num_classes} entries on their class axis, "
                f"got {count_classes(batch.logits)}"
            )

    def _ignoring(self, backend: Backend, summary: Summary, ignore_index: int) -> Summary:
        ignored = summary.predicted == ignore_index
        predicted = backend.xp.where(ignored, self.num_classes, summary.predicted)
        return replace(summary, predicted=predicted)

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        label, predicted, spare = summary.label, summary.predicted, self.num_classes
        if self.matrix:
            return {"pairs": (label * (spare + 1) + predicted, 1)}
        hit = predicted == label
        return {"labelled": (label, 1), "predicted": (predicted, 1), "hits": (label, hit)}

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The scores, from the `totals` that `zeros` names."""
        if self.matrix:
            pairs = totals["pairs"].reshape(self.num_classes + 1, -1)
            labelled, predicted, hits = pairs.sum(axis=1), pairs.sum(axis=0), pairs.diagonal()
        else:
            labelled, predicted, hits = totals["labelled"], totals["predicted"], totals["hits"]
        _refusals.no_bad_labels(labelled[-1])
        scores = _scores(labelled[:-1], predicted[:-1], hits[:-1])
        accuracy = {"accuracy": hits[:-1].sum() / labelled.sum()}
        return accuracy | scores | ({"confusion": pairs[:-1, :-1].copy()} if self.matrix else {})


def _scores(support: NDArray[Any], predicted: NDArray[Any], hits: NDArray[Any]) -> dict[str, Any]:
    precision, recall = hits / np.maximum(predicted, 1), hits / np.maximum(support, 1)
    f1 = 2 * hits / np.maximum(support + predicted, 1)
    iou = hits / np.maximum(support + predicted - hits, 1)
    present = support + predicted > 0

    def mean(values: NDArray[Any], weights: NDArray[Any]) -> Any:
        return (values * weights).sum() / weights.sum()

    return {
        "balanced_accuracy": mean(recall, support > 0),
        "macro_precision": mean(precision, present),
        "macro_recall": mean(recall, present),
        "macro_f1": mean(f1, present),
        "weighted_f1": mean(f1, support),
        "mean_iou": mean(iou, present),
        **_agreement(support.tolist(), predicted.tolist(), int(hits.sum())),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "iou": iou,
        "support": support.copy(),
    }


def _agreement(support: list[int], predicted: list[int], hits: int) -> dict[str, float]:
    """Matthews' correlation and Cohen's kappa. In Python's integers, nothing overflows."""
    total = sum(support)
    if total == 0:
        return {"mcc": math.nan, "kappa": math.nan}
    by_chance = _dot(support, predicted)
    excess, pairs = hits * total - by_chance, total * total
    predicted = [*predicted, total - sum(predicted)]  # Those of no class, as one more class.
    spread = (pairs - _dot(support, support)) * (pairs - _dot(predicted, predicted))
    return {
        "mcc": excess / math.sqrt(spread) if spread else 0.0,
        "kappa": excess / (pairs - by_chance) if pairs > by_chance else math.nan,
    }


def _dot(a: list[int], b: list[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))
