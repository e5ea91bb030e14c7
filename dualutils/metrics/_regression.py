"""Errors and correlation of predicted numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dualutils._core import collectives, numerics, states, tallies, trees, validation
from dualutils._core.arrays import to_numpy
from dualutils._core.backends import backend_of
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas
from dualutils.metrics._layout import Reader

_FIRST_FIELDS = ("tally", "origin", "offset", "squares")  # As 0.2.0 stored them.
_NAMES = ("mae", "mse", "rmse", "r2", "pearson")
_ROUNDING = 1e-9  # A spread below this share of the mean is what rounding leaves of none.
_DIGIT = 4096  # Up to 4,096 replicas can add up such digits exactly in float32.
_ROOM = 64  # The outputs that a state has room for, unless it is told their number.


class RegressionState(NamedTuple):
    """The state of `Regression`: the moments of (target, prediction) and of (error, |error|).

    Each field's last axis has an entry for each output, and one for what 0.2.0 had pooled.

    Attributes:
        tally: The exact counts, and again aligned to the far end, where batches of different
            widths do not line up.
        origin: `(2, 2, outputs + 1)`, each mean in float32.
        offset: What rounding has dropped from it.
        scatter: `(2, 2, 2, outputs + 1)`, each pair's sums of products of deviations.
        lost: What rounding has dropped from those.
    """

    tally: Array
    origin: Array
    offset: Array
    scatter: Array
    lost: Array = None

    def _from_stored(self, stored: dict[str, Any], read: Reader) -> dict[str, Any]:
        if stored.keys() != set(_FIRST_FIELDS):
            return stored
        old = [to_numpy(read(stored[name])) for name in _FIRST_FIELDS]
        return _upgrade(old, self.origin.shape[-1] - 1)._asdict()


@dataclass(frozen=True)
class Regression:
    """`mae`, `mse` and `rmse` over all elements; `r2` and `pearson` as means over the outputs.

    Only deviations from the mean are squared, and sums are compensated. So float32 stays accurate
    when the mean is far larger than the spread, and over any number of batches.

    Args:
        num_outputs: How many outputs lie on the last axis; 1 takes every element as a sample.
            Without it, a batch is `(N,)`, `(..., 1)`, or `(N, outputs)` with up to 64.

    >>> metric = Regression()
    >>> result = metric.compute(metric.update(metric.init(), [1001.0, 1003.0], [1000.0, 1004.0]))
    >>> result["mae"], result["r2"], result["pearson"]
    (1.0, 0.75, 1.0)
    """

    num_outputs: int | None = field(default=None, metadata=trees.ADDED)

    def __post_init__(self) -> None:
        if self.num_outputs is not None:
            outputs = validation.integer("num_outputs", self.num_outputs)
            validation.set_fields(self, num_outputs=outputs)

    def init(self, like: Array = None) -> RegressionState:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        width = (self.num_outputs or _ROOM) + 1
        fields = [np.zeros((2,) * axes + (width,), np.float32) for axes in (2, 2, 3, 3)]
        return states.place(RegressionState(tallies.zeros(2 * width - 1), *fields), like)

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
            predictions: Numbers, with the outputs on the last axis.
            targets: Of the same shape. For one output, either may have one more last axis of 1.
            mask: True or nonzero for the elements that count, along their leading axes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        backend, (predictions, targets, mask, state) = dispatch(
            predictions=predictions, targets=targets, mask=mask, state=self._own("state", state)
        )
        validation.require_real(backend, "predictions", predictions)
        validation.require_real(backend, "targets", targets)
        shapes = tuple(predictions.shape), tuple(targets.shape)
        if predictions.ndim == targets.ndim + 1 and predictions.shape[-1] == 1:
            predictions = predictions[..., 0]
        targets = validation.per_sample("targets", targets, tuple(predictions.shape))
        mask = validation.sample_mask(backend, mask, tuple(predictions.shape))
        outputs = self._count_outputs(shapes[0] if len(shapes[0]) > len(shapes[1]) else shapes[1])
        replicas = collectives.find(backend, across, predictions, targets)
        batch = predictions, targets, mask
        return _add_batch(backend, state, *batch, outputs=outputs, replicas=replicas)

    def _count_outputs(self, shape: tuple[int, ...]) -> int:
        last = shape[-1] if len(shape) > 0 else 1
        if self.num_outputs in (1, last):
            return self.num_outputs
        if self.num_outputs is not None:
            raise ValueError(
                f"targets must have num_outputs={self.num_outputs} entries on their last axis, "
                f"got {shape}"
            )
        if len(shape) < 2 or last < 2:
            return 1
        if len(shape) > 2 or last > _ROOM:
            raise ValueError(
                f"targets of shape {shape} can be read two ways. Give Regression "
                f"num_outputs={last} if the last axis holds different quantities, or num_outputs=1 "
                "if every element is a sample of one"
            )
        return last

    def merge(self, a: RegressionState, b: RegressionState) -> RegressionState:
        """The state that has seen the batches of both `a` and `b`."""
        backend, (a, b) = dispatch(a=self._own("a", a), b=self._own("b", b))
        return _merge(backend, a, b)

    def compute(self, state: RegressionState) -> dict[str, float]:
        """The scores of `state`; NaN over nothing, or after a NaN prediction. Waits for the device.

        For targets that are all equal, `r2` is as in scikit-learn: 1 if there is no error, and
        otherwise 0. For one sample it is NaN.
        """
        state = self._own("state", state)
        count, from_the_end = np.split(tallies.read_array(state.tally), [state.origin.shape[-1]])
        if not count[-1] and np.trim_zeros(count).tolist() != np.trim_zeros(from_the_end).tolist():
            raise ValueError(
                "the batches had different numbers of outputs on their last axis, and a squeezed "
                "row counts as samples of one. Give Regression num_outputs=: their number, or 1 if "
                "every element is a sample of one quantity"
            )
        origin, offset, scatter, lost = (
            to_numpy(x).astype(np.float64)[..., count > 0] for x in state[1:]
        )
        if not np.isfinite(scatter[0, 0, 0]).all():
            raise ValueError(
                "a target was NaN, infinite or too large to square. Leave out missing ones "
                "with mask="
            )
        if not (count.any() and np.isfinite(scatter).all()):
            return dict.fromkeys(_NAMES, math.nan)
        outputs = count[count > 0], origin + offset, scatter + lost
        pooled = _pool(*outputs)
        mae, mse = pooled[1][1, 1, 0], _mean_squares(*pooled)[0]
        with np.errstate(all="ignore"):
            r2, pearson = _fit(*(pooled if count[-1] else outputs))
        return dict(zip(_NAMES, map(float, (mae, mse, math.sqrt(mse), r2, pearson)), strict=True))

    def _own(self, name: str, state: RegressionState) -> RegressionState:
        if validation.require_state(name, state, RegressionState).lost is None:  # A 0.2.0 pickle.
            state = _upgrade(tuple(state)[:4], self.num_outputs or _ROOM)
        states.require_shape(name, state.tally, (2, 2 * (self.num_outputs or _ROOM) + 1), self)
        return state


def _pool(count: Any, means: Any, scatter: Any) -> tuple[Any, Any, Any]:
    """The moments of all outputs as one."""
    mean = (means @ count / count.sum())[..., None]
    between = (means - mean)[:, :, None] * (means - mean)[:, None] * count
    return count.sum(keepdims=True), mean, (scatter + between).sum(axis=-1, keepdims=True)


def _mean_squares(count: Any, means: Any, scatter: Any) -> Any:
    return np.maximum(scatter[1, 0, 0], 0) / count + means[1, 0] ** 2


def _fit(count: Any, means: Any, scatter: Any) -> tuple[float, float]:
    """`r2` and `pearson`, as means over the outputs."""
    spread, mse = scatter[0, [0, 1], [0, 1]] / count, _mean_squares(count, means, scatter)
    varies = spread > (_ROUNDING * means[0]) ** 2
    r2 = np.where(varies[0], 1 - mse / spread[0], np.where(count > 1, mse == 0, math.nan))
    if varies.all():
        pearson = scatter[0, 0, 1] / count / np.sqrt(spread.prod(axis=0))
        return r2.mean(), pearson.clip(-1, 1).mean()
    name, lost = ("predictions", "pearson") if varies[0].all() else ("targets", "r2 and pearson")
    message = f"an output's {name} are all equal, which leaves {lost} without meaning"
    validation.warn_once(("Regression constant", name), message)
    return r2.mean(), math.nan


@formula()
def _add_batch(
    backend: Backend,
    state: RegressionState,
    predictions: Array,
    targets: Array,
    mask: Array,
    *,
    outputs: int,
    replicas: Replicas,
) -> RegressionState:
    xp, size, device = backend.xp, math.prod(targets.shape) // outputs, backend.device(targets)
    predictions, targets = [
        xp.reshape(backend.widen(backend.stop_gradient(x)), (size, outputs)).T
        for x in (predictions, targets)
    ]
    error = predictions - targets
    # Flattened so that each output's samples lie side by side, which NumPy sums pairwise.
    rows = xp.reshape(xp.stack([targets, predictions, error, xp.abs(error)]), (4 * outputs * size,))
    rows = xp.reshape(rows, (2, 2, outputs, size))
    if mask is None:
        count = xp.full((outputs,), size, device=device)
    else:
        mask = xp.reshape(mask, (size, outputs)).T
        count = xp.sum(mask, axis=-1)

    total = xp.sum(numerics.where_valid(backend, mask, rows, 0.0), axis=-1)
    if replicas is not None:
        # As two digits the count travels with the floats, which saves a collective.
        digits = xp.astype(xp.stack([count // _DIGIT, count % _DIGIT]), total.dtype)
        (joined,) = collectives.total(backend, [xp.concat([total, digits[None]])], replicas)
        total, digits = joined[:2], backend.as_index(joined[2])
        count = digits[0] * _DIGIT + digits[1]
    added = xp.astype(count, total.dtype)
    divisor = added.clip(1)
    origin = xp.astype(total / divisor, state.origin.dtype, copy=False)

    rows = numerics.where_valid(backend, mask, rows - origin[..., None], 0.0)
    drift, scatter = xp.sum(rows, axis=-1), xp.sum(rows[:, :, None] * rows[:, None], axis=-1)
    if replicas is not None:
        (joined,) = collectives.total(backend, [xp.concat([drift[None], scatter])], replicas)
        drift, scatter = joined[0], joined[1:]
    offset = drift / divisor
    scatter = scatter - drift[:, :, None] * offset[:, None]

    # One array, so that one operation gives zeros to the outputs that the batch lacks.
    parts = xp.astype(origin, offset.dtype, copy=False)[None], offset[None], scatter
    width = state.origin.shape[-1]
    batch = _padded(xp, xp.concat(parts), width)
    count = _padded(xp, count, 2 * width - 1 - outputs, count)
    added = xp.astype(count[:width], batch.dtype)
    moments = _join(backend, state, added, batch[0], batch[1], batch[2:])
    return RegressionState(tallies.add(backend, state.tally, count), *moments)


def _padded(xp: Any, x: Array, width: int, *after: Array) -> Array:
    zeros = xp.broadcast_to(xp.zeros_like(x[..., :1]), (*x.shape[:-1], width - x.shape[-1]))
    return xp.concat([x, zeros, *after], axis=-1)


@formula()
def _merge(backend: Backend, a: RegressionState, b: RegressionState) -> RegressionState:
    size = tallies.approximate(backend, b.tally[:, : b.origin.shape[-1]])
    moments = _join(backend, a, size, b.origin, b.offset, b.scatter + b.lost)
    return RegressionState(tallies.merge(backend, a.tally, b.tally), *moments)


def _join(
    backend: Backend, a: RegressionState, size: Array, origin: Array, offset: Array, scatter: Array
) -> list[Array]:
    """The moments of `a` and of `size` more samples (Chan, Golub and LeVeque 1979)."""
    xp, before = backend.xp, tallies.approximate(backend, a.tally[:, : a.origin.shape[-1]])

    def narrow(x: Array) -> Array:
        return xp.astype(x, a.origin.dtype, copy=False)

    share, start = size / (before + size).clip(1), xp.where(before == 0, origin, a.origin)
    gap = (origin - start) + (offset - a.offset)
    offset = a.offset + gap * share
    # Each sum hands on what it can hold, or a batch's small share would be rounded away.
    mean = narrow(start + offset)
    step = scatter + (gap * (before * share))[:, :, None] * gap[:, None] + a.lost
    total = narrow(a.scatter + step)
    return [mean, narrow(offset - (mean - start)), total, narrow(step - (total - a.scatter))]


def _upgrade(old: Sequence[Array], outputs: int) -> RegressionState:
    """0.2.0 pooled all outputs. Its moments take the last entry, and later ones join them."""
    xp = backend_of(old[0]).xp
    tally, origin, offset, scatter = [
        xp.stack([xp.zeros_like(x)] * outputs + [x], axis=-1) for x in old
    ]
    tally = _padded(xp, tally, 2 * outputs + 1)
    return RegressionState(tally, origin, offset, scatter, xp.zeros_like(scatter))
