"""What differs between the supported releases of torch."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_backends: Any = torch.backends

# From 2.9. The older switches raise once a program has used these.
_HAS_FP32_PRECISION = hasattr(_backends, "fp32_precision")
_HAS_ALL_GATHER_SINGLE = hasattr(dist, "all_gather_single")
_MAY_FUSE_READS_WITH_WRITES = torch.__version__ < "2.13"
_VMAPS_DTYPE_VIEWS = torch.__version__ >= "2.13"


def can_view_bits() -> bool:
    """Whether `x.view(dtype)` works now. Older releases have no rule for it under vmap."""
    return _VMAPS_DTYPE_VIEWS or not torch._C._are_functorch_transforms_active()


def widens_products(x: Tensor) -> bool:
    """Whether a product of halves on this device can be written in float32, by `out_dtype=`."""
    return x.device.type == "cuda" and torch.version.hip is None and torch.__version__ >= "2.8"


def all_gather_single(joined: Tensor, part: Tensor, group: Any = None) -> None:
    """Fill `joined` with every rank's `part`, end to end."""
    if _HAS_ALL_GATHER_SINGLE:
        dist.all_gather_single(joined, part, group=group)
    else:
        dist.all_gather_into_tensor(joined, part, group=group)


def tcp_store(
    host: str, port: int, size: int, serves: bool, timeout: timedelta, listener: int | None
) -> Any:
    """A `TCPStore`, whose server listens on the socket `listener` if that is given."""
    # The libuv server of older releases refuses a socket that is already open.
    libuv = listener is None or torch.__version__ >= "2.13"
    return dist.TCPStore(
        host, port, size, serves, timeout, master_listen_fd=listener, use_libuv=libuv
    )


def matmul_may_round(device_type: str) -> bool:
    """Whether a float32 product on "cuda" or "cpu" may now use TF32 or bfloat16 inside."""
    if not _HAS_FP32_PRECISION:
        return torch.get_float32_matmul_precision() != "highest"
    library = _backends.cuda if device_type == "cuda" else _backends.mkldnn
    return library.matmul.fp32_precision not in ("ieee", "none")


@contextlib.contextmanager
def ieee_float32(device_type: str) -> Iterator[None]:
    """A block whose float32 products and convolutions use neither TF32 nor bfloat16 inside.

    Afterwards every switch is as it was, and one that followed its parent still does.
    """
    with contextlib.ExitStack() as stack:
        if _HAS_FP32_PRECISION:
            # A switch reads as its parent until it is set, and cannot always be unset. With the
            # parents changed first, only one that the program has set still differs.
            cuda = [_backends.cudnn, _backends.cudnn.conv, _backends.cuda.matmul]
            cpu = [_backends.mkldnn.conv, _backends.mkldnn.matmul]
            for switch in [_backends, *(cuda if device_type == "cuda" else cpu)]:
                if switch.fp32_precision != "ieee":
                    stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                    switch.fp32_precision = "ieee"
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            stack.callback(setattr, _backends.cudnn, "allow_tf32", _backends.cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            _backends.cudnn.allow_tf32 = False
        yield


def write_back(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """`table[ids] = rows` for a vector, where `rows` were computed from `table[ids]`.

    Inductor in torch 2.7 fuses the read with the write, so a repeated id reads its own new value.
    `as_strided` makes it store the rows, and a sum over them makes it finish them first.
    """
    if _MAY_FUSE_READS_WITH_WRITES and torch.compiler.is_compiling():
        rows = rows.as_strided(rows.shape, (1,))
        ids = torch.where(rows.isnan().sum() > rows.numel(), 0, ids)
    return table.index_put_((ids,), rows)
