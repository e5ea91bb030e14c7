"""Finding a model's parameters and buffers, through wrappers, and noticing when they change."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from dualutils._core import validation

_WRAPPED_IN = ("_orig_mod", "_checkpoint_wrapped_module")


class Slot(NamedTuple):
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


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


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
    """Freeze or unfreeze one module or several. None is skipped, as are integer parameters.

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
