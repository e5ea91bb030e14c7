"""Kernels on a batch of logits; `dualutils._core.protocol.losses` has the hooks."""

import jax
import jax.numpy as jnp
from jax import Array

from dualutils_jax.transforms import stop_gradient

__all__ = ["entropy", "log_softmax"]


def log_softmax(x: Array) -> Array:
    return jax.nn.log_softmax(x, axis=-1)


def entropy(log_p: Array) -> Array:
    log_p = stop_gradient(log_p)
    return -jnp.nansum(jnp.exp(log_p) * log_p, axis=-1)
