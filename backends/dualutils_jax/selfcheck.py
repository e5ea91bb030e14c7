"""Hooks for `dualutils check`; `dualutils._core.probes.SelfCheck` documents them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from dualutils_jax import group, probes

ADAPTERS = "flax"


def is_accelerator(like: jax.Array) -> bool:
    return any(device.platform != "cpu" for device in like.devices())


def own_device() -> tuple[str, jax.Array]:
    device = jax.local_devices()[0]
    return device.device_kind, jax.device_put(np.zeros((), np.float32), device)


def compile_for(function: Callable[..., Any], like: jax.Array) -> Callable[..., Any]:
    return probes.jit(function)


def compile_with_modules(function: Callable[..., Any], like: jax.Array) -> Callable[..., Any]:
    from flax import nnx

    compiled: Callable[..., Any] = nnx.jit(function)
    return compiled


def new_model(weight: jax.Array) -> Any:
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self) -> None:
            self.weight = nnx.Param(weight)

    return Model()


def move_module(module: Any, like: jax.Array) -> Any:
    """Its arrays are uncommitted, so they follow the first batch."""
    return module


def over_processes(function: Callable[..., Any], axis: str, shared: Any, batch: Any) -> Any:
    mesh, specs = group.process_mesh(axis), (PartitionSpec(), PartitionSpec(axis))

    def join(tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree
        )

    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=PartitionSpec())
    results = jax.jit(mapped)(*map(join, (shared, batch), specs))
    return jax.tree.map(lambda x: x.addressable_data(0), results)


def paths(like: jax.Array) -> dict[str, Any]:
    return {}


def can_capture(like: jax.Array) -> bool:
    return False


def capture(step: Callable[[], Any], warm_up: Callable[[], Any], like: Any) -> Callable[[], Any]:
    raise TypeError("JAX has no call that captures a CUDA graph")
