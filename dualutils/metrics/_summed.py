"""What a streaming metric is, and the base for those that are made of sums."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import numpy as np

from dualutils._core import states
from dualutils._core.dispatch import dispatch
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import FIELDS, Summary
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array
from dualutils.metrics import _layout, _reading, _totals, _update
from dualutils.metrics._totals import Slot, Totals


@runtime_checkable
class Metric(Protocol):
    """A streaming metric: all that `Collection` and `distributed.sync` need of one.

    A state is a tree of arrays whose shapes never change. No method changes its arguments.
    """

    def init(self, like: Array = None) -> Any:
        """An empty state, on the device of the array `like` if that is given."""

    def update(self, state: Any, *batch: Any, **options: Any) -> Any:
        """`state` with the arrays of `batch` added. The `options` include `mask` and `across`."""

    def merge(self, a: Any, b: Any) -> Any:
        """The state that has seen the batches of both `a` and `b`."""

    def compute(self, state: Any) -> Any:
        """The result of `state`, on the host: a number, or a flat dict."""


class SummedState(NamedTuple):
    """The state of a `Summed` metric of your own.

    Attributes:
        totals: The packed counts and sums, under a label of the metric's class and settings.
    """

    totals: dict[str, Totals]


class Summed:
    """A base for a metric that is a function of sums over the samples.

    Write `zeros`, `terms` and `result`. The base adds masks, `merge`, `across`, exact counts and
    compensated sums. A state is refused by a metric of another class, or with other public
    attributes that are numbers or strings. So do not change those after `init`, and keep what
    differs between ranks in an attribute that starts with `_`.

    Counts are exact up to 2**61, for batches of under 2**31 samples. Sums must fit float32's range.

    >>> class Close(Summed):
    ...     def zeros(self):
    ...         return {"close": 0}
    ...     def terms(self, predictions, targets):
    ...         return {"close": abs(predictions - targets) < 1}
    ...     def result(self, totals):
    ...         return {"close": totals["close"] / totals["samples"]}
    >>> Close().compute(Close().update(Close().init(), [1.0, 5.0], [1.5, 9.0]))
    {'close': 0.5}
    """

    _state: ClassVar[type[Any]] = SummedState
    _reads: ClassVar[_update.Reads] = "anything"
    _added: ClassVar[tuple[str, ...]] = ()  # The counts that the states of 0.2.0 lack.
    _plan: tuple[_layout.Layout, _update.Member] | None = None

    def zeros(self) -> Mapping[str, Any]:
        """Each total before any sample, by name.

        Returns:
            0 for an exact count, 0.0 for a float sum, or a NumPy array of either.
        """
        raise NotImplementedError(f"{type(self).__name__} must define zeros()")

    def terms(self, *batch: Any, **unused: Any) -> Mapping[str, Any]:
        """What each sample adds to each total. It may be traced, so shapes must be fixed.

        Args:
            *batch: The arrays given to `update`, on one backend and device. Masked samples are
                among them, and their terms are dropped afterwards.
            **unused: Never passed. It lets a type checker accept an override that names its arrays.

        Returns:
            For each name of `zeros`, an array with the samples' axes and then the total's. For a
            total that is a vector, also a pair `(index, value)`, which adds each sample's value
            to that one entry.
        """
        raise NotImplementedError(f"{type(self).__name__} must define terms(*batch)")

    def result(self, totals: Mapping[str, Any]) -> Mapping[str, Any]:
        """The metric's values, by name.

        Args:
            totals: Each total as NumPy int64 or float64, and "samples", the count of unmasked
                samples. 0 / 0 is NaN here, without a warning.
        """
        raise NotImplementedError(f"{type(self).__name__} must define result(totals)")

    def init(self, like: Array = None) -> Any:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        layout, _ = self._planned()
        return self._state({layout.label: states.place(_totals.zeros(layout.slots), like)})

    def update(
        self,
        state: Any,
        *batch: Array,
        mask: Array = None,
        ignore_index: int | None = None,
        class_axis: int = -1,
        across: Across = None,
    ) -> Any:
        """Add a batch.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            *batch: The arrays that `terms` takes. For a classifier, `(..., C)` logits and then
                `(...)` integer labels.
            mask: True or nonzero for the samples that count, along the samples' leading axes.
            ignore_index: A label whose samples do not count, such as -100. The labels are the
                last array.
            class_axis: The first array's axis of classes. `terms` gets it as the last axis.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        return self._updated(state, batch, mask, ignore_index, class_axis, across)

    def _updated(
        self,
        state: Any,
        batch: tuple[Array, ...],
        mask: Array,
        ignore_index: int | None,
        class_axis: int,
        across: Across,
    ) -> Any:
        layout, member = self._planned()
        totals = _layout.unpack("state", state, self._state, layout)
        totals = _update.update([member], totals, batch, mask, ignore_index, class_axis, across)
        return self._state({layout.label: totals})

    def merge(self, a: Any, b: Any) -> Any:
        """The state that has seen the batches of both `a` and `b`."""
        layout, _ = self._planned()
        return self._state(merge_totals(a, b, self._state, layout))

    def compute(self, state: Any) -> dict[str, Any]:
        """The `result` of `state`, with Python numbers for scalars. Waits for the device."""
        layout, _ = self._planned()
        (totals,) = _totals.read(
            _layout.unpack("state", state, self._state, layout), [layout.slots]
        )
        return self._finish(totals)

    def _finish(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            values = self.result(totals)
        if not isinstance(values, Mapping):
            raise TypeError(f"{type(self).__name__}.result must return a dict, got {values!r}")
        return {k: x.item() if getattr(x, "ndim", None) == 0 else x for k, x in values.items()}

    def _planned(self) -> tuple[_layout.Layout, _update.Member]:
        """Worked out once, so that torch.compile does not trace it."""
        if self._plan is not None:
            return self._plan
        slots = _layout.read_slots(type(self).__name__, self.zeros(), self._added)
        built_in = type(self).terms is BuiltIn.terms
        if not built_in:
            if not slots:
                raise ValueError(f"{type(self).__name__}.zeros must declare at least one total")
            slots.append(Slot(_layout.SAMPLES, True, ()))
        layout = _layout.make(_layout.describe(self), slots, self._ks())
        plan = layout, _update.Member(self, layout.slots, self._reads, built_in)
        object.__setattr__(self, "_plan", plan)  # A subclass may be a frozen dataclass.
        return plan

    def _ks(self) -> Any:
        return ()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}


