"""Hooks for monitoring and the parity tools; `dualutils._core.probes.Probes` documents them."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

COMPILER = "torch.compile"


class _Reading:
    def __init__(self, x: Tensor) -> None:
        if x.numel() != 1 or x.is_complex():
            raise ValueError("not one real number")
        self._arrival = None
        if x.is_cuda:
            self._value = x.detach().to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(x.device).record_event()
        else:  # Without an event to ask, the copy stays on its device until it is read.
            self._value = x.detach().clone()

    def ready(self) -> bool:
        return self._arrival is not None and bool(self._arrival.query())

    def result(self) -> float:
        if self._arrival is not None:
            self._arrival.synchronize()
        return float(self._value.item())


def read_scalar(x: Tensor) -> float | _Reading:
    return float(x.item()) if x.is_cpu else _Reading(x)


def peak_memory() -> int | None:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


def devices() -> dict[str, Tensor]:
    found = {"cpu": torch.device("cpu")}
    if (own := own_device()).type != "cpu":
        # This process's own comes first, so that the ranks of a job each check theirs.
        for index in [own.index, *range(torch.accelerator.device_count())]:
            device = torch.device(own.type, index)
            found.setdefault(model_of(device), device)
    return {name: torch.zeros((), dtype=torch.float32, device=d) for name, d in found.items()}


def own_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def model_of(device: torch.device) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(name_of(device.index)) if name_of else device.type


def jit(function: Callable[..., Any], compiler: str = "aot_eager") -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        return function(*arguments)

    # The compiler caps its compilations for each code object, so every function gets its own.
    # A plain function is copied, not wrapped: one from `exec` or a doctest cannot be inlined.
    f = function if isinstance(function, types.FunctionType) else call
    fresh = types.FunctionType(
        f.__code__.replace(), f.__globals__, None, f.__defaults__, f.__closure__
    )
    fresh.__kwdefaults__ = f.__kwdefaults__
    # aot_eager traces both passes as inductor does, and needs no C++ compiler.
    return torch.compile(fresh, fullgraph=True, dynamic=False, backend=compiler)


def gradients(objective: Callable[..., Tensor], arrays: Sequence[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in arrays]
    with torch.enable_grad():
        # Clones, because the function may write to its arguments and a leaf forbids that.
        result = objective(*[x.clone() for x in inputs])
    if not result.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return list(torch.autograd.grad(result, inputs, materialize_grads=True))
