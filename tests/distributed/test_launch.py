"""Reading the launchers' variables, and running with no launcher."""

import os

import numpy as np
import pytest
import torch

import dualutils as du
import dualutils_jax.group
import dualutils_torch.group
from dualutils.distributed._launch import read_launch
from support.processes import start_ranks, torchrun_variables
from support.runner import assert_identical

TORCHRUN = torchrun_variables(1, 2, 1234)
SLURM = {"SLURM_PROCID": 5, "SLURM_NTASKS": 8, "SLURM_LOCALID": 1, "SLURM_JOB_ID": 0}


@pytest.fixture
def launch_with(monkeypatch):
    for name in [name for name in os.environ if name in TORCHRUN or name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def read(variables, url=None):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return read_launch(url)

    return read


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (TORCHRUN, (1, 2, 1, "tcp://127.0.0.1:1234")),
        ({**SLURM, **TORCHRUN, "MASTER_ADDR": "::1"}, (1, 2, 1, "tcp://[::1]:1234")),
        ({**SLURM, "SLURM_STEP_NODELIST": "n[03-04],m1"}, (5, 8, 1, "tcp://n03:20000")),
        (
            {**SLURM, "SLURM_JOB_NUM_NODES": 1, "SLURM_STEP_ID": 2, "ENVIRONMENT": "BATCH"},
            (5, 8, 1, "tcp://127.0.0.1:20004"),
        ),
        ({**SLURM, "MASTER_ADDR": "head", "MASTER_PORT": 9}, (5, 8, 1, "tcp://head:9")),
    ],
)
def test_variables_are_read(launch_with, variables, expected):
    assert launch_with(variables) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 0}, "WORLD_SIZE, LOCAL_RANK, MASTER_ADDR, MASTER_PORT must be set"),
        ({"WORLD_SIZE": 2}, "RANK, LOCAL_RANK"),
        ({**TORCHRUN, "RANK": 2}, "RANK=2 must be below WORLD_SIZE=2"),
        ({**TORCHRUN, "LOCAL_RANK": "x"}, "LOCAL_RANK must be a whole number"),
        ({**TORCHRUN, "MASTER_PORT": 70000}, "MASTER_PORT"),
        ({**SLURM, "SLURM_LOCALID": ""}, "SLURM_LOCALID must be set"),
        ({**SLURM, "SLURM_PROCID": 0, "ENVIRONMENT": "BATCH"}, "start the script with srun"),
        ({**SLURM, "WORLD_SIZE": 4}, "WORLD_SIZE=4 disagrees with SLURM_NTASKS=8"),
        (SLURM, "MASTER_ADDR or SLURM_STEP_NODELIST"),
    ],
)
def test_bad_variables_are_named(launch_with, variables, message):
    with pytest.raises(ValueError, match=message):
        launch_with(variables)


@pytest.mark.parametrize("names", ["RANK WORLD_SIZE LOCAL_RANK", " ".join(SLURM)])
def test_a_given_url_needs_no_address(launch_with, names):
    variables = dict(zip(names.split(), (5, 8, 1), strict=False))
    assert launch_with(variables, "tcp://head:9") == (5, 8, 1, "tcp://head:9")


def test_with_no_launcher_every_call_acts_as_one_process(launch_with, eager):
    dist, mean = du.distributed, du.metrics.Mean()
    dist.init(eager.backend)
    dist.barrier()
    assert (dist.rank(), dist.local_rank(), dist.world_size(), dist.is_main()) == (0, 0, 1, True)
    rows = eager.array([3.0, 1.0, 3.0])
    eager.check(dist.gather(rows, indices=[4, 0, 4]), [1, 3])
    eager.check(dist.broadcast(rows), [3, 1, 3])
    state = mean.update(mean.init(), rows)
    assert_identical(dist.sync(mean, state), state)
    dist.shutdown()


def test_gather_alone_returns_a_copy():
    rows = np.zeros(256, np.float32)
    assert not np.shares_memory(du.distributed.gather(rows), rows)


def test_an_ambiguous_or_late_init_is_explained(launch_with):
    with pytest.raises(ValueError, match="both are imported"):
        du.distributed.init()
    du.asarray(0, backend="jax")
    launch_with(TORCHRUN)
    with pytest.raises(ValueError, match="got 'numpy'"):
        du.distributed.init("numpy")
    with pytest.raises(RuntimeError, match="before creating any JAX array"):
        du.distributed.init("jax")


@pytest.mark.parametrize(("visible", "local", "gpu"), [(4, 3, 3), (2, 2, 0), (2, 3, 1), (1, 3, 0)])
def test_with_cuda_init_asks_for_nccl_and_the_local_gpu(monkeypatch, visible, local, gpu):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", asked.append)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(
        torch.distributed, "init_process_group", lambda name, **_: asked.append(name)
    )
    dualutils_torch.group.start(7, 8, local, "env://", 5)
    assert asked == [torch.device("cuda", gpu), "cpu:gloo,cuda:nccl"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(visible))))
    assert dualutils_jax.group._local_gpus(local, 8) == [gpu]
    assert dualutils_jax.group._local_gpus(0, 1) is None


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.slow
def test_a_dead_rank_ends_the_others(backend):
    script = f"""
import os, numpy, dualutils as du
du.distributed.init({backend!r}, timeout=24)
du.distributed.barrier()
if du.distributed.rank() == 1:
    os._exit(3)
print("waiting", flush=True)
du.distributed.gather(numpy.ones(3))
"""
    (survivor, log), (dead, _) = start_ranks(2, ["-c", script], timeout=60, imported=backend)
    assert (dead, "waiting" in log) == (3, True), log
    assert survivor not in (0, None), log
