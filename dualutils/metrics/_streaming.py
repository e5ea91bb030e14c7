"""Metrics accumulated over batches, devices and processes, with one `merge` for all three."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualutils._core import collectives, numerics, states, tallies, validation
from dualutils._core import labels as class_labels
from dualutils._core.backends import backend_of
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas
from dualutils.metrics import _binary, _ranking


class MeanState(NamedTuple):
    """The state of `Mean`: a compensated sum, and an exact count.

    Attributes:
        total: The float32 sum.
        lost: What rounding has dropped from it.
        tally: The count, as two digits.
    """

    total: Array
    lost: Array
    tally: Array


class AccuracyState(NamedTuple):
    """The state of `TopKAccuracy` and `RealFakeAccuracy`.

    Attributes:
        tally: The exact counts, as two digits each.
    """

    tally: Array


@dataclass(frozen=True)
class Mean:
    """The mean of every unmasked element seen, with a compensated float32 sum.

    >>> mean = Mean()
    >>> state = mean.update(mean.init(), [1.0, 2.0, 9.0], mask=[True, True, False])
    >>> mean.compute(state)
    1.5
    """

    def init(self, like: Array = None) -> MeanState:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        total, lost = np.zeros((), np.float32), np.zeros((), np.float32)
        return states.place(MeanState(total, lost, tallies.zeros()), like)

    def update(
        self, state: MeanState, values: Array, *, mask: Array = None, across: Across = None
    ) -> MeanState:
        """Add a batch.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            values: Numbers of any shape. Each element is a sample.
            mask: Boolean, true for the samples that count, along the samples' leading axes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        self._check("state", state)
        backend, (values, mask, state) = dispatch(values=values, mask=mask, state=state)
        validation.require_real(backend, "values", values)
        mask = validation.sample_mask(backend, mask, tuple(values.shape))
        replicas = collectives.find(backend, across, values)
        return _add_values(backend, state, values, mask, replicas=replicas)

    def merge(self, a: MeanState, b: MeanState) -> MeanState:
        """The state that has seen the batches of both `a` and `b`."""
        self._check("a", a)
        self._check("b", b)
        backend, (a, b) = dispatch(a=a, b=b)
        return _merge_means(backend, a, b)

    def _merge_stacked(self, backend: Backend, a: MeanState, b: MeanState) -> MeanState:
        """Merge many states at once, stacked on a last axis. `distributed.sync` looks for this."""
        validation.require_state("state", a, MeanState)
        states.require_shape("state", a.tally[..., 0], (2,), self)
        return _merge_means(backend, a, b)

    def _check(self, name: str, state: MeanState) -> None:
        validation.require_state(name, state, MeanState)
        states.require_shape(name, state.tally, (2,), self)

    def compute(self, state: MeanState) -> float:
        """The mean of `state`, NaN over nothing. Waits for the device."""
        self._check("state", state)
        total, lost = (float(backend_of(x).to_numpy(x)) for x in (state.total, state.lost))
        return _ratio(total + lost, tallies.read(state.tally))


@formula()
def _add_values(
    backend: Backend, state: MeanState, values: Array, mask: Array, *, replicas: Replicas
) -> MeanState:
    xp = backend.xp
    values = backend.widen(backend.stop_gradient(values))
    if mask is None:
        size = xp.full((), math.prod(values.shape), device=backend.device(values))
    else:
        values, size = xp.where(mask, values, 0.0), numerics.count(backend, mask)
    total, size = collectives.total(backend, [xp.sum(values), size], replicas)
    lost = state.lost
    if total.dtype != xp.float32:
        # The state has one dtype whatever it has seen, so that any two can be synced.
        exact, total = total, xp.astype(total, xp.float32)
        lost = lost + xp.astype(xp.where(xp.isfinite(total), exact - total, 0.0), xp.float32)
    total, lost = _compensated_sum(backend, state.total, total, lost)
    return MeanState(total, lost, tallies.add(backend, state.tally, size))


@formula()
def _merge_means(backend: Backend, a: MeanState, b: MeanState) -> MeanState:
    total, lost = _compensated_sum(backend, a.total, b.total, a.lost + b.lost)
    return MeanState(total, lost, tallies.merge(backend, a.tally, b.tally))


def _compensated_sum(backend: Backend, a: Array, b: Array, lost: Array) -> tuple[Array, Array]:
    total, error = _two_sum(backend, a, b)
    # Folding the error back in keeps it small, or it would in time need compensating itself.
    return _two_sum(backend, total, lost + error)


