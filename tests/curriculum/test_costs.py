"""What a step launches and communicates, and what replicas agree on."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from dualutils.curriculum import DataParameters, LabelAudit, RunParameters
from dualutils.torch import CurriculumLoss
from support.gpu import costs
from support.meshes import AXIS, every_style, run_sharded
from support.runner import assert_close

ONE_TABLE = DataParameters(num_instances=9, instance_lr=0.1)
FOR_RUN = RunParameters(num_instances=9, batch_size=8, epochs=10, held_out=0.1)
TWO_TABLES = DataParameters(
    num_classes=4, num_instances=9, instance_lr=0.1, instance_decay=0.1, instance_init=2
)
AUDIT = LabelAudit(9)
_rng = np.random.default_rng(0)
BATCH = _rng.normal(size=(8, 4)).astype("f"), _rng.integers(0, 4, 8), _rng.integers(0, 9, 8)


@pytest.mark.parametrize(("settings", "most"), [(ONE_TABLE, 31), (FOR_RUN, 84)], ids=["one", "run"])
def test_how_many_operations_a_step_launches(gpu_with_kernel, settings, most):
    gpu = gpu_with_kernel
    batch, criterion = [torch.tensor(x, device=gpu) for x in BATCH], CurriculumLoss(settings)
    batch[0].requires_grad_()
    assert len(costs(lambda: criterion(*batch)).launches) <= most


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        self.count += "c10d" in operation.namespace
        return operation(*arguments, **options or {})


@pytest.fixture
def four_ranks():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("owner", [FOR_RUN, TWO_TABLES, AUDIT], ids=["run", "two", "audit"])
def test_across_makes_one_collective(four_ranks, owner):
    call = owner.update if owner is AUDIT else owner.step
    with Collectives() as seen:
        call(owner.init(), *map(torch.tensor, BATCH), mask=np.arange(8) < 5, across="data")
    assert seen.count == 1


@every_style
@pytest.mark.slow
def test_replicas_of_padded_sequences_agree_with_one_device(style):
    rng = np.random.default_rng(1)
    labels = np.where(rng.random((8, 3)) < 0.6, rng.integers(0, 4, (8, 3)), -100)
    labels[:2] = -100
    batch = rng.normal(size=(8, 3, 4)).astype("f"), labels, BATCH[2]

    def step(states, batch, across=AXIS):
        options = {"ignore_index": -100, "across": across}
        stepped = TWO_TABLES.step(states[0], *batch, **options)
        guarded = FOR_RUN.step(states[2], *batch, **options)
        return stepped, AUDIT.update(states[1], *batch, **options), guarded

    states = TWO_TABLES.init(), AUDIT.init(), FOR_RUN.init()
    assert_close(run_sharded(style, step, states, batch), step(states, batch, None), rtol=1e-5)
