# ruff: noqa: NPY002

import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import dualutils as du
from dualutils.torch import TrainSampler
from support.processes import child_environment
from support.runner import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        coins = np.random.randint(2), torch.randint(2, ()).item()
        return torch.tensor([index, *coins, random.random(), np.random.rand(), torch.rand(())])


def mix(samples):
    return torch.stack(samples) * torch.rand(())


def read(dataset=None, *, start=0, seed=0, **options):
    sampler = TrainSampler(dataset or Noisy(), 8, seed=seed, start=start, epochs=3)
    loader = sampler.loader(**options)
    steps = list(loader)
    assert (len(loader), sampler.steps_per_epoch) == (len(steps), 6)
    return tuple(map(torch.stack, zip(*steps, strict=True)))


def test_the_loop_gets_the_indices_of_train_batches():
    batches, indices = read(seed=3, start=2)
    expected = list(du.distributed.train_batches(50, 8, seed=3, start=2, epochs=3))
    assert_identical(indices.numpy(), np.stack([each for each, _ in expected]))
    assert torch.equal(batches[..., 0].long(), indices)
    seed = int(expected[0][1][0])
    assert batches[0, 0, 3] == np.float32(random.Random(seed).random())


@pytest.mark.slow
@pytest.mark.parametrize("collate", [None, mix])
def test_workers_and_the_starting_step_change_nothing(collate):
    whole = read(collate_fn=collate)[0]
    rest = read(start=7, num_workers=2, collate_fn=collate, worker_init_fn=du.run.worker_init_fn)[0]
    assert torch.equal(whole[7:], rest)


def test_draws_differ_by_sample_epoch_and_generator():
    samples = read(Subset(Noisy(), range(50)))[0].reshape(-1, 6)
    assert samples[:, 3:].unique().numel() == samples[:, 3:].numel()
    assert 0.3 < (samples[:, 1] == samples[:, 2]).float().mean() < 0.7


def test_the_loop_s_own_generators_are_untouched():
    before = du.run.rng_state()
    read()
    assert repr(du.run.rng_state()) == repr(before)
    assert_identical(du.run.rng_state()["torch"], before["torch"])


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("epochs", [1, None])
def test_a_second_pass_raises_but_a_peek_does_not(workers, epochs):
    sampler = TrainSampler(Noisy(), 25, epochs=epochs)
    loader = sampler.loader(num_workers=workers)
    first = next(iter(loader))
    again, _ = itertools.islice(loader, sampler.steps_per_epoch)
    assert_identical(again, first)
    with pytest.raises(RuntimeError, match=r"repeat the same batches.*epochs="):
        iter(loader)


def test_a_loader_s_state_is_its_place():
    loader, other = (TrainSampler(Noisy(), 8, epochs=3).loader() for _ in range(2))
    list(itertools.islice(loader, 7))
    other.load_state_dict(loader.state_dict())
    assert (len(other), len(other.dataset)) == (11, 50)
    assert torch.equal(torch.stack([batch for batch, _ in other]), read()[0][7:])


class Worker(Noisy):
    def __getitem__(self, index):
        return self.mark, torch.utils.data.get_worker_info().seed % 2**31


def mark_dataset(worker_id):
    torch.utils.data.get_worker_info().dataset.mark = 7


@pytest.mark.slow
def test_workers_see_the_dataset_and_have_the_run_s_seeds():
    def worker_seed(torch_seed, **arguments):
        torch.manual_seed(torch_seed)
        sampler = TrainSampler(Worker(), 1, **arguments)
        (mark, seed), _ = next(iter(sampler.loader(num_workers=1, worker_init_fn=mark_dataset)))
        assert mark == 7
        return seed.item()

    seeds = [worker_seed(0), worker_seed(1), worker_seed(0, seed=1), worker_seed(0, start=1)]
    assert len(set(seeds)) == 4
    assert worker_seed(0) == seeds[0]


@pytest.mark.slow
def test_workers_outlive_a_signal_to_the_job_and_their_programs_do_not():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("signalled_workers.py")],
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=120,
        start_new_session=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == ["fork", "spawn", "forkserver"]


def test_start_may_be_a_tensor_that_goes_on_counting():
    step = torch.tensor(2)
    sampler = TrainSampler(Noisy(), 8, start=step, epochs=3)
    step += 5
    assert len(sampler) == 16
    assert torch.equal(next(iter(sampler.loader()))[1], read()[1][2])


@pytest.mark.parametrize("argument", ["sampler", "batch_sampler"])
def test_a_loader_that_would_not_seed_is_refused(argument):
    with pytest.raises(TypeError, match=r"TrainSampler\.loader"):
        next(iter(DataLoader([1, 2], **{argument: TrainSampler([1, 2], 1)})))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TrainSampler(50, 8), "dataset must"),
        (lambda: TrainSampler(Noisy(), 51), "global_batch_size"),
        (lambda: len(TrainSampler(Noisy(), 8).loader()), "never end"),
        (lambda: TrainSampler(Noisy(), 8).loader(shuffle=True), "takes no shuffle"),
        (lambda: TrainSampler(Noisy(), 8).loader(in_order=False), "in_order"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
