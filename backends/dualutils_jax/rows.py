"""Reading and writing by index; `dualutils._core.protocol.rows` has the hooks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualutils_jax.arrays import as_index
from dualutils_jax.versions import varying_like

__all__ = [
    "add_product",
    "add_rows",
    "constant",
    "find_bins",
    "last_positions",
    "sum_rows",
    "take_along",
    "take_per_sample",
    "take_rows",
]

_FEW_COMPARISONS = 2**19


def take_along(x: Array, ids: Array) -> Array:
    return jnp.take_along_axis(x, ids, axis=-1, mode="promise_in_bounds")


def take_rows(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="promise_in_bounds")


def add_rows(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].add(rows.astype(table.dtype), mode="promise_in_bounds")


def sum_rows(rows: Array, ids: Array, size: int) -> Array:
    table = jnp.zeros((size, *rows.shape[1:]), rows.dtype)
    # Or XLA would add the rows one by one to whatever these sums are added to, and lose digits.
    sums: Array = jax.lax.optimization_barrier(table.at[ids].add(rows, mode="drop"))
    return sums


def take_per_sample(x: Array, ids: Array) -> Array:
    # With the batch as a batching axis of the gather, a sharded batch needs no communication.
    return jax.vmap(take_rows)(x, ids)


def constant(values: tuple[float, ...], like: Array, copies: dict[Any, Array]) -> Array:
    # Formulas are compiled, and a program carries its own constants.
    return jnp.asarray(values, jnp.float32)


def find_bins(edges: Array, x: Array) -> Array:
    edges = varying_like(edges, x)
    if edges.size * x.size <= _FEW_COMPARISONS:
        return as_index(jnp.searchsorted(edges, x, side="right", method="compare_all"))
    # Or XLA would run the first step of every label's search at compile time, which takes seconds.
    edges = jax.lax.optimization_barrier(edges)
    # XLA fuses this bisection into one pass. That of searchsorted stores arrays at every step.
    passed = jnp.zeros_like(x, jnp.uint32)
    for bit in reversed(range(edges.size.bit_length())):
        further = jnp.minimum(passed + 2**bit, edges.size)
        passed = jnp.where(x < take_rows(edges, further - 1), passed, further)
    return as_index(passed.astype(jnp.int32))


def last_positions(ids: Array, size: int) -> Array:
    positions = jnp.arange(ids.shape[0], dtype=ids.dtype)
    return jnp.zeros(size, ids.dtype).at[ids].max(positions, mode="promise_in_bounds")


def add_product(total: Array, x: Array, y: Array) -> Array:
    return total + x * y
