"""Errors and correlation of predicted numbers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualutils._core import collectives, moments, numerics, states, tallies, validation
from dualutils._core.backends import backend_of
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas

_NAMES = ("mae", "mse", "rmse", "r2", "pearson")
_ROUNDING = 1e-9  # A spread below this share of the mean is what rounding leaves of none.
_DIGIT = 4096  # Up to 4,096 replicas can add up such digits exactly in float32.


class RegressionState(NamedTuple):
    """The state of `Regression`: the moments of (target, prediction) and of (error, |error|).

    Attributes:
        tally: The exact count.
        origin: `(2, 2)`, a point near each mean.
        offset: `(2, 2)`, each mean less its origin.
        squares: `(2, 2, 2)`, each pair's sums of products of deviations from the means.
    """

    tally: Array
    origin: Array
    offset: Array
    squares: Array


@dataclass(frozen=True)
class Regression:
    """`mae`, `mse`, `rmse`, `r2` and `pearson`, with every element as one sample.

    Only deviations from the mean are squared, so float32 stays accurate when the mean is far
    larger than the spread.

    >>> metric = Regression()
    >>> result = metric.compute(metric.update(metric.init(), [1001.0, 1003.0], [1000.0, 1004.0]))
    >>> result["mae"], result["r2"], result["pearson"]
    (1.0, 0.75, 1.0)
    """

    def init(self, like: Array = None) -> RegressionState:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        fields = [np.zeros(shape, np.float32) for shape in ((2, 2), (2, 2), (2, 2, 2))]
        return states.place(RegressionState(tallies.zeros(), *fields), like)

    def update(
        self,
        state: RegressionState,
        predictions: Array,
        targets: Array,
        *,
        mask: Array = None,
        across: Across = None,
    ) -> RegressionState:
        """Add a batch.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            predictions: Numbers of any shape.
            targets: Of the same shape. Either may have one more last axis of 1.
            mask: Boolean, true for the samples that count, along their leading axes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        backend, (predictions, targets, mask, state) = dispatch(
            predictions=predictions, targets=targets, mask=mask, state=self._checked("state", state)
        )
        validation.require_real(backend, "predictions", predictions)
        validation.require_real(backend, "targets", targets)
        if predictions.ndim == targets.ndim + 1 and predictions.shape[-1] == 1:
            predictions = predictions[..., 0]
        shape = tuple(predictions.shape)
        targets = validation.per_sample("targets", targets, shape)
        mask = validation.sample_mask(backend, mask, shape)
        replicas = collectives.find(backend, across, predictions, targets)
        return _add_batch(backend, state, predictions, targets, mask, replicas=replicas)

    def merge(self, a: RegressionState, b: RegressionState) -> RegressionState:
        """The state that has seen the batches of both `a` and `b`."""
        backend, (a, b) = dispatch(a=self._checked("a", a), b=self._checked("b", b))
        return _merge(backend, a, b)

    def compute(self, state: RegressionState) -> dict[str, float]:
        """The scores of `state`; NaN over nothing. Waits for the device.

        For targets that are all equal, `r2` is as in scikit-learn: 1 if there is no error, and
        otherwise 0. For one sample it is NaN. Both give a warning.
        """
        count = tallies.read(self._checked("state", state).tally)
        origin, offset, squares = (backend_of(x).to_numpy(x).astype(np.float64) for x in state[1:])
        finite = np.isfinite(squares).all()
        if not finite:
            validation.warn_once(
                "Regression NaN",
                "the regression scores are NaN, since a prediction or target was NaN, infinite or "
                "too large to square. Leave out missing targets with mask=",
            )
        if not (count and finite):
            return dict.fromkeys(_NAMES, math.nan)
        (means, (bias, mae)), (values, errors) = origin + offset, squares / count
        mse = max(errors[0, 0], 0.0) + bias**2
        varies = values.diagonal() > (_ROUNDING * means) ** 2
        r2 = 1 - mse / values[0, 0] if varies[0] else float(mse == 0) if count > 1 else math.nan
        if varies.all():
            pearson = np.clip(values[0, 1] / math.sqrt(values[0, 0] * values[1, 1]), -1, 1)
        else:
            pearson = math.nan
            name, lost = ("predictions", "pearson") if varies[0] else ("targets", "r2 and pearson")
            message = f"the {name} are all equal, which leaves {lost} without meaning"
            validation.warn_once(("Regression constant", name), message)
        return dict(zip(_NAMES, map(float, (mae, mse, math.sqrt(mse), r2, pearson)), strict=True))

    def _checked(self, name: str, state: RegressionState) -> RegressionState:
        validation.require_state(name, state, RegressionState)
        states.require_shape(name, state.squares, (2, 2, 2), self)
        return state


@formula()
def _add_batch(
    backend: Backend,
    state: RegressionState,
    predictions: Array,
    targets: Array,
    mask: Array,
    *,
    replicas: Replicas,
) -> RegressionState:
    xp, size = backend.xp, math.prod(targets.shape)
    predictions, targets = [backend.widen(backend.stop_gradient(x)) for x in (predictions, targets)]
    error = predictions - targets
    rows = xp.reshape(xp.stack([targets, predictions, error, xp.abs(error)]), (2, 2, size))
    count = numerics.count(backend, numerics.mask_or_ones(backend, targets, mask))
    mask = None if mask is None else xp.reshape(mask, (size,))

    total = xp.sum(numerics.where_valid(backend, mask, rows, 0.0), axis=-1)
    if replicas is not None:
        # As two digits the count travels with the floats, which saves a collective.
        digits = xp.astype(xp.stack([count // _DIGIT, count % _DIGIT]), total.dtype)
        (joined,) = collectives.total(backend, [xp.concat([total, digits[None]])], replicas)
        total, digits = joined[:2], backend.as_index(joined[2])
        count = digits[0] * _DIGIT + digits[1]
    divisor = xp.astype(count, total.dtype).clip(1)
    origin = xp.astype(total / divisor, state.origin.dtype, copy=False)

    rows = numerics.where_valid(backend, mask, rows - origin[..., None], 0.0)
    drift, squares = xp.sum(rows, axis=-1), xp.sum(rows[:, :, None] * rows[:, None], axis=-1)
    if replicas is not None:
        (joined,) = collectives.total(backend, [xp.concat([drift[None], squares])], replicas)
        drift, squares = joined[0], joined[1:]
    offset = drift / divisor
    squares = squares - drift[:, :, None] * offset[:, None]
    tally = tallies.add(backend, xp.zeros_like(state.tally), count)
    batch = moments.Moments(tally, origin, offset, squares)
    return RegressionState(*moments.merge(backend, moments.Moments(*state), batch))


@formula()
def _merge(backend: Backend, a: RegressionState, b: RegressionState) -> RegressionState:
    return RegressionState(*moments.merge(backend, moments.Moments(*a), moments.Moments(*b)))
