"""Reading an NNX model's arrays by dotted name."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from dualutils._core import validation
from dualutils.flax._versions import is_variable, variable_type

# What a forward pass leaves behind, in only the copy of the model that ran.
SCRATCH = (nnx.Cache, nnx.Intermediate)


def by_name(state: Any) -> dict[str, Any]:
    """A state's arrays, in the order of its leaves."""
    pairs = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in pairs}


def names_of(model: nnx.Module, *filters: Any) -> set[str]:
    """The names of the arrays that match all of the filters."""
    return set(by_name(nnx.state(model, nnx.All(*filters))))


def instances(state: Any, types: tuple[type, ...]) -> list[bool]:
    """For each array of a state, whether it is in a variable of one of `types`."""
    nodes = jax.tree.leaves(state, is_leaf=is_variable)
    return [issubclass(variable_type(x), types) for x in nodes for _ in jax.tree.leaves(x)]


def assign(model: nnx.Module, state: Any, arrays: dict[str, Any]) -> None:
    """`arrays` has the names of `state`, the model's, in their order."""
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(state), list(arrays.values())))


def spectral_norm_vectors(model: nnx.Module) -> tuple[str, ...]:
    """Their names' prefixes. They are `BatchStat`s, but the mean of unit vectors is not one."""
    kind = getattr(nnx, "SpectralNorm", ())
    paths = [path for path, node in nnx.iter_graph(model) if isinstance(node, kind)]
    return tuple(".".join([*map(str, path), "batch_stats."]) for path in paths)


def frozen_names(model: nnx.Module, trainable: Any) -> set[str]:
    """The `Param`s that `trainable_only=trainable` leaves out."""
    if trainable is False:
        return set()
    if trainable is True and not names_of(model, nnx.LoRAParam):
        validation.warn_once(
            "trainable_only without LoRA",
            "trainable_only=True keeps the model's LoRAParams, but it has none, so all Params are "
            "averaged. Pass the filter that the optimiser has as wrt=",
        )
        return set()
    kept = names_of(model, nnx.Param, nnx.LoRAParam if trainable is True else trainable)
    if not kept:
        raise ValueError(f"trainable_only={trainable!r} matches no Param of model")
    return names_of(model, nnx.Param) - kept


class LiveModel:
    """A weak reference that transforms see as a constant, and that pickles and copies as empty."""

    def __init__(self, model: nnx.Module | None = None) -> None:
        self.get = (lambda: None) if model is None else weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveModel, ()


def cast_like(x: Any, like: Any) -> jax.Array:
    x, like = jnp.asarray(x), jnp.asarray(like)
    cast: jax.Array = x if x.dtype == like.dtype else x.astype(like.dtype)
    return cast


def place_like(x: Any, like: Any) -> jax.Array:
    cast = cast_like(x, like)
    is_placed = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", False)
    return jax.device_put(cast, like.sharding) if is_placed else cast
