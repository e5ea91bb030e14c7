"""Feature distribution smoothing: rare labels borrow feature statistics from their neighbours."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from dualutils._core import collectives, states, tallies, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.moments import Moments, merge, sizes
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, ArrayT, HostData, Replicas
from dualutils.imbalance import _bins, _calibration, _moments, _smoothing, _window


class FDSState(NamedTuple):
    """What `FDS` has observed in this epoch, and what it has kept from earlier ones.

    The first four fields are this epoch's. Only `end_epoch` changes the others.

    Attributes:
        tally: `(2, bins)`: each bin's count of rows, as a high and a low digit.
        origin: `(bins, D)`: a point among each bin's rows.
        offset: `(bins, D)`: each bin's mean, less its origin.
        squares: `(bins, D)`: the sums of squared distances from the mean.
        seen: `(bins,)`: whether a bin has had rows in a finished epoch.
        running_mean: `(bins, D)`: the running mean over the finished epochs.
        running_var: `(bins, D)`: the running variance; half as wide if probabilistic.
        scale: `(bins + 1, D)`: what `apply` multiplies by. The last row is for masked samples.
        shift: `(bins + 1, D)`: what `apply` then adds.
    """

    tally: Array
    origin: Array
    offset: Array
    squares: Array
    seen: Array
    running_mean: Array
    running_var: Array
    scale: Array
    shift: Array


@dataclass(frozen=True, repr=False)
class FDS:
    """Calibrates features from their label bin's statistics to those smoothed over nearby bins.

    An epoch's features go to `observe`, `end_epoch` smooths their statistics, and training steps
    then `apply` them. The `FDSLayer`s make these calls for you. The paper's pass observes the
    features that `apply` gave. Shapes are static, and the statistics stay accurate when a feature's
    mean is thousands of times its spread. The edges go to a device once for each object, so make it
    outside the step.

    The authors' code differs in three ways. Its smoothed statistics are one epoch older. It smooths
    with a mean of 0 and a variance of 1 for an empty bin, which here is left out. And its labels
    are whole numbers, where these are any that float32 tells apart.

    Args:
        edges: The `(bins + 1,)` rising edges of the label bins, as from `bin_edges`.
        window: An odd number of taps, as from `kernel_window`. Only their ratios matter.
        momentum: The weight of earlier epochs in the running statistics, in [0, 1].
        clip: The `(low, high)` bounds of the ratio of a smoothed variance to a bin's own.
        probabilistic: Whether features are means and then variances, as in
            `calibrate_mean_var_bayes`.

    >>> fds = FDS(edges=[0, 1, 2], window=[0.5, 1.0, 0.5])
    >>> state = fds.observe(fds.init(1), [[0.0], [2.0], [8.0], [10.0]], [0.1, 0.7, 1.2, 1.9])
    >>> fds.apply(fds.end_epoch(state), [[0.0], [10.0]], [0.5, 1.5]).tolist()
    [[4.0], [6.0]]
    """

    edges: Array
    window: Array
    _: KW_ONLY
    momentum: float = 0.9
    clip: tuple[float, float] = (0.1, 10.0)
    probabilistic: bool = False

    if TYPE_CHECKING:  # Not a field: it holds the edges' copies on each device.

        @property
        def _binning(self) -> _bins.Bins: ...

    def __post_init__(self) -> None:
        bins = _bins.Bins(self.edges)
        validation.set_fields(
            self,
            _binning=bins,
            edges=bins.edges,
            window=_window.read_window(self.window),
            momentum=validation.number("momentum", self.momentum, 0, 1),
            clip=validation.positive_interval("clip", self.clip),
            probabilistic=validation.flag("probabilistic", self.probabilistic),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_binning"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        validation.set_fields(self, _binning=_bins.Bins(state["edges"]), **state)

    def __repr__(self) -> str:
        return (
            f"FDS({len(self.edges) - 1} bins from {self.edges[0]:g} to {self.edges[-1]:g}, "
            f"{len(self.window)} taps, momentum={self.momentum}, clip={self.clip}, "
            f"probabilistic={self.probabilistic})"
        )

    def init(self, feature_dim: int, like: Array = None) -> FDSState:
        """An empty state.

        Args:
            feature_dim: The width D of the features.
            like: An array whose backend and device the state takes. Without it, the state is NumPy
                until the first `observe` moves it.
        """
        bins, width = len(self.edges) - 1, validation.integer("feature_dim", feature_dim)
        if self.probabilistic and width % 2:
            raise ValueError(f"feature_dim must be even, means and then variances, got {width}")
        state = FDSState(
            tally=tallies.zeros(bins),
            origin=np.zeros((bins, width), np.float32),
            offset=np.zeros((bins, width), np.float32),
            squares=np.zeros((bins, width), np.float32),
            seen=np.zeros(bins, bool),
            running_mean=np.zeros((bins, width), np.float32),
            running_var=np.zeros((bins, width // 2 if self.probabilistic else width), np.float32),
            scale=np.ones((bins + 1, width), np.float32),
            shift=np.zeros((bins + 1, width), np.float32),
        )
        return states.place(state, like)

    def observe(
        self,
        state: FDSState,
        features: Array,
        labels: Array,
        *,
        mask: Array = None,
        donate: bool = False,
        across: Across = None,
    ) -> FDSState:
        """Add a batch to its bins' statistics for this epoch, without gradients.

        Args:
            state: The state so far.
            features: `(..., D)`. A row that is not finite, as after an overflow, changes nothing.
            labels: `(...)` or `(..., 1)`.
            mask: True or nonzero for the rows that count, over the leading axes of `(...)`.
            donate: Whether to give up the old state, which must not be used again. Then the cost
                hardly depends on the number of bins, unless there is an `across`.
            across: An axis name or a torch process group, to add every replica's batch. It costs
                two rounds of all-reduce, of three `(bins, D)` tables in all.

        Returns:
            The new state.
        """
        _require_own(self, "state", state)
        backend, (rows, values, counted, state) = dispatch(
            features=features, labels=labels, mask=mask, state=state
        )
        batch = _read_batch(backend, state.origin.shape[1], rows, values, counted)
        _bins.require_no_nan(backend, "labels", labels, mask)
        replicas = collectives.find(backend, across, *batch)
        moments = _observe(
            backend,
            _this_epoch(state),
            *batch,
            bins=self._binning,
            donate=donate,
            replicas=replicas,
        )
        return FDSState(*moments, *tuple(state)[len(moments) :])

    def merge(self, a: FDSState, b: FDSState) -> FDSState:
        """The state that has observed this epoch's batches of two replicas.

        Args:
            a: One replica's state. Replicas share their earlier epochs, so those come from it.
            b: The other's. The earlier epochs come from it if `a` has none.
        """
        _require_own(self, "a", a)
        _require_own(self, "b", b)
        states.require_shape("b", b.origin, tuple(a.origin.shape), self)
        backend, (a, b) = dispatch(a=a, b=b)
        return _merge(backend, a, b)

    def end_epoch(self, state: FDSState) -> FDSState:
        """Fold this epoch into the running statistics, smooth them, and start the next epoch.

        Args:
            state: The state that has observed the epoch. It is left as it is.
        """
        _require_own(self, "state", state)
        backend, (state,) = dispatch(state=state)
        return _end_epoch(backend, state, settings=self)

    def apply(
        self, state: FDSState, features: ArrayT | HostData, labels: Array, *, mask: Array = None
    ) -> ArrayT:
        """Calibrate features with the statistics of the finished epochs.

        Args:
            state: The state. Rows pass through if their bin has been in no finished epoch, and
                so does a column with no variance.
            features: `(..., D)`.
            labels: `(...)` or `(..., 1)`.
            mask: Over the leading axes of `(...)`. Rows where it is false or 0 pass through.

        Returns:
            `(..., D)` features in their own float dtype, differentiable in `features`.
        """
        _require_own(self, "state", state)
        backend, (rows, values, counted, scale, shift) = dispatch(
            features=features, labels=labels, mask=mask, state=state.scale, shift=state.shift
        )
        batch = _read_batch(backend, scale.shape[1], rows, values, counted)
        _bins.require_no_nan(backend, "labels", labels, mask)
        return cast(ArrayT, _apply(backend, *batch, scale, shift, bins=self._binning))


def _require_own(settings: FDS, name: str, state: FDSState) -> None:
    validation.require_state(name, state, FDSState)
    width = state.origin.shape[-1]
    shape = (len(settings.edges) - 1, width // 2 if settings.probabilistic else width)
    states.require_shape(name, state.running_var, shape, settings)


def _read_batch(
    backend: Backend, width: int, features: Array, labels: Array, mask: Array
) -> tuple[Array, Array, Array]:
    validation.require_real(backend, "features", features)
    validation.require_real(backend, "labels", labels)
    if features.ndim == 0 or features.shape[-1] != width:
        raise ValueError(
            f"features must have shape (..., {width}), as the state's feature_dim is {width}, "
            f"got {tuple(features.shape)}"
        )
    shape = tuple(features.shape[:-1])
    labels = validation.per_sample("labels", labels, shape)
    return features, labels, validation.sample_mask(backend, mask, shape)


def _this_epoch(state: FDSState) -> Moments:
    return Moments(state.tally, state.origin, state.offset, state.squares)


def _as_rows(backend: Backend, features: Array) -> Array:
    if features.ndim != 2:
        shape = (math.prod(features.shape[:-1]), features.shape[-1])
        features = backend.xp.reshape(features, shape)
    return backend.widen(features)


@formula()
def _observe(
    backend: Backend,
    moments: Moments,
    features: Array,
    labels: Array,
    mask: Array,
    *,
    bins: _bins.Bins,
    donate: bool,
    replicas: Replicas,
) -> Moments:
    xp = backend.xp
    rows = _as_rows(backend, backend.stop_gradient(features))
    ids, counted = _bins.find(backend, labels, bins, mask)
    counted = counted & (xp.abs(xp.sum(rows, axis=1)) < math.inf)
    if replicas is None:
        return _moments.add_batch(backend, moments, rows, ids, counted, donate)
    return _moments.add_batches(backend, moments, rows, ids, counted, donate, replicas)


@formula()
def _merge(backend: Backend, a: FDSState, b: FDSState) -> FDSState:
    moments = merge(backend, _this_epoch(a), _this_epoch(b))
    started = backend.xp.any(a.seen)
    earlier = list(zip(a, b, strict=True))[len(moments) :]
    return FDSState(*moments, *[backend.xp.where(started, x, y) for x, y in earlier])


@formula(per_sample=True)
def _apply(
    backend: Backend,
    features: Array,
    labels: Array,
    mask: Array,
    scale: Array,
    shift: Array,
    *,
    bins: _bins.Bins,
) -> Array:
    xp = backend.xp
    rows, ids = _as_rows(backend, features), _bins.assign(backend, labels, bins, mask)
    scale, shift = [
        xp.astype(backend.take_rows(backend.stop_gradient(table), ids), rows.dtype, copy=False)
        for table in (scale, shift)
    ]
    calibrated = backend.add_product(shift, rows, scale)
    if features.ndim != 2:
        calibrated = xp.reshape(calibrated, features.shape)
    return _calibration.narrow_like(backend, calibrated, features)


@formula()
def _end_epoch(backend: Backend, state: FDSState, *, settings: FDS) -> FDSState:
    xp = backend.xp
    moments = _this_epoch(state)
    observed, seen_before = sizes(backend, moments) > 0, state.seen[:, None]

    def advance(running: Array, epoch: Array) -> Array:
        moved = settings.momentum * running + (1 - settings.momentum) * epoch
        return xp.where(observed, xp.where(seen_before, moved, epoch), running)

    mean, var = _smoothing.statistics(backend, moments, settings.probabilistic)
    mean, var = advance(state.running_mean, mean), advance(state.running_var, var)
    seen = seen_before | observed
    # A bin never seen has no variance, and so passes through.
    source, scale, target = _calibration.transform(
        backend,
        mean,
        var,
        *_smoothing.smoothed(backend, mean, var, seen, settings.window),
        settings.clip,
        settings.probabilistic,
    )
    return FDSState(
        tally=xp.zeros_like(state.tally),
        origin=xp.zeros_like(state.origin),
        offset=xp.zeros_like(state.offset),
        squares=xp.zeros_like(state.squares),
        seen=seen[:, 0],
        running_mean=mean,
        running_var=var,
        scale=xp.concat([scale, xp.ones_like(scale[:1])]),
        shift=xp.concat([target - source * scale, xp.zeros_like(scale[:1])]),
    )
