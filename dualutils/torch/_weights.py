"""Finding a model's parameters and buffers, through wrappers, and noticing when they change."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm

import dualutils_torch as backend
from dualutils._core import validation
from dualutils.torch._stateful import StatefulModule
from dualutils_torch import storage

_WRAPPED_IN = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass(eq=False)  # torch 2.7 cannot compile a property of a NamedTuple.
class Slot:
    """Where a tensor sits in its module."""

    owner: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_parameter(self) -> bool:
        return self.key in self.owner._parameters

    @property
    def is_saved(self) -> bool:
        return self.key not in self.owner._non_persistent_buffers_set

    @property
    def is_read_only(self) -> bool:
        """Whether this is a buffer that is expanded, or was made in inference mode."""
        x = self.tensor
        if self.is_parameter or torch.compiler.is_compiling() or x.layout != torch.strided:
            return False
        return x.is_inference() or any(n > 1 and not x.stride(i) for i, n in enumerate(x.shape))

    @property
    def has_a_mean(self) -> bool:
        """Whether averaging this buffer makes sense."""
        # Spectral norm's unit vectors flip their signs, so their mean shrinks to nothing.
        hooks = [h for h in self.owner._forward_pre_hooks.values() if isinstance(h, SpectralNorm)]
        if isinstance(self.owner, parametrizations._SpectralNorm) or any(
            self.key in (f"{hook.name}_u", f"{hook.name}_v") for hook in hooks
        ):
            return False
        # Nor has a mask of -inf, or a graph's sparse matrix.
        x = self.tensor
        return x.layout == torch.strided and (x.is_meta or bool(x.isfinite().all()))

    @property
    def is_statistic(self) -> bool:
        """Whether this buffer is a norm's running statistic, like Flax's `BatchStat`."""
        is_ours = isinstance(self.owner, StatefulModule)
        return self.key.startswith(("running_", "moving_")) and self.is_saved and not is_ours


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP, DataParallel, `torch.compile` and activation checkpointing."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrap(model.module)
    for name in _WRAPPED_IN:
        if name in model._modules:
            return unwrap(getattr(model, name))
    return model


def named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module, once for each of its names, with no wrapper in any name."""
    model = unwrap(model)
    yield prefix, model
    for name, child in model._modules.items():
        if child is not None:
            yield from named_modules(child, f"{prefix}{name}.")


def slots(model: nn.Module) -> dict[str, Slot]:
    """Parameters and buffers by name. A tied tensor appears under each of its names."""
    return {
        prefix + key: Slot(module, key, tensor)
        for prefix, module in named_modules(model)
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]
        if tensor is not None
    }


@torch.no_grad()
def write(values: list[tuple[Slot, Tensor]]) -> None:
    """Give each slot its value: in place, unless it is a buffer that cannot take it."""
    for slot, value in values:
        tensor = slot.tensor
        if not slot.is_read_only and tensor.shape == value.shape:
            tensor.copy_(value)
        elif value is not tensor:
            tensor = value.to(tensor, copy=True)
        if not slot.is_parameter:
            slot.owner._buffers[slot.key] = tensor  # A forward pass may have replaced it.
    torch.clear_autocast_cache()


def require_values(model: nn.Module) -> None:
    """Refuse a model whose weights cannot be read by name."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules():
        is_wrapper = fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)
        # A trainer may show only the module inside the wrapper.
        is_flattened = any(hasattr(x, "_fsdp_flattened") for x in module.parameters(recurse=False))
        if is_wrapper or is_flattened or hasattr(module, "_flat_param"):
            raise TypeError(
                "model uses FullyShardedDataParallel (FSDP1), which flattens its weights and is "
                "not supported; shard it with torch.distributed.fsdp.fully_shard (FSDP2)"
            )
    for name, slot in slots(model).items():
        if nn.parameter.is_lazy(slot.tensor) or slot.tensor.is_meta:
            raise ValueError(f"model's {name} has no values yet; initialise the model first")


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_dtensor(x: Any) -> bool:
    return hasattr(x, "device_mesh")


def shard_like(x: Tensor, like: Tensor) -> Tensor:
    """Cut a whole tensor, such as one from a file, into the shards of a DTensor."""
    if is_dtensor(like) and not is_dtensor(x):
        return storage.place(backend.to_numpy(x), like)
    return x


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 may still show gathered weights. Dropping them is local."""
    for _, module in named_modules(model):
        if is_sharded(module):
            module.reshard()  # type: ignore[operator]


class Watch:
    """Tells, far faster than a new walk, whether models still hold the same tensors."""

    def __init__(self, *models: nn.Module) -> None:
        modules = [module for model in models for module in model.modules()]
        tables: list[dict[str, Any]] = [
            table for m in modules for table in (m._parameters, m._buffers, m._modules)
        ]
        self._empty = [table for table in tables if not table]
        self._views = [table.values() for table in tables if table]
        self._members = list(itertools.chain.from_iterable(self._views))

    def unchanged(self) -> bool:
        members = list(itertools.chain.from_iterable(self._views))
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and not any(self._empty)
        )


def set_requires_grad(modules: nn.Module | Iterable[nn.Module | None] | None, flag: bool) -> None:
    """Freeze or unfreeze one module or several. Integer parameters are skipped.

    Args:
        modules: A module, or an iterable of them. None is skipped.
        flag: True to train their parameters, False to freeze them.

    >>> layer = nn.Linear(2, 2)
    >>> set_requires_grad([layer, None], False)
    >>> layer.weight.requires_grad
    False
    """
    flag = validation.flag("flag", flag)
    several = isinstance(modules, Iterable) and not isinstance(modules, nn.Module)
    chosen: list[Any] = list(modules) if several else [modules]  # type: ignore[arg-type]
    chosen = [module for module in chosen if module is not None]
    for module in chosen:
        validation.require_type("modules", module, nn.Module)
    for module in chosen:
        for parameter in module.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                parameter.requires_grad_(flag)
