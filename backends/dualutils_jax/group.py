"""The process group, on jax.distributed. See `dualutils._core.processes` for the hooks."""

import contextlib
import functools
import importlib.util
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from dualutils_jax import arrays, failures, versions
from dualutils_numpy import addresses

_TPU_VARIABLES = ("TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "TPU_LIBRARY_PATH")

_stopped = False
_may_be_a_pod = False
_watcher: failures.Watcher | None = None


def is_running() -> bool:
    if _stopped and _watcher is not None:  # `stop` left the shutdown to the exit.
        return False
    if jax.distributed.is_initialized():
        return True
    # A TPU pod has several processes without being told. Only after `discover` may asking start
    # the devices.
    if _stopped or not (_may_be_a_pod or versions.has_started()):
        return False
    if _may_be_a_pod and size() == 1 and "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        raise RuntimeError(
            "TPU_WORKER_HOSTNAMES names several hosts, but JAX sees one process, so every host "
            "would act as rank 0. Call jax.distributed.initialize() before creating any JAX "
            "array; or, to run on this host alone, leave out dualutils.distributed.init"
        )
    return size() > 1


def discover() -> None:
    # The devices start when the rank is first needed, so jax.distributed.initialize may follow.
    global _may_be_a_pod
    _may_be_a_pod = any(map(os.environ.get, _TPU_VARIABLES)) or bool(
        importlib.util.find_spec("libtpu")
    )


def start(rank: int, size: int, local_rank: int, url: str, timeout: float) -> None:
    global _watcher
    if versions.has_started():
        if size == 1:
            return
        raise RuntimeError(
            "JAX has already started its devices, and cannot join a group now. "
            "Call dualutils.distributed.init() once, before creating any JAX array"
        )
    host, port = addresses.split_url(url)
    # torch's store, or torchrun's agent, holds the master port.
    port = int(os.environ.get("JAX_COORDINATOR_PORT") or (port + 1 if port < 65535 else port - 1))
    loopback = addresses.private_host(host, size)
    address = addresses.join(loopback or host, port)
    with _keeping_sigterm_handler():
        versions.initialize(
            address,
            size,
            rank,
            local_device_ids=_local_gpus(local_rank, size),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if loopback else None,
            initialization_timeout=math.ceil(timeout),
            # Half, so that noticing a dead process and exiting both fit the timeout.
            heartbeat=min(math.ceil(timeout / 2), 100),
            shutdown=math.ceil(timeout),
        )
    if size > 1:
        _watcher = failures.Watcher(rank)
    if loopback:
        versions.keep_gloo_on(loopback)
    # Finding the devices is collective, and gloo gives the first connection only 30 seconds, so
    # do both while every process is here.
    all_gather_bytes(np.zeros(4, np.uint8))


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """JAX's preemption service takes SIGTERM. It keeps it unless the program has a handler."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _local_gpus(local_rank: int, size: int) -> list[int] | None:
    # A lone process keeps every GPU, under sbatch as with no launcher.
    if size == 1 or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    # A scheduler that binds GPUs to each task numbers them from 0.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip(",")
    return [local_rank % len(visible.split(",")) if visible else local_rank]


def stop() -> None:
    global _stopped, _watcher
    _stopped = True
    if _watcher is not None and isinstance(sys.exception(), Exception):
        # Called from `finally` on a rank that raised: the others may never reach the barrier.
        return
    if _watcher is not None:
        _watcher.stop()
        _watcher = None
    jax.distributed.shutdown()


def rank() -> int:
    return int(jax.process_index())


def size() -> int:
    return int(jax.process_count())


def process_mesh(axis: str) -> Mesh:
    """A mesh of one device for each process."""
    return Mesh(np.array([jax.local_devices(process)[0] for process in range(size())]), (axis,))


@functools.cache
def _wire() -> tuple[Mesh, Callable[..., jax.Array], Callable[..., jax.Array]]:
    """The processes' mesh, and the two programs that run on it."""
    devices = [jax.local_devices(process) for process in range(size())]
    # On a CPU only programs of several devices queue behind each other. One on a single device
    # could take the thread that a step in flight needs, on one rank only, and both would hang.
    width = min(map(len, devices)) if jax.default_backend() == "cpu" else 1
    mesh = Mesh(np.array([row[:width] for row in devices]), ("rank", "copy"))
    everywhere = NamedSharding(mesh, PartitionSpec())
    gather = jax.jit(lambda rows: rows, out_shardings=everywhere)
    add = jax.jit(lambda rows: rows.sum(0, dtype=rows.dtype), out_shardings=everywhere)
    return mesh, gather, add


def _start_on_wire(program: Callable[..., jax.Array], data: NDArray[np.uint8]) -> jax.Array:
    mesh = _wire()[0]
    # Words, so that XLA's copies do not go byte by byte.
    words = data.view(np.uint32) if len(data) % 4 == 0 else data
    with versions.use_mesh(mesh):
        rows = jax.make_array_from_single_device_arrays(
            (size(), len(words)),
            NamedSharding(mesh, PartitionSpec("rank")),
            [jax.device_put(words[None], device) for device in mesh.local_devices],
        )
        return program(rows).addressable_data(0)


def all_gather_bytes(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(_start_on_wire(_wire()[1], data)).view(np.uint8)


def broadcast_bytes(data: NDArray[np.uint8], root: int) -> NDArray[np.uint8]:
    sent = data if rank() == root else np.zeros_like(data)
    return np.asarray(_start_on_wire(_wire()[2], sent)).view(np.uint8)


def start_max(values: NDArray[np.int32]) -> Callable[[], NDArray[np.int32]]:
    rows = _start_on_wire(_wire()[1], values.view(np.uint8))
    return lambda: np.asarray(rows).view(np.int32).max(0)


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
