"""What the torch-only functions of several modules share. torch is imported on first use."""

import os
from typing import Any

import dualutils as du
from dualutils._core.backends import load_backend
from dualutils._core.files import as_path, atomic_write


def import_torch() -> Any:
    load_backend("torch")  # Without torch, this names the extra to install.
    import torch

    return torch


def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """`torch.save`, but a path keeps its old file until the new one is whole."""
    torch = import_torch()
    if isinstance(f, (str, os.PathLike)):
        with atomic_write(as_path("the path", f)) as file:
            torch.save(obj, file, *args, **kwargs)
    else:
        torch.save(obj, f, *args, **kwargs)


def seed(value: int) -> None:
    cudnn = import_torch().backends.cudnn
    du.run.seed_everything(value)
    # Not `deterministic=True`, under which operations that these scripts use would raise.
    cudnn.deterministic, cudnn.benchmark = True, False


def set_requires_grad(modules: Any, flag: bool) -> None:
    from dualutils.torch import _weights

    _weights.set_requires_grad(modules, bool(flag))


def unwrap(model: Any) -> Any:
    from dualutils.torch import _weights

    return _weights.unwrap(model)


def parameters(model: Any) -> dict[str, Any]:
    """By names with no wrapper in them. A tied parameter is there under each of its names."""
    from dualutils.torch import _weights

    return {name: slot.tensor for name, slot in _weights.slots(model).items() if slot.is_parameter}
