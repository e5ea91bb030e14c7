"""Top-k and real/fake accuracy over many batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dualutils._core import validation
from dualutils._core.labels import PROBABILITY_SLACK
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils.metrics import _binary, _layout, _ranking, _refusals, _update
from dualutils.metrics._summed import BuiltIn
from dualutils.metrics._totals import Totals


class AccuracyState(NamedTuple):
    """The state of `TopKAccuracy` and `RealFakeAccuracy`.

    Attributes:
        totals: The exact counts, under a label of the metric's settings.
    """

    totals: dict[str, Totals]

    def _from_stored(self, *stored: Any) -> dict[str, Any]:
        return _layout.from_stored(self, *stored)


@dataclass(frozen=True)
class TopKAccuracy(BuiltIn[AccuracyState]):
    """`topk_accuracy` over many batches, from exact counts: "top1", "top5" and so on.

    Args:
        k: How many guesses count, or several such numbers.

    >>> accuracy = TopKAccuracy(k=(1, 2))
    >>> state = accuracy.update(accuracy.init(), [[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 0])
    >>> accuracy.compute(state)
    {'top1': 0.5, 'top2': 1.0}
    """

    k: int | Sequence[int] = (1, 5)

    _state: ClassVar[type[Any]] = AccuracyState
    _fields: ClassVar[tuple[str, ...]] = ("rank", "label")
    _added: ClassVar[tuple[str, ...]] = ("labels",)

    def __post_init__(self) -> None:
        validation.set_fields(self, k=_ranking.read_ks(self.k))
        self._planned()

    def _ks(self) -> Any:
        return self.k

    def zeros(self) -> dict[str, Any]:
        """How many labels have each rank, or one beyond every k; and are good, or no class."""
        counts = _layout.counts(self, max(self._ks()) + 1, "Pass a smaller k")
        return {"counts": counts, "labels": np.zeros(2, int)}

    def _check(self, batch: Batch) -> None:
        _ranking.warn_if_always_right(self._ks(), count_classes(batch.logits))

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        last, classes = max(self._ks()), count_classes(summary)
        rank = summary.rank.clip(None, last)
        if last > classes:  # A rank of `classes` is a NaN's, which no k covers.
            rank = backend.xp.where(rank == classes, last, rank)
        return {"counts": (rank, 1), "labels": (summary.label // classes, 1)}

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The scores, from the `totals` that `zeros` names."""
        _refusals.no_bad_labels(totals["labels"][1])
        within = totals["counts"].cumsum()
        return {f"top{k}": within[k - 1] / within[-1] for k in self._ks()}


@dataclass(frozen=True)
class RealFakeAccuracy(BuiltIn[AccuracyState]):
    """`real_fake_accuracy` over many batches, from exact counts. Label 0 is real.

    >>> accuracy = RealFakeAccuracy()
    >>> accuracy.compute(accuracy.update(accuracy.init(), [[2.0, 0.0]], [0]))
    {'overall': 1.0, 'real': 1.0, 'fake': nan, 'real_count': 1, 'fake_count': 0}
    """

    _state: ClassVar[type[Any]] = AccuracyState
    _reads: ClassVar[_update.Reads] = "real or fake"
    _fields: ClassVar[tuple[str, ...]] = (*_binary.FIELDS, "sum_of_logits")

    def zeros(self) -> dict[str, Any]:
        """The counts of `_binary.flag_samples`. The first also counts the rows that add up to 1."""
        return {"counts": np.zeros(6, int)}

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        flags = _binary.flag_samples(backend, summary)
        if count_classes(summary) > 2:  # A second softmax keeps the order of two.
            adds_up = abs(summary.sum_of_logits - 1) < PROBABILITY_SLACK
            flags[0] = backend.as_index(adds_up) + flags[0]
        return {"counts": backend.xp.stack(flags, axis=-1)}

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The scores, from the `totals` that `zeros` names."""
        first, real_hits, fake_hits, samples, real, fake = totals["counts"]
        _refusals.no_bad_labels(samples - real - fake, binary=True)
        _refusals.no_probability_rows(first - real_hits - fake_hits, samples)
        scores = (real_hits + fake_hits) / samples, real_hits / real, fake_hits / fake, real, fake
        return dict(zip(_binary.RealFakeResult._fields, scores, strict=True))
