"""Models too large for one host use their framework's own format, and our states go along.

The same in two processes is in test_resume.py.
"""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dualutils as du
from support.meshes import AXIS, make_mesh
from support.runner import assert_identical
from support.versions import needs

EMA = du.ema.EMA(0.5, warmup=True)
CURRICULUM = du.curriculum.DataParameters(num_instances=8, instance_lr=0.1)
ACCURACY = du.metrics.TopKAccuracy(k=(1, 2))
VALUES = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def fresh(weight):
    return {
        "ema": EMA.init({"weight": 0 * weight}),
        "curriculum": CURRICULUM.init(like=weight),
        "accuracy": ACCURACY.init(like=weight),
    }


def advance(states, weight):
    labels = np.arange(8) % 3
    return {
        "ema": EMA.update(states["ema"], {"weight": weight}),
        "curriculum": CURRICULUM.step(states["curriculum"], weight, labels, np.arange(8))[1],
        "accuracy": ACCURACY.update(states["accuracy"], weight, labels),
    }


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint(tmp_path):
    weight = torch.tensor(VALUES)
    states, restored = advance(fresh(weight), weight), fresh(weight)
    dcp.save({name: state._asdict() for name, state in states.items()}, checkpoint_id=tmp_path)
    dcp.load({name: state._asdict() for name, state in restored.items()}, checkpoint_id=tmp_path)
    assert_identical(advance(restored, weight), advance(states, weight))


@pytest.mark.slow
@needs("jax", "0.7.1", "the set_mesh that Orbax uses")
def test_orbax_from_four_devices_to_two(tmp_path):
    four = jax.device_put(VALUES, NamedSharding(make_mesh(AxisType.Auto), P(AXIS)))
    mesh = jax.make_mesh((2,), (AXIS,), axis_types=(AxisType.Auto,))
    two = jax.device_put(VALUES, NamedSharding(mesh, P(AXIS)))
    states = advance(fresh(four), four)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "states", states)
        checkpointer.wait_until_finished()
        target = jax.jit(fresh)(two)
        restored = checkpointer.restore(tmp_path / "states", target)
    assert_identical(restored, states)
    assert restored["ema"].average["weight"].sharding.is_equivalent_to(two.sharding, 2)
    assert advance(restored, two)["ema"].step == 2
