"""Moving a whole model's averages at once; `dualutils._core.protocol.averaging` has the hooks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualutils_jax.arrays import copy, kind, peek
from dualutils_jax.transforms import jit_donating, stop_gradient

__all__ = ["blend", "counter", "read_counter"]

# XLA's compile time outgrows the number of arrays in a program. Batches of like shapes also let
# a model's repeated layers share one program.
_ARRAYS_PER_PROGRAM = 64


def counter(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.int32)


def read_counter(counter: Array, like: Any) -> int | None:
    value = peek(counter)
    return None if value is None else int(value)


def _blend(averages: list[Array], targets: list[Array], weight: Any, due: Any) -> list[Array]:
    def move(average: Array, target: Array) -> Array:
        if kind(average) != "other":
            target = stop_gradient(target).astype(average.dtype)
        if kind(average) in ("float", "complex"):
            moved = average + jnp.asarray(weight, average.dtype) * (target - average)
            target = jnp.where(weight == 1, target, jnp.where(jnp.isinf(average), average, moved))
        # Not `cond`: on a GPU the host would wait for its predicate.
        return copy(target) if due is None else jnp.where(due, target, average)

    return [move(*pair) for pair in zip(averages, targets, strict=True)]


_blend_keeping = jit_donating(_blend, None)
_blend_donating = jit_donating(_blend, 0, keep_unused=True)


def blend(
    averages: Sequence[Array], targets: Sequence[Array], weight: Any, due: Any, donate: bool
) -> list[Array]:
    results = list(averages)
    if due is False and donate:
        return results
    compiled = _blend_donating if donate else _blend_keeping
    order = sorted(range(len(results)), key=lambda i: results[i].shape)
    for start in range(0, len(order), _ARRAYS_PER_PROGRAM):
        batch = order[start : start + _ARRAYS_PER_PROGRAM]
        pairs = [averages[i] for i in batch], [targets[i] for i in batch]
        moved = compiled(*pairs, weight, None if due is True else due)
        for i, average in zip(batch, moved, strict=True):
            results[i] = average
    return results
