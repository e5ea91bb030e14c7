"""Training utilities with one API, and the same numbers, for PyTorch and JAX."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from dualutils._core.arrays import asarray, convert, namespace, scale_gradient, to_numpy
from dualutils._core.backends import get_backend, set_backend, use_backend

__version__ = "0.3.0"

# Pickles name the module that defined a function or class, so its old names stay importable.
_sys.modules["dualutils._arrays"] = _sys.modules["dualutils._dispatch"] = _sys.modules[__name__]

_TOPICS = (
    "checkpoint",
    "curriculum",
    "distributed",
    "ema",
    "generative",
    "imbalance",
    "logits",
    "metrics",
    "monitor",
    "plot",
    "port",
    "run",
    "testing",
    "tokens",
)
_ADAPTERS = ("compat", "flax", "lightning", "torch", "transformers")

__all__ = [
    "asarray",
    "checkpoint",
    "convert",
    "curriculum",
    "distributed",
    "ema",
    "generative",
    "get_backend",
    "imbalance",
    "logits",
    "metrics",
    "monitor",
    "namespace",
    "plot",
    "port",
    "run",
    "scale_gradient",
    "set_backend",
    "testing",
    "to_numpy",
    "tokens",
    "use_backend",
]

if _typing.TYPE_CHECKING:
    from dualutils import (
        checkpoint,
        curriculum,
        distributed,
        ema,
        generative,
        imbalance,
        logits,
        metrics,
        monitor,
        plot,
        port,
        run,
        testing,
        tokens,
    )
else:

    def __getattr__(name: str) -> object:
        # Topics load on first use, so that importing the package costs little more than NumPy.
        if name in _TOPICS:
            return _importlib.import_module(f"{__name__}.{name}")
        hint = f"; write `import {__name__}.{name}`" if name in _ADAPTERS else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
