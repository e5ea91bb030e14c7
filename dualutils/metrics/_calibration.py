"""How well a classifier's confidence matches its accuracy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dualutils._core import validation
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils.metrics import _layout, _refusals
from dualutils.metrics._summed import BuiltIn
from dualutils.metrics._totals import Totals

# Keeps a confidence that is on an edge, such as 1/5, in the lower bin however it was rounded.
_JUST_UNDER_ONE = 1 - 2**-21


class CalibrationState(NamedTuple):
    """The state of `Calibration`.

    Attributes:
        totals: The counts and sums, under a label of the metric's settings.
    """

    totals: dict[str, Totals]


@dataclass(frozen=True)
class Calibration(BuiltIn[CalibrationState]):
    """Calibration error, from equal bins of the top class's confidence (Guo et al., 2017).

    `update` takes `(..., C)` logits or log-probabilities, and `(...)` labels. `compute` gives:

    - `ece` and `mce`: the gap between a bin's accuracy and its confidence, as a mean over the
      samples, and at its largest;
    - `nll`, the mean cross-entropy, and `brier`, the mean squared error of the probabilities,
      summed over the classes;
    - the `(bins,)` arrays `confidence`, `bin_accuracy` and `count`. An empty bin's means are NaN.

    A logit of NaN or +inf makes the four scores NaN.

    Args:
        bins: How many bins. Bin i is `(i / bins, (i + 1) / bins]`.

    >>> metric = Calibration(bins=4)
    >>> result = metric.compute(metric.update(metric.init(), [[0.0, 0.0]] * 4, [0, 0, 0, 1]))
    >>> result["ece"], result["count"].tolist()
    (0.25, [0, 4, 0, 0])
    """

    bins: int = 15

    _state: ClassVar[type[Any]] = CalibrationState
    _fields: ClassVar[tuple[str, ...]] = (
        "log_prob",
        "confidence",
        "sum_of_squares",
        "sum_of_logits",
        "rank",
        "label",
    )

    def __post_init__(self) -> None:
        validation.set_fields(self, bins=validation.integer("bins", self.bins))
        self._planned()

    def zeros(self) -> dict[str, Any]:
        """The counts and sums. A spare bin takes the NaN rows, and its hits are the bad labels."""
        counts = _layout.counts(self, self.bins + 1, "Pass fewer bins")
        sums = np.zeros(self.bins + 1)
        scalars = dict.fromkeys(["log_p", "p", "squares", "distance"], 0.0)
        return {"count": counts, "hits": counts, "confidence": sums, **scalars}

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        xp, scaled = backend.xp, summary.confidence * (self.bins * _JUST_UNDER_ONE)
        position = backend.as_index(xp.nan_to_num(scaled, nan=float(self.bins)))
        # Only rank 0 is below a confidence, and none is below NaN.
        hit = (summary.rank < summary.confidence) | (summary.label == count_classes(summary))
        return {
            "count": (position, 1),
            "hits": (position, hit),
            "confidence": (position, summary.confidence),
            "log_p": summary.log_prob,
            "p": xp.exp(summary.log_prob),
            "squares": summary.sum_of_squares,
            "distance": abs(summary.sum_of_logits - 1),
        }

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The scores, from the `totals` that `zeros` names."""
        count, spoiled = totals["count"][:-1], totals["count"][-1]
        confidence, accuracy = totals["confidence"][:-1] / count, totals["hits"][:-1] / count
        samples, gaps = count.sum(), np.abs(accuracy - confidence)[count > 0]
        scores = dict.fromkeys(["ece", "mce", "nll", "brier"], math.nan)
        _refusals.no_bad_labels(totals["hits"][-1])
        if samples and not spoiled:
            _refusals.no_probabilities(totals["distance"] / samples)
            scores["ece"], scores["mce"] = gaps @ count[count > 0] / samples, gaps.max()
            scores["nll"] = abs(totals["log_p"]) / samples
            scores["brier"] = max(1 + (totals["squares"] - 2 * totals["p"]) / samples, 0.0)
        return scores | {"confidence": confidence, "bin_accuracy": accuracy, "count": count.copy()}
