"""A linear head, a chunk of rows at a time; `dualutils._core.protocol.head` has the hooks."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal

from dualutils_jax import versions
from dualutils_jax.logits import count_parts, summarize
from dualutils_numpy.head import even_stretch, most_rows, product_dtype, whole_layer

__all__ = ["product_dtype", "summarize_head", "whole_layer"]


def summarize_head(reference: Any, head: Any, rows: Any, slopes: Any) -> tuple[Any, Any]:
    # Inside `shard_map`, this makes the weight's gradient add up over the devices once.
    axes = frozenset().union(*map(versions.varying_axes, jax.tree.leaves((head, rows))))
    vary = functools.partial(versions.varying, axes=axes)
    layer, rows = jax.tree.map(vary, (tuple(head[:3]), (*rows,)))
    fixed = head.softcap, rows
    if slopes is None:
        fields, carrier = _sweep(reference, lax.stop_gradient(layer), fixed)[0], None
    else:
        fields, carrier = _with_early_gradient(reference, layer, fixed, jax.tree.map(vary, slopes))
    fields = lax.stop_gradient(fields)
    return (*_with_late_gradient(reference, layer, fixed, fields[:4]), *fields[4:]), carrier


def _learning(layer: Any) -> Any:
    """The layer's arrays, with None for those that are not being differentiated."""
    return tuple(x.value if x is not None and x.perturbed else None for x in layer)


def _cotangents(layer: Any, gradients: Any = (None, None, None), factor: Any = 1) -> Any:
    """A backward rule's result. jax 0.6 needs the same tree each time, so zeros are not None."""
    own = [
        zero_from_primal(x, symbolic_zeros=True) if g is None else (g * factor).astype(x.dtype)
        for g, x in zip(gradients, layer, strict=True)
    ]
    return tuple(own), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_early_gradient(reference: Any, layer: Any, fixed: Any, slopes: Any) -> Any:
    fields = _sweep(reference, layer, fixed)[0]
    return fields, versions.varying_like(jnp.zeros_like(fields[0], shape=()), fields[0])


def _early_forward(reference: Any, *arguments: Any) -> Any:
    layer, fixed, slopes = custom_vjp_primal_tree_values(arguments)
    learning = _learning(arguments[0])
    fields, gradients = _sweep(reference, layer, fixed, slopes, learning, early=True)
    # A constant would lose a second derivative. This call's own sweep is never run.
    return (fields, _with_early_gradient(reference, layer, fixed, slopes)[1]), (layer, gradients)


def _early_backward(reference: Any, saved: Any, upstream: Any) -> Any:
    (layer, gradients), is_unused = saved, isinstance(upstream[1], SymbolicZero)
    return _cotangents(layer) if is_unused else _cotangents(layer, gradients, upstream[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_late_gradient(reference: Any, layer: Any, fixed: Any, fields: Any) -> Any:
    return fields


def _late_forward(reference: Any, *arguments: Any) -> Any:
    layer, fixed, fields = custom_vjp_primal_tree_values(arguments)
    saved = layer, fixed, _learning(arguments[0])
    return _with_late_gradient(reference, layer, fixed, fields), saved


def _late_backward(reference: Any, saved: Any, upstream: Any) -> Any:
    layer, fixed, learning = saved
    slopes = tuple(None if isinstance(x, SymbolicZero) else x for x in upstream)
    if not jax.tree.leaves(slopes):
        return _cotangents(layer)
    gradients = _sweep(reference.for_gradient(), layer, fixed, slopes, learning)[1]
    return _cotangents(layer, gradients)


_with_early_gradient.defvjp(_early_forward, _early_backward, symbolic_zeros=True)
_with_late_gradient.defvjp(_late_forward, _late_backward, symbolic_zeros=True)


def _sweep(
    reference: Any,
    layer: Any,
    fixed: Any,
    slopes: Any = None,
    learning: Any = (None, None, None),
    early: bool = False,
) -> Any:
    """The fields, and the gradients of the `learning` arrays: the weight's and bias's in float32.

    The longest axis of samples is split as a mesh would split it, and each chunk takes a stretch
    from every part, so that none crosses devices. The last stretch may overlap the one before.
    """
    (hidden, weight, bias), (softcap, rows) = layer, fixed
    samples = rows[0].shape
    shape = samples or (1,)
    axis, devices = int(np.argmax(shape)), max(map(versions.count_mesh_devices, layer[:2]))
    parts = math.gcd(shape[axis], devices) if devices else count_parts(shape[axis])
    length, wide = shape[axis] // parts, jnp.promote_types(hidden.dtype, jnp.float32)
    most = most_rows(len(weight), hidden.itemsize, jax.default_backend() == "cpu") * (devices or 1)
    stretch = min(even_stretch(length, length * most // max(math.prod(shape), 1)), length)

    def split(x: Array, size: int = length, rank: int = len(samples)) -> Array:
        return x.reshape(*shape[:axis], parts, size, *shape[axis + 1 :], *x.shape[rank:])

    def step(number: Any, totals: Any) -> Any:
        start = jnp.minimum(number * stretch, length - stretch)

        def take(x: Array) -> Array:
            taken = lax.dynamic_slice_in_dim(split(x), start, stretch, axis + 1)
            return lax.collapse(taken, axis, axis + 2)

        inputs, columns, upstream = jax.tree.map(take, (hidden, rows, slopes))
        if columns[1] is not None:  # Or a masked row's NaN would reach the weight's gradient.
            inputs = jnp.where(columns[1][..., None], inputs, 0)
        products = jnp.einsum("...w,cw->...c", inputs, weight)
        logits, uncap = jax.vjp(
            lambda x: reference.cap(x, softcap), products if bias is None else products + bias
        )
        *fields, top, total = summarize(reference, logits, *columns)
        own, sums = [fields, None], list[Array | None]((None, None))
        if jax.tree.leaves(learning):
            a, b, c, m = upstream
            upstream = a, b * fields[1] if early and b is not None else b, c, m
            (slope,) = uncap(
                reference.backward((logits, *columns), (fields[2], top, total), upstream)
            )
            is_new = np.tile(np.arange(stretch), parts) + start >= number * stretch
            new = is_new.reshape(-1, *[1] * (len(shape) - axis))
            if learning[0] is not None:
                own[1] = slope @ weight
            if learning[1] is not None:
                once = jnp.where(new, inputs, 0)
                sums[0] = jnp.einsum("...c,...w->cw", slope, once, preferred_element_type=wide)
            if learning[2] is not None:
                sums[1] = jnp.where(new, slope, 0).sum(range(len(shape)), wide)
        own = jax.tree.map(lambda x: split(x, stretch, len(shape)), own)
        if totals is None:
            return own, sums

        def place(whole: Array, x: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, x, start, axis + 1)

        return jax.tree.map(place, totals[0], own), jax.tree.map(jnp.add, totals[1], sums)

    def zeros(x: Any, size: int | None = None) -> Array:
        sizes = x.shape if size is None else (*x.shape[: axis + 1], size, *x.shape[axis + 2 :])
        return versions.varying(jnp.zeros(sizes, x.dtype), versions.varying_axes(hidden))

    if stretch == length:
        own, sums = step(0, None)
    else:
        own, sums = jax.eval_shape(lambda: step(0, None))
        empty = jax.tree.map(lambda x: zeros(x, length), own), jax.tree.map(zeros, sums)
        own, sums = lax.fori_loop(0, math.ceil(length / stretch), step, empty)
    fields, of_hidden = jax.tree.map(lambda x: x.reshape(samples + x.shape[len(shape) + 1 :]), own)
    return tuple(fields), (of_hidden, *sums)
