"""Models whose `train` and `eval` do more than set a flag: they cache, or fold adapters in."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dualutils.torch import _cloning

Modes = list[tuple[nn.Module, bool]]


def reactive_modules(model: nn.Module) -> list[nn.Module]:
    """Those with a `train` or an `eval` of their own."""
    plain = nn.Module.train, nn.Module.eval
    return [m for m in model.modules() if (type(m).train, type(m).eval) != plain]


def modes_of(model: nn.Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


def set_modes(modes: Modes) -> None:
    for module, training in modes:  # A parent comes first, and sets its children too.
        if module.training != training:
            module.train() if training else module.eval()


@contextlib.contextmanager
def training(model: nn.Module) -> Iterator[None]:
    """Change weights in here, so that what evaluation derives from them is derived again."""
    modes = modes_of(model) if reactive_modules(model) else []
    if modes:
        model.train()
    try:
        yield
    finally:
        set_modes(modes)


def holds_a_cache(module: nn.Module) -> bool:
    """Whether it has a tensor outside its parameters and buffers, alone or in a dict."""
    values = [x for name, x in vars(module).items() if name not in ("_parameters", "_buffers")]
    firsts = [next(iter(x.values()), None) if type(x) is dict else x for x in values]
    return any(type(x) is Tensor for x in firsts)


def folds(model: nn.Module) -> bool:
    """Whether a change of mode writes to weights. It is tried on a copy that takes no memory."""
    if not reactive_modules(model):
        return False
    with torch.inference_mode(False), torch.no_grad():
        ones: dict[int, Tensor] = {
            id(x): nn.Parameter(
                torch.ones((), dtype=x.dtype, device=x.device).expand(x.shape), False
            )
            for x in model.parameters()
        }
        trial, _ = _cloning.clone_or_skeleton(model, ones)
        before = [x.data_ptr() for x in trial.parameters()]
        try:
            trial.train()
            trial.eval()
        except RuntimeError:  # An expanded tensor cannot be written to.
            return True
    return before != [x.data_ptr() for x in trial.parameters()] or any(
        x.numel() == 1 and not x.is_meta and x.item() != 1 for x in trial.parameters()
    )
