"""The mean and covariance of features, accumulated over batches, devices and processes."""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualutils._core import collectives, moments, numerics, states, tallies, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas
from dualutils.generative._statistics import Statistics, host_float64


class MomentsState(NamedTuple):
    """The state of `Moments`. Get one from `Moments.init`, and read it with `Moments.compute`.

    Attributes:
        tally: `(2,)` int32, the exact count in two digits.
        origin: `(dim,)`, a point among the features. The mean is `origin + offset`.
        offset: `(dim,)`. Kept apart, it holds digits that the sum would lose.
        scatter: `(dim, dim)`, the sum of the outer products of the deviations from the mean.
    """

    tally: Array
    origin: Array
    offset: Array
    scatter: Array


@dataclass(frozen=True)
class Moments:
    """The mean and covariance of `(N, dim)` features, as a streaming metric.

    Only deviations from the mean are squared, so float32 stays accurate when the mean is far
    larger than the spread. Float64 features make the state float64.

    Attributes:
        dim: The number of features.

    Examples:
        >>> moments = Moments(1)
        >>> state = moments.update(moments.init(), [[1000.0], [1002.0], [1004.0]])
        >>> result = moments.compute(state)
        >>> result.mu, result.sigma
        (array([1002.]), array([[4.]]))
    """

    dim: int

    def __post_init__(self) -> None:
        validation.set_fields(self, dim=validation.integer("dim", self.dim))

    def init(self, like: Array = None) -> MomentsState:
        """A state that has seen nothing.

        Args:
            like: An array on whose backend and device to make it. Without one the state is NumPy,
                until the first update moves it.

        Returns:
            The empty state.
        """
        origin, offset = np.zeros(self.dim, np.float32), np.zeros(self.dim, np.float32)
        scatter = np.zeros((self.dim, self.dim), np.float32)
        return states.place(MomentsState(tallies.zeros(), origin, offset, scatter), like)

    def update(
        self, state: MomentsState, features: Array, *, mask: Array = None, across: Across = None
    ) -> MomentsState:
        """Add a batch. It compiles, and does not wait for the device.

        Args:
            state: From `init` or an earlier update. It is not changed.
            features: `(N, dim)` real numbers. No gradient flows to them.
            mask: `(N,)` booleans, true for the rows that count.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        state = self._checked("state", state)
        backend, (features, mask, state) = dispatch(features=features, mask=mask, state=state)
        validation.require_real(backend, "features", features)
        if features.ndim != 2 or features.shape[1] != self.dim:
            raise ValueError(
                f"features must have shape (samples, {self.dim}), got {tuple(features.shape)}"
            )
        mask = validation.sample_mask(backend, mask, (features.shape[0],))
        replicas = collectives.find(backend, across, features)
        return _add_features(backend, state, features, mask, replicas=replicas)

    def merge(self, a: MomentsState, b: MomentsState) -> MomentsState:
        """Join two states.

        Args:
            a: A state of this `dim`.
            b: Another, which has seen other batches.

        Returns:
            The state that has seen the batches of both, in the wider of their dtypes.
        """
        backend, (a, b) = dispatch(a=self._checked("a", a), b=self._checked("b", b))
        return _merge(backend, a, b)

    def compute(self, state: MomentsState, *, protocol: str | None = None) -> Statistics:
        """The statistics so far. Waits for the device.

        Warns unless there are more samples than features.

        Args:
            state: The state to read.
            protocol: The extractor's label, to be checked when the statistics are compared.

        Returns:
            The mean, the covariance and the count. With fewer than 2 samples, `sigma` is NaN.
        """
        count = tallies.read(self._checked("state", state).tally)
        if count <= self.dim:
            warnings.warn(
                f"{count} samples give a singular covariance for {self.dim} features. A Fréchet "
                "distance from it is far too high, and comparable only at the same sample count",
                stacklevel=2,
            )
        origin, offset, scatter = (host_float64("state", x) for x in state[1:])
        mu = origin + offset if count else np.full(self.dim, math.nan)
        sigma = (scatter + scatter.T) / (2 * (count - 1) if count > 1 else math.nan)
        # Rounding can leave a constant feature's variance just below zero.
        np.fill_diagonal(sigma, np.maximum(sigma.diagonal(), 0.0))
        return Statistics(mu, sigma, count, protocol)

    def _checked(self, name: str, state: MomentsState) -> MomentsState:
        validation.require_state(name, state, MomentsState)
        states.require_shape(name, state.scatter, (self.dim, self.dim), self)
        return state


@formula()
def _add_features(
    backend: Backend, state: MomentsState, features: Array, mask: Array, *, replicas: Replicas
) -> MomentsState:
    """Welford's update, a batch at a time."""
    xp = backend.xp

    def kept(rows: Array) -> Array:
        return rows if mask is None else xp.where(mask[:, None], rows, 0.0)

    features = backend.widen(backend.stop_gradient(features))
    size = numerics.count(backend, numerics.mask_or_ones(backend, features[:, 0], mask))
    size, total = collectives.total(backend, [size, xp.sum(kept(features), axis=0)], replicas)
    tally = tallies.add(backend, state.tally, size)
    count = _divisor(backend, _count(backend, tally, total))
    origin = xp.where(xp.any(state.tally > 0), state.origin, total / count)

    before = kept(features - origin - state.offset)
    (drift,) = collectives.total(backend, [xp.sum(before, axis=0)], replicas)
    step = drift / count
    (scatter,) = collectives.total(backend, [backend.matmul(before.T, before - step)], replicas)
    return MomentsState(tally, origin, state.offset + step, state.scatter + scatter)


@formula()
def _merge(backend: Backend, a: MomentsState, b: MomentsState) -> MomentsState:
    dtype = backend.xp.result_type(a.scatter, b.scatter)
    wide = [backend.xp.astype(x, dtype, copy=False) for x in a[1:]]
    merged = moments.merge(backend, moments.Moments(a.tally, *wide), moments.Moments(*b))
    return MomentsState(*merged)


def _count(backend: Backend, tally: Array, like: Array) -> Array:
    return tallies.approximate(backend, backend.xp.astype(tally, like.dtype))


def _divisor(backend: Backend, count: Array) -> Array:
    return backend.xp.where(count > 0, count, 1.0)
