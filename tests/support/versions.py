"""Skip markers and spellings that let one test run on every supported release."""

import importlib.metadata

import pytest
from packaging.version import Version


def at_least(package, version):
    return Version(importlib.metadata.version(package)).release >= Version(version).release


def needs(package, version, feature):
    """A marker that skips a test of a `feature` which older releases lack."""
    reason = f"{package} has {feature} from {version}"
    return pytest.mark.skipif(not at_least(package, version), reason=reason)


needs_explicit_meshes = needs("jax", "0.7.1", "Explicit meshes")
needs_fp32_precision = needs("torch", "2.9", "fp32_precision")


def set_mesh(mesh):
    """`with jax.set_mesh(mesh):`."""
    from dualutils_jax.versions import use_mesh

    return use_mesh(mesh)


def enable_x64():
    """`with jax.enable_x64():`."""
    import jax.experimental

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64()


def nnx_list(items):
    """`nnx.List(items)`."""
    from flax import nnx

    return getattr(nnx, "List", list)(items)


def nnx_update(optimizer, model, gradients):
    """`optimizer.update(model, gradients)`, for an `nnx.Optimizer(model, tx, wrt=nnx.Param)`."""
    if at_least("flax", "0.11"):
        optimizer.update(model, gradients)
    else:
        optimizer.update(gradients)
