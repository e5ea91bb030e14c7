# ruff: noqa: NPY002
import copy
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dualutils as du
from support.processes import run_python


def draw():
    """Odd counts of normals, so that each generator is left holding a spare one."""
    return [
        random.random(),
        random.gauss(),
        np.random.rand(),
        np.random.randn(),
        torch.rand(()).item(),
        torch.randn(()).item(),
    ]


def test_seeds_each_generator_as_its_own_call_would():
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    expected = draw()
    du.run.seed_everything(5)
    assert draw() == expected
    du.run.seed_everything(np.int64(6))
    assert not set(draw()) & set(expected)


@pytest.mark.parametrize("seed", [-1, 2**32, 1.0, "1", None, True])
def test_a_bad_seed_changes_nothing(seed):
    before = random.getstate()
    with pytest.raises((TypeError, ValueError), match="seed must"):
        du.run.seed_everything(seed)
    assert random.getstate() == before


def test_deterministic_is_switched_on_and_then_left_alone(monkeypatch):
    import jax  # noqa: F401

    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": "--other=1"})
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    du.run.seed_everything(0)
    assert not torch.are_deterministic_algorithms_enabled()
    try:
        for deterministic in (True, True, False):
            du.run.seed_everything(0, deterministic=deterministic)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark) == (True, False)
    assert os.environ["XLA_FLAGS"] == "--other=1 --xla_gpu_deterministic_ops=true"
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


@pytest.mark.slow
def test_imports_no_framework_and_does_not_start_jax():
    script = """
import sys, dualutils as du
du.run.seed_everything(0, deterministic=True)
print(sorted(du.run.rng_state()), {"torch", "jax"} & sys.modules.keys())
try:
    du.run.worker_init_fn(0)
except RuntimeError as error:
    print(error)
import jax
du.run.seed_everything(0, deterministic=True)
du.run.set_rng_state(du.run.rng_state())
print(jax._src.xla_bridge.backends_are_initialized(), jax.numpy.ones(2).sum())
"""
    assert run_python("-c", script).splitlines() == [
        "['numpy', 'python'] set()",
        "worker_init_fn is for torch's DataLoader, but torch is not imported",
        "False 2.0",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "loading", ["import torch.nn, jax", "du.set_backend('torch'); du.set_backend('jax')"]
)
def test_a_framework_that_is_imported_later_is_seeded(loading):
    script = f"""
import importlib.util, os, dualutils as du
du.run.seed_everything(3, deterministic=True)
du.run.seed_everything(5)
importlib.util.find_spec("torch")
{loading}
import torch
print(torch.rand(()).item(), torch.are_deterministic_algorithms_enabled(), os.environ["XLA_FLAGS"])
"""
    expected = torch.rand((), generator=torch.Generator().manual_seed(5)).item()
    printed = run_python("-c", script, XLA_FLAGS="").split()
    assert printed == [str(expected), "True", "--xla_gpu_deterministic_ops=true"]


def test_deterministic_is_refused_once_jax_has_started_a_gpu(monkeypatch):
    import jax

    from dualutils_jax import seeding

    jax.devices()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="before the first JAX operation"):
            seeding.make_deterministic()


def test_a_state_repeats_the_draws_on_whatever_backend_it_was_put(eager):
    du.run.seed_everything(1)
    draw()
    state = du.convert(du.run.rng_state(), eager.backend)
    expected = draw()
    for _ in range(2):
        du.run.set_rng_state(state)
        assert draw() == expected


def test_a_damaged_state_changes_nothing():
    du.run.seed_everything(2)
    damaged = du.run.rng_state()
    damaged["torch"]["cpu"][0] = damaged["torch"]["cpu"][0][:10]
    du.run.seed_everything(3)
    expected = draw()
    du.run.seed_everything(3)
    for state in (damaged, {"python": {}, "numpy": {}}, {"model": 1}, None):
        with pytest.raises((TypeError, ValueError), match=r"state must be what rng_state\(\)"):
            du.run.set_rng_state(state)
    assert draw() == expected


@pytest.mark.skipif(torch.cuda.device_count() >= 64, reason="needs a device to be missing")
def test_a_state_from_more_devices_warns_and_restores_the_rest():
    state = copy.deepcopy(du.run.rng_state())
    expected = draw()
    state["torch"]["cuda"] = [np.zeros(16, np.uint8)] * 64
    with pytest.warns(UserWarning, match="64 cuda devices"):
        du.run.set_rng_state(state)
    assert draw() == expected


def test_a_state_is_restored_under_another_default_device(gpu):
    state, expected = du.run.rng_state(), torch.rand(3)
    for device in ("meta", gpu):
        with torch.device(device):
            du.run.set_rng_state(state)
            du.run.set_rng_state(du.run.rng_state())
        assert torch.equal(torch.rand(3), expected)


@pytest.mark.gpu
def test_a_state_covers_cuda():
    torch.rand(3, device="cuda")
    state = du.run.rng_state()
    expected = torch.rand(3, device="cuda")
    du.run.set_rng_state(state)
    assert torch.equal(torch.rand(3, device="cuda"), expected)


class Draws(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        seed = torch.initial_seed() % 2**30 + torch.utils.data.get_worker_info().id
        expected = random.Random(seed).random(), np.random.RandomState(seed).rand()
        return (random.random(), np.random.rand()), expected


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.slow
def test_workers_differ_from_each_other_and_by_epoch():
    loader = DataLoader(Draws(), None, num_workers=2, worker_init_fn=du.run.worker_init_fn)
    items = [*loader, *loader]
    assert all(drawn == expected for drawn, expected in items)
    assert len({value for drawn, _ in items for value in drawn}) == 8
