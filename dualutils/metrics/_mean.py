"""The mean of numbers, over batches, devices and processes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualutils._core import collectives, numerics, states, tallies, validation
from dualutils._core.backends import backend_of
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas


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
        count: int = tallies.read(state.tally)
        return (total + lost) / count if count else math.nan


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
