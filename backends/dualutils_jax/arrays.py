"""Conversion and dtypes."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from dualutils_numpy import arrays as host


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def adopt(name: str, value: Any, like: Any = None, *, narrow: bool = False) -> jax.Array:
    # The result is uncommitted, so JAX itself moves it to the arrays that it is used with.
    array = host.adopt(name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow and dtype == np.float64:
        dtype = np.dtype(np.float32)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if dtype != array.dtype and dtype.kind in "iu" and (changed := converted != array).any():
        raise ValueError(
            f"{name} holds {array[changed].flat[0]}, which does not fit JAX's {dtype}; "
            "keep it in NumPy or set jax_enable_x64"
        )
    return jnp.asarray(converted, dtype)  # With no dtype, it compiles a copy for each new shape.


def to_dlpack(x: jax.Array) -> jax.Array | None:
    return x.block_until_ready() if len(x.devices()) == 1 else None


def to_numpy(x: jax.Array) -> NDArray[Any]:
    if kind(x) == "other":
        raise TypeError(f"NumPy has no dtype {x.dtype}; for a PRNG key use jax.random.key_data")
    if not is_traced(x) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError(
            "this array is spread over several processes; use dualutils.distributed.gather"
        )
    return np.asarray(x)


def peek(x: Any) -> NDArray[Any] | None:
    if not isinstance(x, jax.Array):
        try:
            return host.peek(x)
        except jax.errors.TracerArrayConversionError:  # A list of traced scalars.
            return None
    if is_traced(x) or not x.is_fully_addressable:
        return None
    return np.asarray(x) if next(iter(x.devices())).platform == "cpu" else None


def device(x: jax.Array) -> None:
    return None


def can_follow(x: jax.Array, like: jax.Array) -> bool:
    return False


def move(x: jax.Array, like: jax.Array) -> jax.Array:
    if is_traced(like) or not like.committed:
        return x
    sharding = replicated(like.sharding)
    if not sharding.is_fully_addressable and not is_traced(x) and x.is_fully_addressable:
        # device_put would compare the processes' values, and nothing communicates unasked.
        values = np.asarray(x)
        return jax.make_array_from_callback(x.shape, sharding, lambda index: values[index])
    moved: jax.Array = jax.device_put(x, sharding)
    return moved


def replicated(sharding: Sharding) -> Sharding:
    """The sharding that puts a whole array on each of the same devices."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


def kind(x: jax.Array) -> Literal["bool", "int", "float", "complex", "other"]:
    return host.kind(x) if isinstance(x.dtype, np.dtype) else "other"


def find_dtype(name: str) -> Any:
    dtype = host.find_dtype(name)
    return None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)


def widen(x: jax.Array) -> jax.Array:
    # The cast also drops a weak type, which would follow a bfloat16 operand down.
    return x.astype(x.dtype if x.dtype.kind in "fc" and x.dtype.itemsize >= 4 else jnp.float32)


def as_index(x: jax.Array) -> jax.Array:
    index = jax.dtypes.canonicalize_dtype(np.int64)
    return x if x.dtype == index else x.astype(index)


def copy(x: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(x).copy()


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)
