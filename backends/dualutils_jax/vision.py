"""Convolution and pooling. The hooks are generative's `Vision`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from dualutils_jax import versions
from dualutils_jax.arrays import adopt, is_traced

# Winograd's method makes this many rows at once, from polynomials' values at these points.
_TILE = 4
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
# Layers with more channels have small images. There the method only adds time to compile.
_MOST_CHANNELS = 128


def has_started() -> bool:
    return versions.has_started()


def upload(values: NDArray[Any]) -> Array:
    return adopt("images", values)


def placement(x: Array) -> Hashable:
    # Arrays made under `jax.set_mesh` belong to that mesh.
    context = jax.sharding.get_abstract_mesh()
    if is_traced(x) or not x.committed:
        return context
    return context, getattr(x.sharding, "mesh", x.sharding)


def constants() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = jax.ensure_compile_time_eval()
    return context


def pack_filter(weight: NDArray[Any], stride: int) -> list[NDArray[Any]]:
    """One HWIO filter, or for `_winograd` one of a single row for each point."""
    weight = weight.transpose(2, 3, 1, 0)
    rows, columns, channels, _ = weight.shape
    # Both ways are right on any device, but an accelerator's library makes this choice itself.
    gains = rows == columns > 1 and stride == 1 and channels <= _MOST_CHANNELS
    if not (gains and jax.default_backend() == "cpu"):
        return [np.ascontiguousarray(weight)]
    filters = np.tensordot(_vandermonde(_TILE + rows - 1, rows), weight, 1)
    return list(filters[:, None].astype(np.float32))


def full_precision(device: None) -> AbstractContextManager[Any]:
    return nullcontext()  # Each product and convolution states its own precision.


def infer(network: Callable[[Array], Array], images: Array) -> Array:
    return network(images)


def convolve(
    x: Array, filters: Sequence[Array], bias: Array, stride: int, padding: tuple[int, int]
) -> Array:
    if len(filters) == 1:
        return bias + _direct(x, filters[0], stride, padding)
    return bias + _winograd(x, filters, padding)


def _direct(x: Array, weight: Array, stride: int, padding: tuple[int, int]) -> Array:
    return lax.conv_general_dilated(
        x,
        weight,
        (stride, stride),
        [(width, width) for width in padding],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=lax.Precision.HIGHEST,
    )


def _winograd(x: Array, filters: Sequence[Array], padding: tuple[int, int]) -> Array:
    """Winograd's minimal filtering along the height (Lavin and Gray, 2016).

    `_TILE` rows of output take one product for each point: 6 in place of 12 for a 3 x 3 filter.
    """
    points, (above, beside) = len(filters), padding
    height = x.shape[1] + 2 * above - (points - _TILE)
    spare = -height % _TILE
    x = jnp.pad(x, [(0, 0), (above, above + spare), (0, 0), (0, 0)])
    last = height + spare - _TILE  # Where the last tile starts.
    rows = [lax.slice_in_dim(x, i, i + last + 1, _TILE, axis=1) for i in range(points)]
    inputs = [_weighted_sum(rows, row) for row in np.linalg.inv(_vandermonde(points, points)).T]
    products = [_direct(z, w, 1, (0, beside)) for z, w in zip(inputs, filters, strict=True)]
    shares = _vandermonde(points, _TILE)[..., None, None]
    tiles = _weighted_sum([jnp.expand_dims(z, 2) for z in products], shares)
    return lax.collapse(tiles, 1, 3)[:, :height]


def _vandermonde(points: int, terms: int) -> NDArray[Any]:
    """Evaluates a polynomial at `points - 1` numbers and at infinity."""
    return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])


def _weighted_sum(arrays: Sequence[Array], weights: NDArray[Any]) -> Array:
    pairs = zip(arrays, weights.astype(np.float32), strict=True)
    terms: list[Array] = [x * w for x, w in pairs if np.abs(w).max() > 1e-9]
    return functools.reduce(lax.add, terms)


def _pool(
    x: Array, fill: float, combine: Callable[[Array, Array], Array], stride: int, padding: int
) -> Array:
    """By rows and then by columns, which on the CPU is faster than `lax.reduce_window`."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)], constant_values=fill)
    for axis in (1, 2):
        shifted = [lax.slice_in_dim(x, i, x.shape[axis] - 2 + i, stride, axis) for i in range(3)]
        x = functools.reduce(combine, shifted)
    return x


def max_pool(x: Array, stride: int, padding: int) -> Array:
    return _pool(x, -np.inf, lax.max, stride, padding)


def average_pool(x: Array) -> Array:
    rows, columns = (np.convolve(np.ones(size), np.ones(3))[1:-1] for size in x.shape[1:3])
    return _pool(x, 0.0, lax.add, 1, 1) / np.outer(rows, columns)[..., None].astype(x.dtype)
