"""Feature distribution smoothing: rare labels borrow feature statistics from their neighbours."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, cast

import numpy as np

from dualutils._core import collectives, states, tallies, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.moments import Moments, divide, merge, sizes
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, ArrayT, HostData, Replicas
from dualutils.imbalance import _bins, _calibration, _moments, _window


class FDSState(NamedTuple):
    """What `FDS` has observed in this epoch, and what it has kept from earlier ones."""

    # This epoch: the fields of `Moments`.
    tally: Array
    origin: Array
    offset: Array
    squares: Array
    # Earlier epochs. Only `end_epoch` changes these.
    seen: Array
    running_mean: Array
    running_var: Array
    scale: Array  # These two end with an identity row, for the spare bin.
    shift: Array


@dataclass(frozen=True, repr=False)
class FDS:
    """Calibrates features from their label bin's statistics to those smoothed over nearby bins.

    In each training step, `observe` the features and `apply` to them; after each epoch, call
    `end_epoch`. `momentum` weighs earlier epochs, and `clip` bounds the ratio of variances. With
    `probabilistic`, features are means and then variances, as in `calibrate_mean_var_bayes`.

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

    def __post_init__(self) -> None:
        validation.set_fields(
            self,
            edges=_bins.read_edges(self.edges),
            window=_window.read_window(self.window),
            momentum=validation.number("momentum", self.momentum, 0, 1),
            clip=validation.positive_interval("clip", self.clip),
            probabilistic=validation.flag("probabilistic", self.probabilistic),
        )

    def __repr__(self) -> str:
        return (
            f"FDS({len(self.edges) - 1} bins from {self.edges[0]:g} to {self.edges[-1]:g}, "
            f"{len(self.window)} taps, momentum={self.momentum}, clip={self.clip}, "
            f"probabilistic={self.probabilistic})"
        )

    def init(self, feature_dim: int, like: Array = None) -> FDSState:
        """An empty state: NumPy until the first `observe` moves it, or on `like`'s device."""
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
        """Add `(..., D)` features to their bins' statistics for this epoch, without gradients.

        A row that is not finite, as after an overflow in float16, changes nothing. With `donate`,
        the old state must not be used again. With `across`, every replica's batch is added.
        """
        _require_own(self, "state", state)
        backend, (rows, values, counted, state) = dispatch(
            features=features, labels=labels, mask=mask, state=state
        )
        batch = _read_batch(backend, state.origin.shape[1], rows, values, counted)
        _bins.require_no_nan(backend, "labels", labels, mask)
        replicas = collectives.find(backend, across, *batch)
        moments = _observe(
            backend, _this_epoch(state), *batch, edges=self.edges, donate=donate, replicas=replicas
        )
        return FDSState(*moments, *state[len(moments) :])

    def merge(self, a: FDSState, b: FDSState) -> FDSState:
        """The state that has observed this epoch's batches of both replicas.

        Replicas share their earlier epochs, so those come from `a`, or from `b` if `a` has none.
        """
        _require_own(self, "a", a)
        _require_own(self, "b", b)
        states.require_shape("b", b.origin, tuple(a.origin.shape), self)
        backend, (a, b) = dispatch(a=a, b=b)
        return _merge(backend, a, b)

    def end_epoch(self, state: FDSState) -> FDSState:
        """Fold this epoch into the running statistics, smooth them, and start the next epoch."""
        _require_own(self, "state", state)
        backend, (state,) = dispatch(state=state)
        return _end_epoch(backend, state, settings=self)

    def apply(
        self, state: FDSState, features: ArrayT | HostData, labels: Array, *, mask: Array = None
    ) -> ArrayT:
        """Calibrate `(..., D)` features, differentiably and keeping their dtype.

        Rows pass through if they are masked, or if their bin has been in no finished epoch.
        """
        _require_own(self, "state", state)
        backend, (rows, values, counted, scale, shift) = dispatch(
            features=features, labels=labels, mask=mask, state=state.scale, shift=state.shift
        )
        batch = _read_batch(backend, scale.shape[1], rows, values, counted)
        _bins.require_no_nan(backend, "labels", labels, mask)
        return cast(ArrayT, _apply(backend, *batch, scale, shift, edges=self.edges))


def require_labels(labels: Array) -> None:
    """For the layers, whose labels are optional in evaluation."""
    if labels is None:
        raise ValueError(
            "FDSLayer needs labels in training, got None. Pass them, or switch to evaluation"
        )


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
    edges: tuple[float, ...],
    donate: bool,
    replicas: Replicas,
) -> Moments:
    xp = backend.xp
    rows = _as_rows(backend, backend.stop_gradient(features))
    finite = xp.isfinite(xp.sum(rows, axis=1))
    ids = xp.where(finite, _bins.assign(backend, labels, edges, mask), len(edges) - 1)
    batch = _moments.of_batch(backend, rows, ids, moments, replicas)
    return merge(backend, moments, batch, donate=donate)


@formula()
def _merge(backend: Backend, a: FDSState, b: FDSState) -> FDSState:
    moments = merge(backend, _this_epoch(a), _this_epoch(b))
    started = backend.xp.any(a.seen)
    earlier = zip(a[len(moments) :], b[len(moments) :], strict=True)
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
    edges: tuple[float, ...],
) -> Array:
    xp = backend.xp
    rows, ids = _as_rows(backend, features), _bins.assign(backend, labels, edges, mask)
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

    mean, var = _statistics(backend, moments, settings.probabilistic)
    mean, var = advance(state.running_mean, mean), advance(state.running_var, var)
    seen = seen_before | observed
    # A bin never seen has no variance, and so passes through.
    source, scale, target = _calibration.transform(
        backend,
        mean,
        var,
        *_smoothed(backend, mean, var, seen, settings),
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


def _statistics(backend: Backend, moments: Moments, probabilistic: bool) -> tuple[Array, Array]:
    """Each bin's mean and variance; if `probabilistic`, `[M | Q]` and V."""
    size, mean = sizes(backend, moments), moments.origin + moments.offset
    if not probabilistic:
        return mean, divide(backend, moments.squares, size - 1)
    half = mean.shape[1] // 2
    noise = mean[:, half:]
    uncertainty = divide(backend, noise, size)
    var = divide(backend, moments.squares[:, :half] + (size - 1) * noise, size)
    return backend.xp.concat([mean[:, :half], uncertainty], axis=1), var


def _smoothed(
    backend: Backend, mean: Array, var: Array, seen: Array, settings: FDS
) -> tuple[Array, Array]:
    """Weighted means over the neighbours ever seen. The others hold zeros, and so add nothing."""
    xp = backend.xp
    window = settings.window
    ids = backend.as_index(backend.adopt("bins", _reflect(mean.shape[0], len(window) // 2), mean))

    def convolve(x: Array, power: int = 1) -> Array:
        return _window.convolve(backend.take_rows(x, ids), [tap**power for tap in window])

    weight = xp.where(seen, convolve(backend.widen(seen)), 1.0)
    if not settings.probabilistic:
        return convolve(mean) / weight, convolve(var) / weight
    half = var.shape[1]
    parts = [convolve(mean[:, :half]) / weight, convolve(mean[:, half:], 2) / (weight * weight)]
    return xp.concat(parts, axis=1), convolve(var) / weight


def _reflect(size: int, margin: int) -> tuple[int, ...]:
    """`numpy.pad(range(size), margin, "reflect")`, in a form that torch.compile can trace."""
    period = max(2 * (size - 1), 1)
    return tuple([min(i % period, -i % period) for i in range(-margin, size + margin)])
