"""Arrays and PRNG keys to and from a checkpoint. See `dualutils._core.storage.Storage`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, NamedSharding
from numpy.typing import NDArray

from dualutils_jax import arrays, versions


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _key_impl(x: Any) -> str:
    # Tracing finds it for a ShapeDtypeStruct, or a donated key, as well.
    found = []
    abstract = jax.ShapeDtypeStruct((), x.dtype)
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), abstract)
    if not isinstance(found[0], str):
        raise TypeError("a key of a custom generator must be stored as its jax.random.key_data")
    return found[0]


def describe(x: Any) -> tuple[np.dtype[Any], tuple[int, ...], str | None]:
    if not _is_key(x):
        return np.dtype(x.dtype), tuple(x.shape), None
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(x.shape, x.dtype))
    return data.dtype, data.shape, _key_impl(x)


def is_readable(x: Any) -> bool:
    return not arrays.is_traced(x) and not x.is_deleted()


def is_local(x: Any) -> bool:
    return bool(x.is_fully_addressable or x.is_fully_replicated)


def fetch(x: Any) -> NDArray[Any]:
    data = jax.random.key_data(x) if _is_key(x) else x
    if not is_local(x):
        return np.asarray(multihost_utils.process_allgather(data, tiled=True))
    if not fetch_is_view(data):
        # An array keeps its host copy for good, so ask a second array on the same buffers.
        parts = [shard.data for shard in data.addressable_shards]
        data = jax.make_array_from_single_device_arrays(data.shape, data.sharding, parts)
    return np.asarray(data)


def fetch_is_view(x: Any) -> bool:
    platform = next(iter(x.sharding.device_set)).platform
    on_host = platform == "cpu" or "host" in (x.sharding.memory_kind or "")
    return on_host and bool(x.is_fully_replicated)


def _can_hold(dtype: np.dtype[Any]) -> bool:
    known = find_constant("dtype", dtype.name) is not None
    return known and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return None


def wrap_on_host(values: NDArray[Any], key_impl: str | None) -> Any:
    if not _can_hold(values.dtype):
        return values
    # Uncommitted, so that JAX moves it to wherever it is used.
    with jax.default_device(_host_device()):
        array = jax.device_put(values)
        return array if key_impl is None else jax.random.wrap_key_data(array, impl=key_impl)


def _sharding_of(like: Any) -> Any:
    """None leaves the array uncommitted."""
    sharding = like.sharding if getattr(like, "committed", True) else None
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    # `jax.eval_shape` names the axes, and leaves the devices to the mesh that is set.
    if sharding.mesh.empty:
        return None
    if (mesh := versions.current_mesh()) is None:
        raise TypeError("its mesh is abstract; load inside `with jax.set_mesh(mesh):`")
    return NamedSharding(mesh, sharding.spec)


def place(values: NDArray[Any], like: Any) -> Any:
    if not _can_hold(values.dtype):
        return values
    # A weak type follows the other operand, so losing it would change the run's arithmetic.
    source = values.item() if values.ndim == 0 and getattr(like, "weak_type", False) else values
    sharding = _sharding_of(like)
    if sharding is None or sharding.is_fully_addressable:
        array = jax.device_put(source, sharding)
    else:
        # device_put would compare the processes' values, and nothing communicates unasked.
        array = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    return jax.random.wrap_key_data(array, impl=_key_impl(like)) if _is_key(like) else array


def spell_constant(value: Any) -> tuple[str, str] | None:
    return ("dtype", value.dtype.name) if isinstance(value, type(jnp.float32)) else None


def find_constant(kind: str, text: str) -> Any:
    found = getattr(jnp, text, None) if kind == "dtype" else None
    return found if isinstance(found, type(jnp.float32)) else None
