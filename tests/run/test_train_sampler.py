# ruff: noqa: NPY002

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import dualutils as du
from dualutils.torch import TrainSampler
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


def test_a_second_pass_warns_but_a_peek_does_not(recwarn):
    loader = TrainSampler(Noisy(), 25, epochs=1).loader()
    next(iter(loader))
    list(loader)
    assert list(recwarn) == []
    with pytest.warns(UserWarning, match="repeating the same batches"):
        list(loader)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_so_does_one_after_a_pass_that_was_cut_short(workers, recwarn):
    sampler = TrainSampler(Noisy(), 25)
    loader = sampler.loader(num_workers=workers)
    next(iter(loader))
    list(itertools.islice(loader, sampler.steps_per_epoch))
    assert [w for w in recwarn if "repeating" in str(w.message)] == []
    with pytest.warns(UserWarning, match="repeating the same batches"):
        next(iter(loader))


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
        (lambda: len(TrainSampler(Noisy(), 8).loader()), "never ends"),
        (lambda: TrainSampler(Noisy(), 8).loader(shuffle=True), "takes no shuffle"),
        (lambda: TrainSampler(Noisy(), 8).loader(in_order=False), "in_order"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
