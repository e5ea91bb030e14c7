"""A language model's mean cross-entropy, and its exponential."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils.metrics import _refusals
from dualutils.metrics._summed import BuiltIn, SummedState


@dataclass(frozen=True)
class Perplexity(BuiltIn[SummedState]):
    """`perplexity`, the exponential of the mean cross-entropy `loss`, over this many `tokens`.

    Every token counts once, however the batches and devices divide them. `update` takes
    `(..., C)` logits, and the `(...)` tokens that they predict: it does not shift the labels.

    >>> metric = Perplexity()
    >>> state = metric.update(metric.init(), [[0.0] * 4] * 3, [1, 2, -100], ignore_index=-100)
    >>> result = metric.compute(state)
    >>> round(result["perplexity"], 4), result["tokens"]
    (4.0, 2)
    """

    _fields: ClassVar[tuple[str, ...]] = ("log_prob", "sum_of_logits", "label")

    def zeros(self) -> dict[str, Any]:
        """The counts of good and of bad labels, and the sums."""
        return {"tokens": np.zeros(2, int), "log_p": 0.0, "distance": 0.0}

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        return {
            "tokens": (summary.label // count_classes(summary), 1),
            "log_p": summary.log_prob,
            "distance": abs(summary.sum_of_logits - 1),
        }

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The scores, from the `totals` that `zeros` names."""
        tokens, bad = totals["tokens"]
        _refusals.no_bad_labels(bad)
        _refusals.no_probabilities(totals["distance"] / tokens)
        loss = abs(totals["log_p"]) / tokens
        return {"perplexity": np.exp(loss), "loss": loss, "tokens": tokens}
