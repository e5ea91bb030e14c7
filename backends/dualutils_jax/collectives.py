"""Differentiable collectives inside a step, over the named axes of pmap, shard_map and vmap."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax

from dualutils_jax import versions


def find_replicas(across: Any, arrays: Sequence[Array]) -> tuple[Hashable, ...] | None:
    names = across if isinstance(across, tuple) else (across,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"across must be an axis name or a tuple of them, got {across!r}")
    mapped = tuple(name for name in names if _is_mapped(name))
    if len(mapped) < len(names):
        # Arrays on an Auto or Explicit axis are already global, so that axis needs nothing.
        known = _mesh_axes(arrays)
        for name in names:
            if name not in mapped and name not in known:
                raise ValueError(
                    f"across={name!r} is not an axis of an enclosing pmap or shard_map, nor of the "
                    f"mesh of the arguments or jax.set_mesh (known axes: {sorted(known)})"
                )
    return mapped or None


def _is_mapped(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def _mesh_axes(arrays: Sequence[Array]) -> set[str]:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return {name for mesh in meshes for name in mesh.axis_names} | {*versions.legacy_mesh_axes()}


def count_replicas(replicas: Any) -> int:
    return lax.axis_size(replicas)


def all_sum(arrays: Sequence[Array], replicas: Any) -> list[Array]:
    return list(lax.psum(list(arrays), replicas))


def all_stack(arrays: Sequence[Array], replicas: Any) -> list[Array]:
    # Where shard_map tracks what varies, the result must be marked as replicated. Elsewhere that
    # form's gradient would skip the sum over replicas.
    tracked = versions.varying_axes(lax.axis_index(replicas))
    gather = versions.all_gather_invariant if tracked else lax.all_gather
    return [gather(x, replicas) for x in arrays]
