"""Moving a whole model's averages at once; `dualutils._core.protocol.averaging` has the hooks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dualutils_jax.arrays import copy, kind
from dualutils_jax.transforms import jit_donating, stop_gradient

__all__ = ["blend", "counter"]


def counter(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.int32)


def _blend(averages: list[Array], targets: list[Array], weight: Any, due: Any) -> list[Array]:
    def move(average: Array, target: Array) -> Array:
        if kind(average) == "other":
            return copy(target)
        target = stop_gradient(target).astype(average.dtype)
        if weight is not None and kind(average) in ("float", "complex"):
            return average + jnp.asarray(weight, average.dtype) * (target - average)
        return copy(target)

    def move_all() -> list[Array]:
        return [move(*pair) for pair in zip(averages, targets, strict=True)]

    if due is None:
        return move_all()
    if any(jax.typeof(x).manual_axis_type.varying for x in targets):
        # Under shard_map a replicated average may start to vary, which `cond` would refuse.
        return [jnp.where(due, *pair) for pair in zip(move_all(), averages, strict=True)]
    moved: list[Array] = lax.cond(due, move_all, lambda: averages)
    return moved


_blend_keeping = jit_donating(_blend, None)


_blend_donating = jit_donating(_blend, 0, keep_unused=True)


def blend(
    averages: Sequence[Array], targets: Sequence[Array], weight: Any, due: Any, donate: bool
) -> list[Array]:
    compiled = _blend_donating if donate else _blend_keeping
    results: list[Array] = compiled(list(averages), list(targets), weight, due)
    return results