State = TypeVar("State")


class BuiltIn(Summed, Generic[State]):
    """A metric of logits and labels, whose terms come from a summary that it shares."""

    _reads: ClassVar[_update.Reads] = "logits"
    _fields: ClassVar[tuple[str, ...]] = FIELDS  # Those of the summary that its terms read.

    def __post_init__(self) -> None:
        self._planned()

    def init(self, like: Array = None) -> State:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        return cast(State, super().init(like))

    def _needs_logits(self) -> bool:
        """Whether a summary will not do, so that a head must give its whole logits."""
        return False

    def update(  # type: ignore[override]
        self,
        state: Any,
        logits: Array,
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
            logits: `(..., C)` scores, their `logits.Summary`, or a `logits.Linear` head.
            labels: `(...)` integer classes.
            mask: True or nonzero for the samples that count, along the samples' leading axes.
            ignore_index: A label whose samples do not count, such as -100.
            class_axis: The logits' axis of classes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        return self._updated(state, (logits, labels), mask, ignore_index, class_axis, across)

    def terms(self, logits: Array, labels: Array) -> Mapping[str, Any]:
        """What each of the `(..., C)` `logits` and `(...)` `labels` adds to each total."""
        backend, (logits, labels) = dispatch(logits=logits, labels=labels)
        batch = Batch(logits, labels, None)
        return self._terms(backend, batch, _reading.summarize(backend, batch, None, None, FIELDS))

    def _ignoring(self, backend: Backend, summary: Summary, ignore_index: int) -> Summary:
        """The summary as `_terms` is to see it, when one of the classes is the `ignore_index`."""
        return summary

    def _terms(self, backend: Backend, batch: Batch, summary: Summary) -> dict[str, Any]:
        """`terms`, with every index in range, whatever a sample holds."""
        raise NotImplementedError

    def _check(self, batch: Batch) -> None:
        """Raise if the shapes of a batch do not suit the settings."""


def merge_totals(a: Any, b: Any, kind: type, layout: _layout.Layout) -> dict[str, Totals]:
    backend, pair = dispatch(
        a=_layout.unpack("a", a, kind, layout), b=_layout.unpack("b", b, kind, layout)
    )
    return {layout.label: _totals.merge(backend, *pair)}
