"""Kernels on a batch of logits; `dualutils._core.protocol.losses` has the hooks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from dualutils_jax.rows import take_along, take_rows
from dualutils_jax.versions import varying_like

__all__ = [
    "cross_entropy",
    "descend_rows",
    "host_views",
    "label_and_rival",
    "log_softmax",
    "max_rows",
]


def log_softmax(x: Array) -> Array:
    return jax.nn.log_softmax(x, axis=-1)


def _is_label(logits: Array, labels: Array) -> Array:
    return lax.broadcasted_iota(labels.dtype, logits.shape, 1) == labels[:, None]


def _softmax_terms(logits: Array, scale: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The losses, `sum(p * log p)`, and `p`, from one exponential."""
    top = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    shifted = (logits - top) * scale
    odds = jnp.exp(shifted)
    total = odds.sum(axis=-1, keepdims=True)
    weighted = (odds * jnp.maximum(shifted, -1e30)).sum(axis=-1, keepdims=True)  # 0 for -inf.
    losses = jnp.log(total) - (take_along(logits, labels[:, None]) - top) * scale
    return losses[:, 0], (weighted / total - jnp.log(total))[:, 0], odds * (1 / total)


@jax.custom_jvp
def _cross_entropy(logits: Array, scale: Array, labels: Array) -> tuple[Array, Array]:
    return _softmax_terms(logits, scale, labels)[:2]


@_cross_entropy.defjvp
def _cross_entropy_tangent(primals: Any, tangents: Any) -> Any:
    # Autodiff would scatter the labels' gradient into a second array of the logits' size.
    logits, scale, labels = primals
    losses, negentropy, p = _softmax_terms(logits, scale, labels)
    slopes = jnp.where(_is_label(logits, labels), p - 1, p)
    tangent = (slopes * tangents[0]).sum(axis=-1) * scale[:, 0]
    return (losses, negentropy), (tangent, varying_like(jnp.zeros_like(negentropy), negentropy))


def cross_entropy(logits: Array, temperature: Array, labels: Array) -> tuple[Array, Array]:
    losses, negentropy = _cross_entropy(logits, 1 / temperature[:, None], labels)
    return losses, lax.stop_gradient(negentropy)


def label_and_rival(logits: Array, labels: Array) -> tuple[Array, Array]:
    logits = lax.stop_gradient(logits)
    at_label = take_along(logits, labels[:, None])[:, 0]
    others = jnp.where(_is_label(logits, labels), -jnp.inf, logits)
    best = others.max(axis=-1)
    behind = others - best[:, None]
    # On the CPU, a maximum of floats is several times faster than argmax.
    order = jnp.sign(behind) * logits.shape[1] - lax.broadcasted_iota(logits.dtype, logits.shape, 1)
    rivals = (-order.max(axis=-1)).astype(labels.dtype)
    pair = jnp.stack([at_label - best, jnp.zeros_like(best)], -1)
    log_total = jnp.logaddexp(pair[:, 0], jnp.log(jnp.exp(behind).sum(axis=-1)))
    return pair - log_total[:, None], jnp.stack([labels, rivals], -1)


def host_views(values: list[Any]) -> None:
    return None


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
