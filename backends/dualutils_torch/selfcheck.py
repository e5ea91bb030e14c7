"""Hooks for `dualutils check`; `dualutils._core.probes.SelfCheck` documents them."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dualutils_torch import probes
from dualutils_torch.logits import SWITCH

ADAPTERS = "torch"


def is_accelerator(like: Tensor) -> bool:
    return not like.is_cpu


def own_device() -> tuple[str, Tensor]:
    device = probes.own_device()
    return probes.model_of(device), torch.zeros((), dtype=torch.float32, device=device)


def compile_for(function: Callable[..., Any], like: Tensor) -> Callable[..., Any]:
    # On CUDA, with the kernels that a user's torch.compile would generate.
    return probes.jit(function, "inductor" if like.device.type == "cuda" else "aot_eager")


compile_with_modules = compile_for


def new_model(weight: Tensor) -> nn.Module:
    model = nn.Module()
    model.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return model


def move_module(module: nn.Module, like: Tensor) -> nn.Module:
    return module.to(like.device)


def over_processes(function: Callable[..., Any], axis: str, shared: Any, batch: Any) -> Any:
    return function(shared, batch)


def paths(like: Tensor) -> dict[str, Any]:
    if not like.is_cuda and "TRITON_INTERPRET" not in os.environ:
        return {}
    from dualutils_torch import kernels

    if kernels.find_obstacle(like.device.type, like.device.index):
        return {}
    return {"Triton": partial(_switched, "1"), "torch, no Triton": partial(_switched, "0")}


@contextlib.contextmanager
def _switched(value: str) -> Iterator[None]:
    previous, os.environ[SWITCH] = os.environ.get(SWITCH, ""), value
    try:
        yield
    finally:
        os.environ[SWITCH] = previous


def can_capture(like: Tensor) -> bool:
    return like.is_cuda


def capture(step: Callable[[], Any], warm_up: Callable[[], Any], like: Tensor) -> Callable[[], Any]:
    with torch.cuda.device(like.device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # The arguments were written on another stream.
        torch.cuda.synchronize()
        # This block also restores the stream, which a capture that fails does not.
        with torch.cuda.stream(stream):
            warm_up()
            # A wait during capture can spoil later captures, so look for one beforehand.
            with _refusing_to_wait():
                warm_up()
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = step()
        torch.cuda.synchronize()

    def replay() -> Any:
        with torch.cuda.device(like.device):
            graph.replay()
            torch.cuda.synchronize()
        return result

    return replay


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)
