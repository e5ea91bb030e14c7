"""Static fields, ranges, deques, tensor subclasses and sharded arrays."""

import collections
import enum
import json
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import torch
from flax import struct
from flax.training.train_state import TrainState
from torch.testing._internal.two_tensor import TwoTensor

from dualutils.checkpoint import load, save
from support.processes import run_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.safetensors"


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


class State(TrainState):
    epoch: int = struct.field(pytree_node=False, default=0)
    phase: Phase = struct.field(pytree_node=False, default=Phase.WARM)
    extra: Any = struct.field(pytree_node=False, default=())


def fresh(**fields):
    return State.create(apply_fn=len, params={"w": jnp.ones(2)}, tx=optax.sgd(0.1), **fields)


@pytest.mark.parametrize("extra", [None, (1, ("a", 0.5)), {"sizes": [1]}, np.int64(3)], ids=repr)
def test_plain_static_fields_are_restored_and_code_comes_from_like(path, extra):
    save(path, [fresh(epoch=7, phase=Phase.MAIN, extra=extra)])
    (loaded,) = load(path, like=[like := fresh()])
    assert (loaded.epoch, loaded.phase, loaded.extra) == (7, Phase.MAIN, extra)
    assert (loaded.apply_fn, loaded.tx, like.epoch) == (len, like.tx, 0)
    assert load(path)[0]["epoch"] == 7


def test_a_file_without_static_fields_leaves_those_of_like(path):
    state = fresh()
    save(path, {"step": 3, "params": state.params, "opt_state": state.opt_state})
    loaded = load(path, like=fresh(epoch=5))
    assert (loaded.step, loaded.epoch) == (3, 5)


def test_like_need_not_have_the_static_fields_and_keeps_its_code(path):
    save(path, fresh(epoch=7, extra=None))
    assert set(load(path, like=dict.fromkeys(["step", "params", "opt_state"]))) == {
        "step",
        "params",
        "opt_state",
    }
    assert load(path, like=fresh(extra=print)).extra is print
    save(path, load(path))
    assert load(path, like=fresh()).epoch == 7


def test_ranges_and_deques_come_back(eager, path):
    recent = collections.deque([eager.array([1.0]), eager.array([2.0])], maxlen=3)
    save(path, {"epochs": range(1, 2**60, 3), "recent": recent, "empty": collections.deque()})
    like = {"epochs": range(0), "recent": collections.deque(), "empty": collections.deque()}
    for loaded in (load(path), load(path, like=like), load(path, like=like | {"recent": recent})):
        assert (loaded["epochs"], loaded["empty"]) == (range(1, 2**60, 3), collections.deque())
        assert (len(loaded["recent"]), loaded["recent"].maxlen) == (2, 3)
        eager.check(loaded["recent"][1], [2.0])


def test_these_need_no_new_kind_of_node(path):
    save(path, (range(3), collections.deque([1]), fresh(epoch=7)))
    with safetensors.safe_open(path, "np") as file:
        nodes = json.loads(file.metadata()["dualutils.tree"])["items"]
    assert [node["type"] for node in nodes] == ["dict", "list", "dict"]
    assert [key for key, _ in nodes[2]["items"]] == ["step", "params", "opt_state"]


def test_a_tensor_subclass_without_plain_values_is_named(path):
    wrapper = TwoTensor(torch.ones(2), torch.ones(2))
    with pytest.raises(TypeError, match=r"tree\['model'\]\['weight'\] .* a TwoTensor"):
        save(path, {"model": {"weight": wrapper}})
    assert list(path.parent.iterdir()) == []
    save(path, torch.ones(2).as_subclass(type("Image", (torch.Tensor,), {})))
    assert load(path).tolist() == [1, 1]


SHARDED = """
import tracemalloc, jax, numpy as np, dualutils as du
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
tree = [jax.device_put(np.arange(2**20, dtype="f4") + i, rows) for i in range(4)]
tree.append(jax.device_put(jax.random.split(jax.random.key(0)), rows))
tracemalloc.start()
for wait in (True, False):
    du.checkpoint.save("last", tree, wait=wait)
    du.checkpoint.Manager(".").wait()
print(tracemalloc.get_traced_memory()[0])
loaded = du.checkpoint.load("last", like=tree)
assert all((a == b).all() for a, b in zip(loaded, tree))
"""


@pytest.mark.slow
def test_no_host_copy_stays_attached_to_sharded_arrays(tmp_path):
    one_array = 4 * 2**20
    assert int(run_python("-c", SHARDED, cwd=tmp_path, JAX_NUM_CPU_DEVICES=2)) < one_array
