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
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        model_of = getattr(torch.get_device_module(accelerator), "get_device_name", None)
        for index in range(torch.accelerator.device_count()):
            name = model_of(index) if model_of else accelerator.type
            found.setdefault(name, torch.device(accelerator.type, index))
    return {name: torch.zeros((), dtype=torch.float32, device=d) for name, d in found.items()}


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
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
    return torch.compile(fresh, fullgraph=True, dynamic=False, backend="aot_eager")


def gradients(objective: Callable[..., Tensor], arrays: Sequence[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in arrays]
    with torch.enable_grad():
        # Clones, because the function may write to its arguments and a leaf forbids that.
        result = objective(*[x.clone() for x in inputs])
    if not result.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return list(torch.autograd.grad(result, inputs, materialize_grads=True))
