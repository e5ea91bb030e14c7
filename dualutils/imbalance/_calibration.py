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
    """Move features from one mean and variance to another: `(x - m1) * sqrt(v2 / v1) + m2`.

    A column whose `v1` is 0 passes through, and all do if `v1` sums to less than 1e-10.

    Args:
        features: `(..., D)`.
        m1: Their `(D,)` mean.
        v1: Their `(D,)` variance.
        m2: The `(D,)` mean to move to.
        v2: The `(D,)` variance to move to.
        clip: The `(low, high)` bounds of `v2 / v1`.

    Returns:
        `(..., D)` features in their own float dtype, differentiable in every array.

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
    """`calibrate_mean_var` for features that are distributions.

    With `f = V2 / V1` clamped, a mean u becomes `(u - M1) * sqrt(f) + M2`, and a variance s becomes
    `(s + Q1) * sqrt(f) + Q2`. Where `V1` is 0, both pass through.

    Args:
        features: `(..., 2 * H)`: H means u, and then their H variances s.
        m1: `(2 * H,)`: the features' mean M1, and then that mean's own variance Q1.
        v1: `(2 * H,)`, of which the first half is the features' variance V1. The rest is unused.
        m2: As `m1`, the M2 and Q2 to move to.
        v2: As `v1`, the V2 to move to.
        clip: The `(low, high)` bounds of f.

    Returns:
        `(..., 2 * H)` features in their own float dtype, differentiable in every array.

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
