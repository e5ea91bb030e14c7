"""Reading and writing single weights of either framework, without importing one."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from dualutils._core.backends import backend_of, framework_of, load_backend, load_hooks
from dualutils._core.transfers import transfer_of
from dualutils.port._views import Shape, Values

_WRAPPER = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module)\.")


class Deferred:
    """An array that is in a file, or yet to be made."""

    def __init__(self, shape: Shape, dtype: Any, read: Callable[[], Any]) -> None:
        self.shape, self.dtype, self.read = shape, dtype, read


def is_torch_module(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.nn.Module)


def is_nnx_module(x: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Module)


def unwrap(model: Any) -> Any:
    return load_hooks("torch", "objects").unwrap(model)


def plain_name(name: str) -> str:
    """A torch name without what `torch.compile` and activation checkpointing add to it."""
    return _WRAPPER.sub("", name)


def torch_tensors(model: Any) -> dict[str, Any]:
    """Parameters and buffers by name. A tied tensor appears under each of its names."""
    model, fsdp = unwrap(model), sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            module.reshard()  # After a forward pass it may still show gathered copies.
    kinds = model.named_parameters, model.named_buffers
    return {plain_name(name): x for named in kinds for name, x in named(remove_duplicate=False)}


def whole(x: Any) -> Any:
    """All of an array that may be spread over processes. That is collective."""
    transfer = transfer_of(x)
    return transfer.assemble([x])[0] if transfer.is_global(x) else x


def read(x: Any) -> Values:
    """An array on the host, without a copy where it is there already."""
    if isinstance(x, Deferred):
        return np.asarray(x.read())
    if framework_of(x) == "jax" and [device.platform for device in x.devices()] != ["cpu"]:
        x = x.copy()  # JAX would keep the host's copy for as long as the weight lives.
    return backend_of(x).to_numpy(whole(x))


def dtype_of(x: Any) -> np.dtype[Any] | None:
    """The NumPy dtype of a floating-point array, even an abstract one; None for anything else."""
    return _float_dtype(getattr(x, "dtype", None))


@functools.cache
def _float_dtype(dtype: Any) -> np.dtype[Any] | None:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name)) if "float" in name else None


def is_host_memory(x: Any) -> bool:
    """Whether `read` gives a torch tensor's own memory, as one contiguous array."""
    return type(x).__name__ in ("Tensor", "Parameter") and bool(x.is_cpu and x.is_contiguous())


def is_abstract(x: Any) -> bool:
    return getattr(x, "is_meta", False) or type(x).__name__ == "ShapeDtypeStruct"


def place_like(value: Values, like: Any) -> Any:
    """`value`, which nothing else holds, as an array of the kind, device and sharding of `like`."""
    if framework_of(like) == "torch":
        tensor = load_backend("torch").adopt("weight", value)
        if not hasattr(like, "device_mesh"):
            return tensor if like.is_meta else tensor.to(like.device)
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    if not hasattr(like, "sharding"):
        return value
    import jax

    sharding = like.sharding if getattr(like, "committed", True) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        assert sharding is not None
        sharding = None if sharding.mesh.empty else sharding.spec  # The mesh that is now set.
    if sharding is not None and not getattr(sharding, "is_fully_addressable", True):
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
    # Waiting keeps the host from running several weights ahead of the devices.
    return jax.device_put(value, sharding).block_until_ready()
