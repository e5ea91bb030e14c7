"""Convolution and pooling. The hooks are generative's `Vision`."""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from dualutils_jax import versions
from dualutils_jax.arrays import adopt, is_traced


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


def pack_filter(weight: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(weight.transpose(2, 3, 1, 0))  # HWIO.


def full_precision(device: None) -> AbstractContextManager[Any]:
    return nullcontext()  # Each product and convolution states its own precision.


def infer(network: Callable[[Array], Array], images: Array) -> Array:
    return network(images)


def convolve(x: Array, weight: Array, bias: Array, stride: int, padding: tuple[int, int]) -> Array:
    return bias + lax.conv_general_dilated(
        x,
        weight,
        (stride, stride),
        [(width, width) for width in padding],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=lax.Precision.HIGHEST,
    )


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
