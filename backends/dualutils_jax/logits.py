"""The pass over the logits; `dualutils._core.protocol.logits` has the hooks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from dualutils_jax.rows import take_along as pick
from dualutils_numpy.logits import uses_kernel

__all__ = [
    "add_at",
    "block_size",
    "log_softmax",
    "pick",
    "put",
    "summarize",
    "uses_kernel",
]

_CACHED_LOGITS = 2**19


def summarize(reference: Any, *batch: Any) -> tuple[Any, ...]:
    results: tuple[Any, ...] = _with_gradient(reference, *batch)
    return results


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_gradient(reference: Any, *batch: Any) -> Any:
    return _in_blocks(reference.forward, batch)


@functools.partial(_with_gradient.defjvp, symbolic_zeros=True)
def _tangents(reference: Any, batch: Any, tangents: Any) -> Any:
    results = _with_gradient(reference, *batch)
    still = zero_from_primal(results, symbolic_zeros=True)
    if results[-1] is None or isinstance(tangents[0], SymbolicZero):
        return results, still

    # Reverse mode transposes this back into `backward`. The checkpoint has it keep the logits
    # themselves, and not the float32 probabilities.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def push(batch: Any, saved: Any, tangent: Array) -> Any:
        pull = functools.partial(reference.backward, batch, saved)
        like = [saved[-1] if x is not None or i == 1 else None for i, x in enumerate(results[:4])]
        return jax.linear_transpose(pull, like)(tangent)[0]

    pushed = push(batch, (results[2], *results[-2:]), tangents[0])
    # `backward` reads the total, so a second derivative needs its tangent, which follows from
    # that of the logsumexp.
    of_total = results[-1] * pushed[1]
    pushed = [None if x is None else t for x, t in zip(results, pushed, strict=False)]
    return results, (*pushed, *still[4:-1], of_total)


def count_parts(length: int) -> int:
    """A mesh may give an axis any number of the devices that divides it. Each divides this."""
    return math.lcm(*[n for n in range(1, jax.device_count() + 1) if length % n == 0])


def _in_blocks(function: Callable[..., Any], batch: Any) -> Any:
    """`function(*batch)`; on a CPU in a loop, as XLA there stores what each reduction is given.

    The longest axis of samples is split as a mesh would split it, and each block takes a stretch
    from every part. So no block has to cross devices.
    """
    shape, size = batch[1].shape, batch[0].size
    is_large = isinstance(size, int) and size > _CACHED_LOGITS  # An exported size is a symbol.
    if jax.default_backend() != "cpu" or not is_large or not shape:
        return function(*batch)
    axis = int(np.argmax(shape))
    parts = count_parts(shape[axis])
    length = shape[axis] // parts
    most = max(length * _CACHED_LOGITS // size, 1)
    stretch = next(n for n in range(most, 0, -1) if length % n == 0)

    def split(x: Array) -> Array:
        return x.reshape(*shape[:axis], parts, length // stretch, stretch, *x.shape[axis + 1 :])

    def block(index: Array) -> Any:
        def take(x: Array) -> Array:
            taken = lax.dynamic_index_in_dim(x, index, axis + 1, keepdims=False)
            return lax.collapse(taken, axis, axis + 2)

        logits, *columns = jax.tree.map(take, pieces)
        return function(logits.view(dtype), *columns)

    def join(x: Array) -> Array:
        x = x.reshape(-1, *shape[:axis], parts, stretch, *shape[axis + 1 :])
        return jnp.moveaxis(x, 0, axis + 1).reshape(shape)

    # As bits, or XLA widens all of the bfloat16 logits before the loop.
    dtype = batch[0].dtype
    bits = batch[0].view(jnp.uint16) if dtype == jnp.bfloat16 else batch[0]
    pieces = jax.tree.map(split, (bits, *batch[1:]))
    return jax.tree.map(join, lax.map(block, jnp.arange(length // stretch)))


def block_size(logits: Array, *others: Array) -> None:
    return None


def _is_at(x: Array, ids: Array) -> Array:
    return lax.broadcasted_iota(ids.dtype, x.shape, x.ndim - 1) == ids


def put(x: Array, ids: Array, value: float) -> Array:
    return jnp.where(_is_at(x, ids), value, x)


def add_at(x: Array, ids: Array, values: Array) -> Array:
    return x + jnp.where(_is_at(x, ids), values, 0)


def log_softmax(x: Array) -> Array:
    return jax.nn.log_softmax(x, axis=-1)
