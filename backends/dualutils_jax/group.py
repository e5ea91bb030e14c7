"""The process group, on jax.distributed. See `dualutils._core.processes` for the hooks."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from dualutils_jax import arrays
from dualutils_numpy import addresses

_stopped = False


def is_running() -> bool:
    if jax.distributed.is_initialized():
        return True
    # A TPU pod has several processes without being told. Asking must not start a backend.
    return not _stopped and xla_bridge.backends_are_initialized() and jax.process_count() > 1


def start(rank: int, size: int, local_rank: int, url: str, timeout: float) -> None:
    if xla_bridge.backends_are_initialized():
        if size == 1:
            return
        raise RuntimeError(
            "JAX has already started its devices, and cannot join a group now. "
            "Call dualutils.distributed.init() once, before creating any JAX array"
        )
    host, port = addresses.split_url(url)
    # torch's store, or torchrun's agent, holds the master port.
    port = int(os.environ.get("JAX_COORDINATOR_PORT") or (port + 1 if port < 65535 else port - 1))
    loopback = addresses.as_loopback(host)
    address = addresses.join(loopback or host, port)
    seconds = math.ceil(timeout)
    jax.distributed.initialize(
        address,
        size,
        rank,
        local_device_ids=_local_gpus(local_rank, size),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if loopback else None,
        initialization_timeout=seconds,
        # Half, so that noticing a dead process and exiting both fit the timeout.
        heartbeat_timeout_seconds=min(math.ceil(timeout / 2), 100),
        shutdown_timeout_seconds=seconds,
    )
    if loopback:
        _keep_gloo_on(loopback)
    # Finding the devices is collective, and gloo gives the first connection only 30 seconds, so
    # do both while every process is here.
    all_gather_bytes(np.zeros(4, np.uint8))


def _local_gpus(local_rank: int, size: int) -> list[int] | None:
    # A lone process keeps every GPU, under sbatch as with no launcher.
    if size == 1 or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    # A scheduler that binds one GPU to each task shows it as GPU 0.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [0] if visible and "," not in visible else [local_rank]


def _keep_gloo_on(host: str) -> None:
    # JAX has no public setting for this. Without it, gloo listens on the host name's address.
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src import config, distributed
        from jaxlib import _jax

        if config.cpu_collectives_implementation.value == "gloo":
            client: Any = distributed.global_state.client
            gloo = _jax.make_gloo_tcp_collectives(client, hostname=host)
            factory = functools.partial(xla_bridge.make_cpu_client, gloo)
            xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def stop() -> None:
    global _stopped
    _stopped = True
    jax.distributed.shutdown()


def rank() -> int:
    return int(jax.process_index())


def size() -> int:
    return int(jax.process_count())


@functools.cache
def _wire() -> tuple[Mesh, Callable[..., jax.Array], Callable[..., jax.Array]]:
    """A mesh of one device for each process, and the two programs that run on it."""
    mesh = Mesh(np.array([jax.local_devices(process)[0] for process in range(size())]), ("rank",))
    everywhere = NamedSharding(mesh, PartitionSpec())
    gather = jax.jit(lambda rows: rows, out_shardings=everywhere)
    add = jax.jit(lambda rows: rows.sum(0, dtype=rows.dtype), out_shardings=everywhere)
    return mesh, gather, add


def _run_on_wire(program: Callable[..., jax.Array], data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    mesh = _wire()[0]
    # Words, so that XLA's copies do not go byte by byte.
    words = data.view(np.uint32) if len(data) % 4 == 0 else data
    with jax.set_mesh(mesh):
        rows = jax.make_array_from_single_device_arrays(
            (size(), len(words)),
            NamedSharding(mesh, PartitionSpec("rank")),
            [jax.device_put(words[None], mesh.local_devices[0])],
        )
        return np.asarray(program(rows).addressable_data(0)).view(np.uint8)


def all_gather_bytes(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return _run_on_wire(_wire()[1], data)


def broadcast_bytes(data: NDArray[np.uint8], root: int) -> NDArray[np.uint8]:
    return _run_on_wire(_wire()[2], data if rank() == root else np.zeros_like(data))


def is_global(x: jax.Array) -> bool:
    return not x.is_fully_addressable


def assemble(global_arrays: Sequence[jax.Array]) -> list[jax.Array]:
    whole = [arrays.replicated(x.sharding) for x in global_arrays]
    results: list[jax.Array] = jax.jit(_unchanged, out_shardings=whole)(list(global_arrays))
    return results


def _unchanged(values: Any) -> Any:
    return values


def export(x: jax.Array) -> tuple[NDArray[Any], str | None]:
    if isinstance(x.dtype, np.dtype):
        return np.asarray(x), None
    return np.asarray(jax.random.key_data(x)), str(jax.random.key_impl(x))


def restore(values: NDArray[Any], tag: str | None, like: jax.Array | None) -> jax.Array:
    x: jax.Array = jax.device_put(values)
    x = x if like is None else arrays.move(x, like)
    return x if tag is None else jax.random.wrap_key_data(x, impl=tag)


def restore_rows(rows: NDArray[Any], likes: Sequence[jax.Array]) -> list[jax.Array]:
    if len({(like.sharding, like.committed) for like in likes}) > 1:
        return [restore(np.array(row), None, like) for row, like in zip(rows, likes, strict=True)]
    return list(_unstack(restore(rows, None, likes[0])))


_unstack = jax.jit(jax.numpy.unstack)
