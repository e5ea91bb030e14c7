"""The process group, on torch.distributed. See `dualutils._core.processes` for the hooks."""

import atexit
import contextlib
import glob
import itertools
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from dualutils_numpy import addresses
from dualutils_torch import arrays, versions

_starts = itertools.count()
# Kept for good: if rank 0 closed and reopened one, a faster rank could join the closing one.
_stores: dict[tuple[str, int], Any] = {}


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def discover() -> None:
    """torch has no job without a launcher."""


def start(rank: int, size: int, local_rank: int, url: str, timeout: float) -> None:
    options: dict[str, Any] = {"timeout": timedelta(seconds=timeout)}
    backend = "gloo"
    if torch.cuda.is_available():
        # A scheduler that binds GPUs to each task numbers them from 0.
        options["device_id"] = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(options["device_id"])
        if dist.is_nccl_available():
            # gloo stays beside NCCL, for CPU tensors and the process-level calls.
            backend = "cpu:gloo,cuda:nccl" if _wants_gloo() else "nccl"
    if url.startswith("tcp://"):
        options["store"] = _connect(rank, size, *addresses.split_url(url), options["timeout"])
    else:
        options["init_method"] = url
    try:
        dist.init_process_group(backend, rank=rank, world_size=size, **options)
    except RuntimeError as error:
        if backend == "cpu:gloo,cuda:nccl" and "gloo" in str(error).lower():
            error.add_note("If only NCCL works on this cluster, set DUALUTILS_USE_GLOO=0.")
        raise


def _wants_gloo() -> bool:
    value = os.environ.get("DUALUTILS_USE_GLOO") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"DUALUTILS_USE_GLOO must be 0 or 1, got {value!r}")
    return value == "1"


def _connect(rank: int, size: int, host: str, port: int, timeout: timedelta) -> Any:
    if (host, port) not in _stores:
        _stores[host, port] = _open_store(rank, size, host, port, timeout)
    # The store outlives a group, and its old keys would point a new one at dead sockets.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"dualutils/{attempt}/{next(_starts)}", _stores[host, port])


def _open_store(rank: int, size: int, host: str, port: int, timeout: timedelta) -> Any:
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    loopback, listener = addresses.private_host(host, size), None
    if loopback is not None:
        host = loopback
        if interface := addresses.loopback_interface():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        if serves:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family).detach()
    return versions.tcp_store(host, port, size, serves, timeout, listener)


def stop() -> None:
    _let_gloo_finish()
    dist.destroy_process_group()


@atexit.register
def _let_gloo_finish() -> None:
    """Wait until gloo's threads have let go of their last tensors, for which they need the GIL.

    They do so after the collective has returned, and they outlive `destroy_process_group` while
    anything holds the group. One that is late aborts the process as Python exits, or deadlocks
    with a DDP model that is being freed. torch has no call that joins them, so watch their states.
    """
    quiet_rounds = 0
    while quiet_rounds < 2:  # One thread may wake another that has just been looked at.
        time.sleep(0.001)  # Frees the GIL, so a thread that waited for it now counts as running.
        quiet_rounds += 1
        for status in glob.glob("/proc/self/task/*/stat"):  # noqa: PTH207
            with contextlib.suppress(OSError):  # The thread has ended.
                if b"(pt_gloo_runloop) R" in Path(status).read_bytes():
                    quiet_rounds = 0


def rank() -> int:
    return dist.get_rank()


def size() -> int:
    return dist.get_world_size()


def _to_wire(data: NDArray[Any]) -> Tensor:
    tensor = arrays.adopt("data", data)
    # A group may have only NCCL, which cannot send host memory.
    if "cpu:" in dist.get_backend_config():
        return tensor
    # The current device is GPU 0 on every rank, unless this thread has set it.
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    return tensor.to(bound or torch.accelerator.current_accelerator())


def all_gather_bytes(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    sent = _to_wire(data)
    received = sent.new_empty(size() * len(data))
    versions.all_gather_single(received, sent)
    return arrays.to_numpy(received).reshape(size(), len(data))


def broadcast_bytes(data: NDArray[np.uint8], root: int) -> NDArray[np.uint8]:
    tensor = _to_wire(data)
    dist.broadcast(tensor, root)
    return arrays.to_numpy(tensor)


def start_max(values: NDArray[np.int32]) -> Callable[[], NDArray[np.int32]]:
    tensor = _to_wire(values)
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)

    def result() -> NDArray[np.int32]:
        work.wait()
        return arrays.to_numpy(tensor)

    return result


def is_global(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def assemble(tensors: Sequence[Any]) -> list[Tensor]:
    return [x.detach().full_tensor() for x in tensors]


def export(x: Tensor) -> tuple[NDArray[Any], str | None]:
    return arrays.to_numpy(x), None


def restore(values: NDArray[Any], tag: str | None, like: Tensor | None) -> Tensor:
    return arrays.adopt("the result", values, like)


def restore_rows(rows: NDArray[Any], likes: Sequence[Tensor]) -> list[Tensor]:
    if any(like.device != likes[0].device for like in likes):
        return [restore(np.array(row), None, like) for row, like in zip(rows, likes, strict=True)]
    return [row.clone() for row in restore(rows, None, likes[0])]
