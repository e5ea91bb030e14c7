"""JAX has no global generator, only a switch. See `dualutils.run._seeding.Seeding`."""

import os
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
    if versions.has_started() and jax.default_backend() == "gpu":
        raise RuntimeError(
            "JAX has already read XLA_FLAGS, so deterministic=True cannot reach it. "
            "Call seed_everything before the first JAX operation"
        )
    os.environ["XLA_FLAGS"] = f"{flags} {_FLAG}=true".strip()


def loader_seed() -> None:
    return None


def get_state() -> None:
    return None


def set_state(state: Any) -> None:
    """Keys are saved with the model."""