def _two_sum(backend: Backend, a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's error-free addition: the rounded sum, and exactly what rounding dropped."""
    total = a + b
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    return total, backend.xp.where(backend.xp.isfinite(total), error, 0.0)


class _Accuracy:
    """What the metrics that only count have in common."""

    def _size(self) -> int:
        raise NotImplementedError

    def init(self, like: Array = None) -> AccuracyState:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        return states.place(AccuracyState(tallies.zeros(self._size())), like)

    def merge(self, a: AccuracyState, b: AccuracyState) -> AccuracyState:
        """The state that has seen the batches of both `a` and `b`."""
        backend, (a, b) = dispatch(a=self._checked("a", a), b=self._checked("b", b))
        return _merge_counts(backend, a, b)

    def _merge_stacked(self, backend: Backend, a: AccuracyState, b: AccuracyState) -> AccuracyState:
        validation.require_state("state", a, AccuracyState)
        states.require_shape("state", a.tally[..., 0], (2, self._size()), self)
        return _merge_counts(backend, a, b)

    def _checked(self, name: str, state: AccuracyState) -> AccuracyState:
        validation.require_state(name, state, AccuracyState)
        states.require_shape(name, state.tally, (2, self._size()), self)
        return state

    def _read(self, state: AccuracyState) -> list[int]:
        counts: list[int] = tallies.read(self._checked("state", state).tally)
        return counts


@formula()
def _merge_counts(backend: Backend, a: AccuracyState, b: AccuracyState) -> AccuracyState:
    return AccuracyState(tallies.merge(backend, a.tally, b.tally))


@dataclass(frozen=True)
class TopKAccuracy(_Accuracy):
    """`topk_accuracy` over many batches, from exact counts.

    Args:
        k: How many guesses count, or several such numbers.

    >>> accuracy = TopKAccuracy(k=(1, 2))
    >>> state = accuracy.update(accuracy.init(), [[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 0])
    >>> accuracy.compute(state)
    {'top1': 0.5, 'top2': 1.0}
    """

    k: int | Sequence[int] = (1, 5)

    def __post_init__(self) -> None:
        validation.set_fields(self, k=_ranking.read_ks(self.k))

    def _size(self) -> int:
        return len(_ranking.read_ks(self.k)) + 1

    def update(
        self,
        state: AccuracyState,
        logits: Array,
        labels: Array,
        *,
        mask: Array = None,
        ignore_index: int | None = None,
        class_axis: int = -1,
        across: Across = None,
    ) -> AccuracyState:
        """Add a batch.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            logits: `(..., C)` scores.
            labels: `(...)` integer classes.
            mask: Boolean, true for the samples that count, along the samples' leading axes.
            ignore_index: A label whose samples do not count, such as -100.
            class_axis: The logits' axis of classes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        ignore_index, ks = class_labels.read_ignore_index(ignore_index), _ranking.read_ks(self.k)
        backend, *batch = _ranking.read_batch(
            self._checked("state", state), logits, labels, mask, ignore_index, class_axis
        )
        _ranking.warn_if_always_right(ks, batch[1].shape[-1])
        replicas = collectives.find(backend, across, *batch[1:])
        return _add_topk(backend, *batch, ks=ks, ignore_index=ignore_index, replicas=replicas)

    def compute(self, state: AccuracyState) -> dict[str, float]:
        """`state` as fractions "top1", "top5" and so on; NaN over nothing. Waits for the device."""
        *hits, total = self._read(state)
        ks = _ranking.read_ks(self.k)
        return {f"top{k}": _ratio(hit, total) for k, hit in zip(ks, hits, strict=True)}


@formula()
def _add_topk(
    backend: Backend,
    state: AccuracyState,
    *batch: Array,
    ks: tuple[int, ...],
    ignore_index: int | None,
    replicas: Replicas,
) -> AccuracyState:
    logits, labels, mask = batch
    mask = class_labels.counted(labels, mask, ignore_index)
    counts = _ranking.count_hits(backend, logits, labels, mask, ks)
    return _add_counts(backend, state, counts, replicas)


@dataclass(frozen=True)
class RealFakeAccuracy(_Accuracy):
    """`real_fake_accuracy` over many batches, from exact counts.

    >>> accuracy = RealFakeAccuracy()
    >>> accuracy.compute(accuracy.update(accuracy.init(), [[2.0, 0.0]], [0]))
    {'overall': 1.0, 'real': 1.0, 'fake': nan, 'real_count': 1, 'fake_count': 0}
    """

    def _size(self) -> int:
        return 6

    def update(
        self,
        state: AccuracyState,
        logits: Array,
        labels: Array,
        *,
        mask: Array = None,
        ignore_index: int | None = None,
        class_axis: int = -1,
        across: Across = None,
    ) -> AccuracyState:
        """Add a batch.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            logits: `(..., C)`, with at least two classes.
            labels: `(...)`, 0 for real.
            mask: Boolean, true for the samples that count, along the samples' leading axes.
            ignore_index: A label whose samples do not count, such as -100.
            class_axis: The logits' axis of classes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        ignore_index = class_labels.read_ignore_index(ignore_index)
        backend, *batch = _binary.read_batch(
            self._checked("state", state), logits, labels, mask, ignore_index, class_axis
        )
        replicas = collectives.find(backend, across, *batch[1:])
        return _add_real_fake(backend, *batch, ignore_index=ignore_index, replicas=replicas)

    def compute(self, state: AccuracyState) -> dict[str, float]:
        """The fields of `RealFakeResult` for `state`, as Python numbers. Waits for the device."""
        return real_fake_result(self._read(state))


def real_fake_result(counts: list[int]) -> dict[str, float]:
    results = [*map(_ratio, counts[:3], counts[3:]), *counts[4:]]
    return dict(zip(_binary.RealFakeResult._fields, results, strict=True))


@formula()
def _add_real_fake(
    backend: Backend,
    state: AccuracyState,
    *batch: Array,
    ignore_index: int | None,
    replicas: Replicas,
) -> AccuracyState:
    logits, labels, mask = batch
    mask = class_labels.counted(labels, mask, ignore_index)
    return _add_counts(backend, state, _binary.count_hits(backend, logits, labels, mask), replicas)


def _add_counts(
    backend: Backend, state: AccuracyState, counts: Array, replicas: Replicas
) -> AccuracyState:
    (counts,) = collectives.total(backend, [counts], replicas)
    return AccuracyState(tallies.add(backend, state.tally, counts))


def _ratio(part: float, whole: int) -> float:
    return part / whole if whole else math.nan
