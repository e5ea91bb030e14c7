"""Triton kernels, as operators of `torch.ops.dualutils`. Triton is imported on first use."""

import functools
import importlib

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def find_obstacle(device_type: str, index: int | None) -> str:
    """Why the kernels cannot run on this device, or "" once they are ready to."""
    return _find_obstacle(device_type, index)


@functools.cache
def _find_obstacle(device_type: str, index: int | None) -> str:
    try:
        operators = importlib.import_module("dualutils_torch.kernels.operators")
    except ImportError as error:
        return f"Triton cannot be imported: {error}"
    if operators.IS_INTERPRETED:
        # Older interpreters let a NaN through a maximum, as compiled code never does.
        return (
            "" if operators.VERSION >= (3, 7) else "the interpreter must be of Triton 3.7 or later"
        )
    if device_type != "cuda":
        return f"logits is on the {device_type}, where they run only with TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(index) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or later"
    try:
        operators.start_driver()
    except Exception as error:  # Most often there is no C compiler, or no Python.h.
        return f"Triton cannot start: {error}"
    return ""
