"""Conversion and dtypes."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dualutils_numpy import arrays as host
from dualutils_torch import versions

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}


def adopt(name: str, value: Any, like: Tensor | None = None, *, narrow: bool = False) -> Tensor:
    if torch.compiler.is_compiling():
        # The compiler already holds NumPy arrays as tensors, and cannot inspect them.
        tensor = torch.as_tensor(np.asarray(value) if isinstance(value, list) else value)
    else:
        tensor = _from_numpy(host.adopt(name, value))
    if narrow and tensor.dtype == torch.float64:
        tensor = tensor.float()
    if like is None:
        return tensor
    if tensor.ndim == 0 and can_follow(tensor, like) and not torch.compiler.is_compiling():
        # As a kernel's argument it needs no upload, which a CUDA graph could not capture.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=like.device)
    return move(tensor, like)


def _from_numpy(array: NDArray[Any]) -> Tensor:
    if not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    if array.dtype.type.__module__ == "ml_dtypes":
        bits = torch.from_numpy(array.view(np.uint8 if array.itemsize == 1 else np.int16))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def to_dlpack(x: Tensor) -> Tensor | None:
    return x.detach().resolve_conj().resolve_neg().contiguous()


def to_numpy(x: Tensor) -> NDArray[Any]:
    if x.is_floating_point() and x.itemsize < 4 and x.dtype != torch.float16:
        bits = x.detach().view(_INTEGER_OF_SIZE[x.itemsize]).numpy(force=True)
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, str(x.dtype).removeprefix("torch.")))
        return bits.view(dtype)
    return x.numpy(force=True)


def peek(x: Any) -> NDArray[Any] | None:
    if torch.compiler.is_compiling():
        return None
    if not isinstance(x, Tensor):
        return host.peek(x) if not _holds_tensors(x) else None
    try:
        return to_numpy(x) if x.is_cpu else None
    except RuntimeError:  # Tensors inside torch.func transforms have no storage.
        return None


def _holds_tensors(x: Any) -> bool:
    return isinstance(x, (list, tuple)) and any(
        isinstance(item, Tensor) and not item.is_cpu for item in x[:1]
    )


def device(x: Tensor) -> torch.device:
    return x.device


def can_follow(x: Tensor, like: Tensor) -> bool:
    return x.is_cpu and not (like.is_cpu or like.is_meta)


def move(x: Tensor, like: Tensor) -> Tensor:
    # CUDA stages pageable memory before it returns, so this is safe and does not wait.
    return x.to(like.device, non_blocking=like.is_cuda and x.is_cpu and not _is_pinned(x))


def _is_pinned(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.is_pinned()


def kind(x: Tensor) -> Literal["bool", "int", "float", "complex", "other"]:
    dtype = x.dtype
    if dtype.is_floating_point:
        return "float"
    if dtype.is_complex:
        return "complex"
    return "bool" if dtype == torch.bool else "int"


def find_dtype(name: str) -> torch.dtype | None:
    dtype = getattr(torch, name, None)
    return dtype if isinstance(dtype, torch.dtype) else None


def widen(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) or x.is_complex() else x.float()


def as_index(x: Tensor) -> Tensor:
    return x.long()


def copy(x: Tensor) -> Tensor:
    return x.detach().clone()


def can_branch_on(x: Tensor) -> bool:
    """Whether reading the values of `x` in Python is possible and waits for nothing."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and type(x) is Tensor
        and not torch._C._are_functorch_transforms_active()
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        if a.dtype == torch.float32 and _may_round_operands(a):
            # The precision switch is global, so step around it rather than flip it.
            return (a.double() @ b.double()).float()
        return a @ b


def _may_round_operands(x: Tensor) -> bool:
    if not (x.is_cuda or x.is_cpu):
        return False
    return torch.compiler.is_compiling() or versions.matmul_may_round(
        "cuda" if x.is_cuda else "cpu"
    )
