"""Every way that JAX spreads a step over the four simulated devices."""

import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from dualutils_jax.versions import HAS_EXPLICIT_MESHES
from support.versions import set_mesh

AXIS = "data"
DEVICES = 4
# A release without Explicit meshes runs the other styles.
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit] if HAS_EXPLICIT_MESHES else [AxisType.Auto]
_EXPLICIT = ["explicit", "explicit-unset"] if HAS_EXPLICIT_MESHES else []
STYLES = ["auto", *_EXPLICIT, "pjit", "pmap", "shard_map"]

every_style = pytest.mark.parametrize("style", STYLES)
every_axis_type = pytest.mark.parametrize("axis_type", AXIS_TYPES)


def make_mesh(axis_type=AXIS_TYPES[-1]):
    return jax.make_mesh((DEVICES,), (AXIS,), axis_types=(axis_type,))


def run_sharded(style, function, shared, batch, *, per_sample=False):
    """Run `function(shared, batch)` with `shared` replicated and `batch` split on axis 0.

    The result is split the same way with `per_sample`. Otherwise it is replicated, and every
    device must agree on it.
    """
    if style == "pmap":
        return _run_pmap(function, shared, batch, per_sample)
    if style not in STYLES:
        pytest.skip("this jax has no Explicit meshes")
    mesh = make_mesh(AxisType.Auto) if style in ("auto", "pjit") else make_mesh()
    out_spec = P(AXIS) if per_sample else P()
    if style == "pjit":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            from jax.experimental.pjit import pjit

            with mesh:
                return pjit(function, (P(), P(AXIS)), out_spec)(shared, batch)
    shared = jax.device_put(shared, NamedSharding(mesh, P()))
    batch = jax.device_put(batch, NamedSharding(mesh, P(AXIS)))
    if style == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(P(), P(AXIS)), out_specs=out_spec)
    if style != "explicit":
        return jax.jit(function)(shared, batch)
    with set_mesh(mesh):
        result = jax.jit(function)(shared, batch)
    for leaf in jax.tree.leaves(result):
        assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), leaf.ndim)
    return result


def _run_pmap(function, shared, batch, per_sample):
    batch = jax.tree.map(lambda x: np.reshape(x, (DEVICES, len(x) // DEVICES, *x.shape[1:])), batch)
    shared = jax.tree.map(lambda x: np.stack([x] * DEVICES), shared)
    stacked = jax.pmap(function, AXIS)(shared, batch)

    def unstack(leaf):
        leaf = np.asarray(leaf)
        if per_sample:
            return np.concatenate(leaf)
        for replica in leaf[1:]:
            np.testing.assert_array_equal(replica, leaf[0])
        return leaf[0]

    return jax.tree.map(unstack, stacked)
