"""The mean of numbers, over batches, devices and processes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualutils._core import collectives, numerics, states, upgrades, validation
from dualutils._core.arrays import to_numpy
from dualutils._core.backends import load_backend
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas


class MeanState(NamedTuple):
    """The state of `Mean`: two compensated float32 sums.

    Attributes:
        total: The sum of the weighted values.
        lost: What rounding has dropped from it.
        weights: The sum of the weights, and what rounding has dropped from that.
    """

    total: Array
    lost: Array
    weights: Array


@dataclass(frozen=True)
class Mean:
    """The mean of every unmasked element seen, with compensated float32 sums.

    >>> mean = Mean()
    >>> state = mean.update(mean.init(), [1.0, 2.0, 9.0], mask=[True, True, False])
    >>> mean.compute(state), mean.compute(mean.update(state, 4.0, weights=8))
    (1.5, 3.5)
    """

    def init(self, like: Array = None) -> MeanState:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        return states.place(MeanState(*[np.zeros(x, np.float32) for x in ((), (), 2)]), like)

    def update(
        self,
        state: MeanState,
        values: Array,
        *,
        weights: Array = None,
        mask: Array = None,
        across: Across = None,
    ) -> MeanState:
        """Add a batch.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            values: Numbers of any shape. Each element is a sample.
            weights: How much each sample counts, in place of 1: a number, or an array along the
                samples' leading axes. For a batch's mean loss, pass its number of tokens. A sample
                of weight 0 is left out, even if it is NaN.
            mask: True or nonzero for the samples that count, along the samples' leading axes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        backend, (values, weights, mask, state) = dispatch(
            values=values, weights=weights, mask=mask, state=self._own("state", state)
        )
        validation.require_real(backend, "values", values)
        shape = tuple(values.shape)
        if weights is not None:
            validation.require_real(backend, "weights", weights)
            if tuple(weights.shape) != shape[: weights.ndim]:
                raise ValueError(
                    f"weights must match the leading axes of values, {shape}, "
                    f"got {tuple(weights.shape)}"
                )
        mask = validation.sample_mask(backend, mask, shape)
        replicas = collectives.find(backend, across, values, weights)
        return _add_values(backend, state, values, weights, mask, replicas=replicas)

    def merge(self, a: MeanState, b: MeanState) -> MeanState:
        """The state that has seen the batches of both `a` and `b`."""
        backend, (a, b) = dispatch(a=self._own("a", a), b=self._own("b", b))
        return _merge_means(backend, a, b)

    def _merge_stacked(self, backend: Backend, a: MeanState, b: MeanState) -> MeanState:
        """Merge many states at once, stacked on a last axis. `distributed.sync` looks for this."""
        validation.require_state("state", a, MeanState)
        states.require_shape("state", a.weights[..., 0], (2,), self)
        return _merge_means(backend, a, b)

    def _own(self, name: str, state: MeanState) -> MeanState:
        validation.require_state(name, state, MeanState)
        states.require_shape(name, state.weights, (2,), self)
        return state

    def compute(self, state: MeanState) -> float:
        """The mean of `state`, NaN over nothing. Waits for the device."""
        state = MeanState(*map(to_numpy, self._own("state", state)))
        sums, lost = _paired(load_backend("numpy"), state)
        total, weight = map(float, sums.astype(np.float64) + lost)
        if not math.isfinite(weight):
            raise ValueError("weights must be finite and at least 0, and one was not")
        return total / weight if weight else math.nan


@formula()
def _add_values(
    backend: Backend,
    state: MeanState,
    values: Array,
    weights: Array,
    mask: Array,
    *,
    replicas: Replicas,
) -> MeanState:
    xp = backend.xp
    values = backend.widen(backend.stop_gradient(values))
    if weights is not None:
        weights = backend.widen(backend.stop_gradient(weights))
        weights = xp.where(weights < 0, math.nan, weights)
        weights = weights[(...,) + (None,) * (values.ndim - weights.ndim)]
        weights = numerics.where_valid(backend, mask, xp.broadcast_to(weights, values.shape), 0.0)
        values, size = xp.where(weights == 0, 0.0, values * weights), xp.sum(weights)
    elif mask is not None:
        values, size = xp.where(mask, values, 0.0), numerics.count(backend, mask)
    else:
        size = xp.full((), math.prod(values.shape), device=backend.device(values))
    step = xp.stack([xp.sum(values), xp.astype(size, values.dtype, copy=False)])
    (step,) = collectives.total(backend, [step], replicas)
    sums, lost = _paired(backend, state)
    if step.dtype != xp.float32:
        # The state has one dtype whatever it has seen, so that any two can be synced.
        exact, step = step, xp.astype(step, xp.float32)
        lost = lost + xp.astype(xp.where(xp.isfinite(step), exact - step, 0.0), xp.float32)
    return _compensated_sum(backend, sums, step, lost)


@formula()
def _merge_means(backend: Backend, a: MeanState, b: MeanState) -> MeanState:
    (sums, lost), (others, also_lost) = _paired(backend, a), _paired(backend, b)
    return _compensated_sum(backend, sums, others, lost + also_lost)


def _paired(backend: Backend, state: MeanState) -> tuple[Array, Array]:
    """The two sums, and what each has lost, so that one addition serves both."""
    total, lost, weights = state
    if backend.kind(weights) == "int":  # A pickle of 0.2.0.
        weights = _from_tally(backend, weights)
    both = backend.xp.stack([total, weights[0], lost, weights[1]])
    return both[:2], both[2:]


def _compensated_sum(backend: Backend, a: Array, b: Array, lost: Array) -> MeanState:
    sums, error = _two_sum(backend, a, b)
    # Folding the error back in keeps it small, or it would in time need compensating itself.
    sums, lost = _two_sum(backend, sums, lost + error)
    return MeanState(sums[0], lost[0], backend.xp.stack([sums[1], lost[1]]))


def _two_sum(backend: Backend, a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's error-free addition: the rounded sum, and exactly what rounding dropped."""
    total = a + b
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    return total, backend.xp.nan_to_num(error, nan=0.0, posinf=0.0, neginf=0.0)


def _from_tally(backend: Backend, tally: Array) -> Array:
    """0.2.0 counted the samples in two digits of 30 bits, of which a float32 holds 24."""
    xp, rest = backend.xp, tally[1] % 64
    high, low, rest = [xp.astype(x, xp.float32) for x in (tally[0], tally[1] - rest, rest)]
    total, lost = _two_sum(backend, high * 2.0**30, low)
    return xp.stack([total, lost + rest])


upgrades.register(
    ("tally",), "weights", lambda old: {"weights": _from_tally(load_backend("numpy"), old["tally"])}
)
