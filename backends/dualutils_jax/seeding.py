"""JAX has no global generator, only a switch. See `dualutils.run._seeding.Seeding`."""

import os
import warnings
from typing import Any

import jax

from dualutils_jax import versions

_FLAG = "--xla_gpu_deterministic_ops"


def seed(value: int) -> None:
    """Randomness comes from explicit keys."""


def make_deterministic() -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    if _FLAG in flags:
        return
    os.environ["XLA_FLAGS"] = f"{flags} {_FLAG}=true".strip()
    if versions.has_started() and jax.default_backend() == "gpu":
        warnings.warn(
            "JAX has already read XLA_FLAGS, so deterministic=True does not reach it. "
            "Call seed_everything before the first JAX operation",
            stacklevel=3,
        )


def loader_seed() -> None:
    return None


def get_state() -> None:
    return None


def set_state(state: Any) -> None:
    """Keys are saved with the model."""
