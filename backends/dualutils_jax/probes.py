"""Hooks for monitoring and the parity tools; `dualutils._core.probes.Probes` documents them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from dualutils_jax import versions
from dualutils_jax.arrays import is_traced, kind

COMPILER = "jax.jit"

_copy = jax.jit(lambda x: x.copy())


class _Reading:
    def __init__(self, x: jax.Array) -> None:
        if x.size != 1 or kind(x) in ("complex", "other"):
            raise ValueError("not one real number")
        # The next step may donate `x`.
        self._value = _copy(x)
        self._value.copy_to_host_async()

    def ready(self) -> bool:
        return bool(self._value.is_ready())

    def result(self) -> float:
        return float(np.asarray(self._value).item())


def read_scalar(x: Any) -> float | _Reading:
    if is_traced(x):
        raise TypeError("it is being traced; return it from the jitted function first")
    if not x.is_fully_addressable and x.is_fully_replicated:
        x = x.addressable_data(0)  # Work on the whole array would need the other processes.
    return float(np.asarray(x).item()) if x.is_ready() else _Reading(x)


def peak_memory() -> int | None:
    if not versions.has_started():
        return None
    statistics = [device.memory_stats() or {} for device in jax.local_devices()]
    return max(
        (s["peak_bytes_in_use"] for s in statistics if "peak_bytes_in_use" in s), default=None
    )


def devices() -> dict[str, jax.Array]:
    try:
        hosts = jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        hosts = []
    found: dict[str, Any] = {}
    for device in [*hosts, *jax.local_devices()]:
        found.setdefault(device.device_kind, device)
    return {name: jax.device_put(np.zeros((), np.float32), d) for name, d in found.items()}


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)

        def program(arrays: list[jax.Array | None]) -> Any:
            merged = [leaf if x is None else x for leaf, x in zip(leaves, arrays, strict=True)]
            return function(*jax.tree.unflatten(structure, merged))

        return jax.jit(program)([x if isinstance(x, jax.Array) else None for x in leaves])

    return call


def gradients(objective: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    found: list[jax.Array] = jax.grad(lambda inputs: objective(*inputs))(list(arrays))
    return found
