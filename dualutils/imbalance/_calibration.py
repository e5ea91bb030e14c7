"""Moving features from one mean and variance to another."""

from typing import NamedTuple, cast

from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData

_NO_VARIANCE = 1e-10


class Transform(NamedTuple):
    """`(x - source) * scale + target`, which is `(x - 0) * 1 + 0` for columns that pass through."""

    source: Array
    scale: Array
    target: Array


def calibrate_mean_var(
    features: ArrayT | HostData,
    m1: Array,
    v1: Array,
    m2: Array,
    v2: Array,
    clip: tuple[float, float] = (0.1, 10.0),
) -> ArrayT:
    """Move `(..., D)` features from the `(D,)` statistics (m1, v1) to (m2, v2).

    The result is `(x - m1) * sqrt(f) + m2`, with `f = v2 / v1` clamped to `clip`. A column whose
    `v1` is 0 passes through, and all do if `v1` sums to less than 1e-10.

    >>> calibrate_mean_var([[3.0]], m1=[1.0], v1=[4.0], m2=[0.0], v2=[1.0]).tolist()
    [[1.0]]
    """
    backend, arrays = _read(features=features, m1=m1, v1=v1, m2=m2, v2=v2)
    clip = validation.positive_interval("clip", clip)
    return cast(ArrayT, _calibrate(backend, *arrays, clip=clip, probabilistic=False))


def calibrate_mean_var_bayes(
    features: ArrayT | HostData,
    m1: Array,
    v1: Array,
    m2: Array,
    v2: Array,
    clip: tuple[float, float] = (0.1, 10.0),
) -> ArrayT:
    """`calibrate_mean_var` for features that are distributions: means u, then variances s.

    Each `m` is `[M | Q]`, the mean and its variance, and V is the first half of each `v`. With
    `f = V2 / V1` clamped, u becomes `(u - M1) * sqrt(f) + M2` and s `(s + Q1) * sqrt(f) + Q2`.
    Where `V1` is 0, both pass through.

    >>> calibrate_mean_var_bayes([[3.0, 1.0]], [1, 1], [4, 0], [0, 2], [1, 0]).tolist()
    [[1.0, 3.0]]
    """
    backend, arrays = _read(features=features, m1=m1, v1=v1, m2=m2, v2=v2)
    if arrays[0].shape[-1] % 2:
        raise ValueError(
            "features must have an even width, means and then variances, "
            f"got shape {tuple(arrays[0].shape)}"
        )
    clip = validation.positive_interval("clip", clip)
    return cast(ArrayT, _calibrate(backend, *arrays, clip=clip, probabilistic=True))


def _read(**arguments: Array) -> tuple[Backend, list[Array]]:
    backend, arrays = dispatch(**arguments)
    for name, array in zip(arguments, arrays, strict=True):
        validation.require_real(backend, name, array)
        if array.ndim == 0:
            raise ValueError(f"{name} must have an axis of features, got a scalar")
        if name != "features" and tuple(array.shape) != (arrays[0].shape[-1],):
            raise ValueError(
                f"{name} must have shape ({arrays[0].shape[-1]},), a value for each column of "
                f"features, got {tuple(array.shape)}"
            )
    return backend, arrays


@formula(per_sample=True)
def _calibrate(
    backend: Backend,
    features: Array,
    *statistics: Array,
    clip: tuple[float, float],
    probabilistic: bool,
) -> Array:
    m1, v1, m2, v2 = [backend.widen(x) for x in statistics]
    if probabilistic:
        half = features.shape[-1] // 2
        v1, v2 = v1[:half], v2[:half]
    source, scale, target = transform(backend, m1, v1, m2, v2, clip, probabilistic)
    return narrow_like(backend, (backend.widen(features) - source) * scale + target, features)


def transform(
    backend: Backend,
    m1: Array,
    v1: Array,
    m2: Array,
    v2: Array,
    clip: tuple[float, float],
    probabilistic: bool,
) -> Transform:
    """The calibration for each row of statistics. If `probabilistic`, each v is half as wide."""
    xp = backend.xp
    moves = (v1 != 0) & ~(xp.sum(v1, axis=-1, keepdims=True) < _NO_VARIANCE)
    scale = xp.sqrt(_clamped_ratio(backend, v2, v1, moves, clip))
    if probabilistic:
        half = v1.shape[-1]
        m1 = xp.concat([m1[..., :half], -m1[..., half:]], axis=-1)
        moves, scale = xp.concat([moves, moves], axis=-1), xp.concat([scale, scale], axis=-1)
    return Transform(xp.where(moves, m1, 0.0), scale, xp.where(moves, m2, 0.0))


def _clamped_ratio(
    backend: Backend, above: Array, below: Array, moves: Array, clip: tuple[float, float]
) -> Array:
    """1 where nothing moves. Only unclamped ratios are differentiated, as others may be inf."""
    xp = backend.xp
    ratio = backend.stop_gradient(above) / backend.stop_gradient(below)
    clamped = numerics.clip(backend, ratio, *clip)
    free = moves & (ratio == clamped)
    differentiable = xp.where(free, above, 1.0) / xp.where(free, below, 1.0)
    return xp.where(moves & ~free, clamped, differentiable)


def narrow_like(backend: Backend, result: Array, features: Array) -> Array:
    """Calibrated features go on through the network, so they keep their own float dtype."""
    if backend.kind(features) != "float":
        return result
    return backend.xp.astype(result, features.dtype, copy=False)
