"""Compilation, donation, gradient control and pytrees."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from dualutils_jax import versions
from dualutils_jax.arrays import is_traced


@functools.cache
def compile(formula: Callable[..., Any], per_sample: bool, donate: bool) -> Callable[..., Any]:
    parameters = inspect.signature(formula).parameters.values()
    names = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    def program(backend: Any, *arrays: Any, **settings: Any) -> Any:
        return _on_any_mesh(functools.partial(formula, backend, **settings), arrays, per_sample)

    program.__name__ = formula.__name__.lstrip("_")
    return jit_donating(program, 1 if donate else None, static_argnums=0, static_argnames=names)


def jit_donating(
    function: Callable[..., Any], donated: int | None, **options: Any
) -> Callable[..., Any]:
    """Jit `function`, giving up the argument at `donated` unless the call is being traced."""
    keeping = jax.jit(function, **options)
    donating = None if donated is None else jax.jit(function, donate_argnums=donated, **options)

    def run(*arguments: Any, **settings: Any) -> Any:
        try:
            if donating is None or any(map(is_traced, jax.tree.leaves(arguments))):
                return keeping(*arguments, **settings)
            return donating(*arguments, **settings)
        except ValueError as error:
            if "incompatible devices" not in str(error):
                raise
            raise ValueError(
                "the arguments are on different devices; expected the same ones. "
                f"Pass like= when you create a state or an array. {error}"
            ) from None

    return run


def _on_any_mesh(function: Callable[..., Any], arrays: tuple[Any, ...], per_sample: bool) -> Any:
    """Let the compiler choose the shardings inside `function`.

    Explicit axes reject most gathers, scatters, sorts and contractions that do not name their
    output's sharding. Making them Auto for the body keeps that out of every formula.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(arrays)]
    sharded = [t for t in types if any(axis is not None for axis in t.sharding.spec)]
    if not (sharded and versions.HAS_EXPLICIT_MESHES):
        return function(*arrays)
    mesh = sharded[0].sharding.mesh

    def place(result: Any) -> NamedSharding:
        specs = [_shared_spec(t, result.shape) for t in sharded] if per_sample else []
        return NamedSharding(mesh, PartitionSpec(*next(filter(any, specs), ())))

    def in_auto_mode(placements: Any) -> Any:
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=placements)

    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.eval_shape(in_auto_mode(PartitionSpec()), *arrays)
        return in_auto_mode(jax.tree.map(place, results))(*arrays)


def _shared_spec(source: Any, shape: tuple[int, ...]) -> list[Any]:
    spec = []
    for axis, size, other in zip(source.sharding.spec, source.shape, shape, strict=False):
        if size != other:
            break
        spec.append(axis)
    return spec


def stop_gradient(x: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(x) if is_traced(x) else x


@jax.custom_jvp
def scale_gradient(x: jax.Array, rate: jax.Array) -> jax.Array:
    return x


@scale_gradient.defjvp
def _scale_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, rate = primals
    wide = tangents[0].astype(jnp.promote_types(x.dtype, jnp.float32))
    return scale_gradient(x, rate), (wide * rate).astype(x.dtype)


def open_pytree_node(
    node: Any,
) -> tuple[list[Any], list[Any], Callable[[list[Any]], Any]] | None:
    """One level of a pytree node: keys, children, and a way to rebuild it. None for a leaf."""
    structure: Any
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    if pairs and not pairs[0][0]:
        return None
    return [_plain_key(path[0]) for path, _ in pairs], [x for _, x in pairs], structure.unflatten


def _plain_key(key: Any) -> Any:
    for attribute in ("key", "name", "idx"):
        if hasattr(key, attribute):
            return getattr(key, attribute)
    return key
