"""Every call that takes a tree means the same by it."""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx, struct
from safetensors import safe_open

import dualutils as du
from dualutils._core import trees


@dataclasses.dataclass(frozen=True)
class Frozen:
    weight: object


@struct.dataclass
class Registered:
    weight: object
    name: str = struct.field(pytree_node=False, default="head")


@pytest.mark.parametrize("kind", [Frozen, Registered, argparse.Namespace])
def test_a_record_is_a_tree_for_every_call(eager, kind, tmp_path):
    tree = kind(weight=eager.array([1.0, 2.0]))
    ema = du.ema.EMA(0.5)
    du.checkpoint.save(tmp_path / "tree", tree)
    for result in (
        du.convert(kind(weight=torch.tensor([1.0, 2.0])), eager.backend),
        ema.update(ema.init(tree), tree).average,
        du.distributed.gather(tree),
        du.distributed.all_reduce(tree, across=None),
        du.checkpoint.load(tmp_path / "tree", like=tree),
    ):
        assert type(result) is kind
        eager.check(result.weight, [1.0, 2.0])
    assert du.testing.compare(tree, {"weight": tree.weight})
    du.run.save_config(tmp_path, tree)
    assert du.run.load_config(tmp_path)["weight"] == [1.0, 2.0]


def test_nnx_paths_are_the_same_everywhere(tmp_path):
    state = nnx.state(nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)))
    assert list(trees.flatten(state)) == [("kernel", "value")]
    assert du.testing.compare(state, state).leaves[0].path == ("kernel", "value")
    du.checkpoint.save(tmp_path / "tree", state)
    with safe_open(tmp_path / "tree", "numpy") as file:
        assert file.keys() == ["kernel.value"]
    du.run.save_config(tmp_path, state)
    assert du.run.load_config(tmp_path) == {"kernel": {"value": state["kernel"][...].tolist()}}


def test_a_config_keeps_static_fields_and_the_text_of_functions(tmp_path):
    function = jax.tree_util.Partial(jnp.add, 1)
    du.run.save_config(tmp_path, Registered(function))
    assert du.run.load_config(tmp_path) == {"weight": str(function), "name": "head"}


def test_settings_without_arrays_pass_through_as_they_are():
    settings = argparse.Namespace(sizes=[1, 2], ema=du.ema.EMA())
    settings.itself = settings
    assert du.convert({"args": settings}, "torch")["args"] is settings

    def scale(x, given):
        assert given is settings
        return x * given.sizes[1]

    du.testing.assert_parity(scale, [1.0], settings, jit=False)


def test_the_parity_tools_differentiate_through_a_dataclass():
    with pytest.raises(AssertionError, match="gradients of jax"):
        du.testing.assert_parity(lambda x: abs(x.weight), Frozen(np.zeros(1)), grad=True, jit=False)


def test_a_subclass_that_replaces_merge_is_merged_by_it():
    from dualutils.distributed._sync import _can_merge_stacked

    class Renamed(du.metrics.Mean):
        pass

    class Highest(du.metrics.Mean):
        merge = functools.partial(max, key=lambda state: state.total)

    Highest.__module__ = "dualutils.metrics"
    assert _can_merge_stacked(Renamed())
    assert not _can_merge_stacked(Highest())
