"""Hooks for monitoring and the parity tools; `dualutils._core.probes.Probes` documents them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

COMPILER = None


def read_scalar(x: Any) -> float:
    return float(+x.item())  # The sign refuses text, which `float` would parse.


def peak_memory() -> None:
    return None


def devices() -> dict[str, NDArray[Any]]:
    return {"cpu": np.zeros((), np.float32)}


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def gradients(objective: Callable[..., Any], arrays: Sequence[Any]) -> list[Any]:
    raise TypeError("NumPy has no gradients; use torch or JAX")
