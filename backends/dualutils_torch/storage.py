"""Tensors and DTensors to and from a checkpoint. See `dualutils._core.storage.Storage`."""

import functools
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dualutils_numpy import arrays as host
from dualutils_torch import arrays


def _is_distributed(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def describe(x: Tensor) -> tuple[np.dtype[Any], tuple[int, ...], None]:
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("only dense tensors can be stored; use to_dense() or unbind()")
    dtype = _shared_dtype(str(x.dtype).removeprefix("torch."))
    if dtype is None:
        raise TypeError(f"NumPy has no {x.dtype}; store a view of it as integers")
    return dtype, tuple(x.shape), None


@functools.lru_cache
def _shared_dtype(name: str) -> np.dtype[Any] | None:
    """The NumPy dtype of this name, if arrays of it convert to tensors and back."""
    ours, theirs = arrays.find_dtype(name), host.find_dtype(name)
    if ours is None or theirs is None:
        return None
    # Beyond NumPy's own types, only the floats do: not int4, nor complex32.
    return theirs if theirs.type.__module__ == "numpy" or ours.is_floating_point else None


def is_readable(x: Any) -> bool:
    if x.is_meta or torch.nn.parameter.is_lazy(x):
        return False
    local = x.detach().to_local() if _is_distributed(x) else x
    if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        try:  # Only trying tells whether such a subclass gives up its values.
            arrays.to_numpy(local)
        except (AssertionError, NotImplementedError, RuntimeError, TypeError) as error:
            raise TypeError(
                f"it is a {type(local).__name__}, a tensor subclass with no plain values. Save "
                "the tensors inside it, or convert it first, for example with dequantize()"
            ) from error
    return True


def is_local(x: Any) -> bool:
    if not _is_distributed(x) or x.device_mesh.size() == 1:
        return True
    return all(placement.is_replicate() for placement in x.placements)


def fetch(x: Any) -> NDArray[Any]:
    if _is_distributed(x):
        x = x.detach().to_local() if is_local(x) else x.detach().full_tensor()
    return arrays.to_numpy(x)


def fetch_is_view(x: Tensor) -> bool:
    return x.is_cpu


def wrap_on_host(values: NDArray[Any], key_impl: str | None) -> Any:
    return values if _shared_dtype(values.dtype.name) is None else arrays.adopt("the array", values)


def place(values: NDArray[Any], like: Any) -> Tensor:
    tensor = arrays.adopt("the array", values)
    if _is_distributed(like):
        from torch.distributed.tensor import distribute_tensor

        # Every process has read the whole array, so each cuts out its own part.
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor if like.is_meta else tensor.to(like.device)


def spell_constant(value: Any) -> tuple[str, str] | None:
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    return ("device", str(value)) if isinstance(value, torch.device) else None


def find_constant(kind: str, text: str) -> Any:
    if kind == "dtype":
        return arrays.find_dtype(text)
    try:
        return torch.device(text) if kind == "device" else None
    except RuntimeError:  # A device type whose plug-in is absent.
        return None
