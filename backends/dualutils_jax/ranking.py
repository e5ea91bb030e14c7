"""Ordering the entries of a row; `dualutils._core.protocol.ranking` has the hooks."""

import jax.numpy as jnp
from jax import Array, lax

from dualutils_jax.arrays import as_index, kind, widen
from dualutils_jax.transforms import stop_gradient

__all__ = ["top_indices"]


def top_indices(x: Array, k: int) -> Array:
    x = stop_gradient(x)
    if kind(x) == "float":
        # top_k uses the total order, in which a NaN with its sign set is below everything.
        x = widen(x)
        x = jnp.where(jnp.isnan(x), -jnp.nan, jnp.where(x == 0, 0.0, x))
    elif kind(x) == "bool":
        x = as_index(x)
    # Without the barrier XLA may fuse a later slice in, and fall back to a full sort.
    return as_index(lax.optimization_barrier(lax.top_k(x, k)[1]))
