"""Top-k and real/fake accuracy over many batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dualutils._core import states, tallies, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Across, Array
from dualutils.metrics import _binary, _ranking, _update
from dualutils.metrics._summed import BuiltIn
from dualutils.metrics._totals import Totals


class AccuracyState(NamedTuple):
    """The state of `TopKAccuracy` and `RealFakeAccuracy`.

    Attributes:
        tally: The exact counts, as two digits each.
    """

    tally: Array


class _Accuracy(BuiltIn):
    """A metric with one total. Outside a `Collection` its state is a bare tally of `_kept`."""

    def _kept(self, xp: Any, counts: Array) -> Array:
        """The counts that the scores need, from the total."""
        return counts

    def _scores(self, kept: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _size(self) -> int:
        return self._planned()[0].counts

    def result(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        """The scores, from the `totals` that `zeros` names."""
        return self._scores(self._kept(np, totals["counts"]))

    def init(self, like: Array = None) -> AccuracyState:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        return states.place(AccuracyState(tallies.zeros(self._size())), like)

    def _updated(
        self,
        state: Any,
        batch: tuple[Array, ...],
        mask: Array,
        ignore_index: int | None,
        class_axis: int,
        across: Across,
    ) -> AccuracyState:
        member = replace(self._planned()[1], alone=True)
        totals = Totals(self._checked("state", state).tally, None, None)
        totals = _update.update([member], totals, batch, mask, ignore_index, class_axis, across)
        return AccuracyState(totals.tally)

    def merge(self, a: AccuracyState, b: AccuracyState) -> AccuracyState:
        """The state that has seen the batches of both `a` and `b`."""
        backend, (a, b) = dispatch(a=self._checked("a", a), b=self._checked("b", b))
        return _merge(backend, a, b)

    def _merge_stacked(self, backend: Backend, a: AccuracyState, b: AccuracyState) -> AccuracyState:
        """Merge many states at once, stacked on a last axis. `distributed.sync` looks for this."""
        validation.require_state("state", a, AccuracyState)
        self._checked("state", AccuracyState(a.tally[..., 0]))
        return _merge(backend, a, b)

    def compute(self, state: AccuracyState) -> dict[str, float]:
        """The scores of `state`, which are NaN over nothing. Waits for the device."""
        with np.errstate(all="ignore"):
            scores = self._scores(tallies.read_array(self._checked("state", state).tally))
        return {name: x.item() for name, x in scores.items()}

    def _checked(self, name: str, state: AccuracyState) -> AccuracyState:
        validation.require_state(name, state, AccuracyState)
        states.require_shape(name, state.tally, (2, self._size()), self)
        return state


@formula()
def _merge(backend: Backend, a: AccuracyState, b: AccuracyState) -> AccuracyState:
    return AccuracyState(tallies.merge(backend, a.tally, b.tally))


@dataclass(frozen=True)
class TopKAccuracy(_Accuracy):
    """`topk_accuracy` over many batches, from exact counts: "top1", "top5" and so on.

    Args:
        k: How many guesses count, or several such numbers.

    >>> accuracy = TopKAccuracy(k=(1, 2))
    >>> state = accuracy.update(accuracy.init(), [[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 0])
    >>> accuracy.compute(state)
    {'top1': 0.5, 'top2': 1.0}
    """

    k: int | Sequence[int] = (1, 5)

    _fields: ClassVar[tuple[str, ...]] = ("rank",)

    def __post_init__(self) -> None:
        validation.set_fields(self, k=_ranking.read_ks(self.k))
        self._planned()

    def _ks(self) -> Any:
        return self.k

    def zeros(self) -> dict[str, Any]:
        """How many labels have each rank. The last entry takes all that are beyond every k."""
        return {"counts": np.zeros(max(self._ks()) + 1, np.int8)}

    def _check(self, batch: Batch) -> None:
        _ranking.warn_if_always_right(self._ks(), count_classes(batch.logits))

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        last, classes = max(self._ks()), count_classes(summary)
        rank = summary.rank.clip(None, last)
        return {
            "counts": (rank if last <= classes else rank + (rank == classes) * (last - classes), 1)
        }

    def _size(self) -> int:
        return len(self._ks()) + 1

    def _kept(self, xp: Any, counts: Array) -> Array:
        within = xp.cumsum(counts, 0)
        return xp.stack([*[within[k - 1] for k in self._ks()], within[-1]])

    def _scores(self, kept: Any) -> dict[str, Any]:
        return {f"top{k}": hits / kept[-1] for k, hits in zip(self._ks(), kept, strict=False)}


@dataclass(frozen=True)
class RealFakeAccuracy(_Accuracy):
    """`real_fake_accuracy` over many batches, from exact counts. Label 0 is real.

    >>> accuracy = RealFakeAccuracy()
    >>> accuracy.compute(accuracy.update(accuracy.init(), [[2.0, 0.0]], [0]))
    {'overall': 1.0, 'real': 1.0, 'fake': nan, 'real_count': 1, 'fake_count': 0}
    """

    _reads: ClassVar[_update.Reads] = "real or fake"
    _fields: ClassVar[tuple[str, ...]] = _binary.FIELDS

    def __post_init__(self) -> None:
        self._planned()

    def zeros(self) -> dict[str, Any]:
        """The counts of `_binary.flag_samples`."""
        return {"counts": np.zeros(6, int)}

    def _check(self, batch: Batch) -> None:
        _binary.require_two_classes(batch)

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        return {"counts": backend.xp.stack(_binary.flag_samples(backend, summary), axis=-1)}

    def _scores(self, kept: Any) -> dict[str, Any]:
        return dict(
            zip(_binary.RealFakeResult._fields, [*kept[:3] / kept[3:], *kept[4:]], strict=True)
        )
