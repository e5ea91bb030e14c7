"""Per-sample tables; `dualutils._core.protocol.tables` has the hooks."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from dualutils_jax.rows import take_rows

__all__ = ["descend_rows", "host_views", "max_rows", "outlive", "review_epoch"]


def host_views(values: list[Any]) -> None:
    return None


def outlive(rows: Any) -> Any:
    return rows


def review_epoch(tables: Any, numbers: Any) -> bool:
    return False


def max_rows(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].max(rows, mode="promise_in_bounds")


def descend_rows(
    tables: tuple[Array, Array],
    ids: Array,
    current: Array,
    gradient: Array,
    lr: Any,
    momentum: float,
    bounds: tuple[float, float] | None,
) -> tuple[Array, Array]:
    values, velocity = tables
    targets = jnp.where(jnp.isfinite(gradient), ids, values.shape[0])  # Past the end is dropped.
    velocity = velocity.at[targets].set(momentum * take_rows(velocity, ids), mode="drop")
    velocity = velocity.at[targets].add(gradient.astype(velocity.dtype), mode="drop")
    new = current - lr * take_rows(velocity, ids)
    new = new if bounds is None else new.clip(*bounds)
    return values.at[targets].set(new.astype(values.dtype), mode="drop"), velocity
