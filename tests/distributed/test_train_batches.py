import collections
import itertools
import math

import numpy as np
import pytest
from scipy import stats

import dualutils as du
from dualutils.distributed import _batches


def take(steps, *arguments, **options):
    """The first steps' indices and seeds, each as a (steps, batch) array."""
    batches = itertools.islice(du.distributed.train_batches(*arguments, **options), steps)
    return tuple(map(np.stack, zip(*batches, strict=True)))


def splitmix(key, counter):
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def sample_in_plain_python(n, batch_size, seed, step, column):
    epoch, row = divmod(step, n // batch_size)
    key, side = splitmix(splitmix(0, seed), epoch), max(math.isqrt(n) + 1, 8)
    index = row * batch_size + column
    while True:
        left, right = divmod(index, side)
        for number in range(12):
            left, right = right, (left + splitmix(key, right + number * 2**32) // 2) % side
        if (index := left * side + right) < n:
            return index, splitmix(2**64 - 1 - key, index) >> 32


@pytest.mark.parametrize(
    ("n", "seed", "step"), [(10, 0, 0), (1281167, 7, 10**9), (2**62 - 1, 2**64 - 1, 2**62 - 1)]
)
def test_the_order_never_changes_and_owes_nothing_to_numpy(n, seed, step):
    assert splitmix(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's well-known first output.
    indices, seeds = next(du.distributed.train_batches(n, 4, seed=seed, start=step))
    assert (indices.dtype, seeds.dtype) == (np.int64, np.uint32)
    expected = [sample_in_plain_python(n, 4, seed, step, column) for column in range(4)]
    assert list(zip(indices.tolist(), seeds.tolist(), strict=True)) == expected


@pytest.mark.parametrize(("n", "size"), [(1, 1), (7, 7), (64, 8), (103, 10), (10007, 5000)])
def test_an_epoch_repeats_no_sample_and_drops_only_the_remainder(n, size):
    indices, _ = take(None, n, size, epochs=3)
    assert indices.shape == (3 * (n // size), size)
    for epoch in indices.reshape(3, -1):
        assert len(set(epoch)) == n // size * size
        assert set(epoch) <= set(range(n))


@pytest.mark.parametrize("start", [1, 10, 409, 599])
def test_a_later_start_gives_the_rest(start):
    whole, rest = take(None, 103, 10, epochs=60), take(None, 103, 10, epochs=60, start=start)
    np.testing.assert_array_equal(np.array(whole)[:, start:], rest)


def test_start_may_be_any_backend_s_scalar(eager):
    np.testing.assert_array_equal(take(2, 10, 2, start=eager.array(3)), take(2, 10, 2, start=3))
    for wrong in (3.0, [3, 4], True):
        with pytest.raises(TypeError, match="start must be an integer"):
            du.distributed.train_batches(10, 2, start=eager.array(wrong))


def test_the_length_is_the_number_of_steps_left():
    batches = du.distributed.train_batches(103, 10, epochs=2, start=3)
    assert len(batches) == 17
    next(batches)
    assert len(batches) == len(list(batches)) == 16
    with pytest.raises(TypeError, match="never end"):
        len(du.distributed.train_batches(103, 10))


def test_nothing_is_left_after_the_last_epoch():
    for start in (20, 21):
        assert list(du.distributed.train_batches(103, 10, epochs=2, start=start)) == []


@pytest.mark.parametrize("size", [2, 3, 12])
def test_the_shares_join_to_the_same_batch(size, monkeypatch):
    whole, shares = take(20, 103, 12, start=5), []
    monkeypatch.setattr(_batches, "world_size", lambda: size)
    for rank in range(size):
        monkeypatch.setattr(_batches, "rank", lambda rank=rank: rank)
        shares.append(take(20, 103, 12, start=5))
    np.testing.assert_array_equal(np.concatenate(shares, axis=-1), whole)
    with pytest.raises(ValueError, match=f"multiple of the {size} processes, got 13"):
        du.distributed.train_batches(103, 13)


def test_every_order_of_a_small_dataset_is_as_likely():
    counts = collections.Counter(map(tuple, take(6000, 5, 5)[0].tolist()))
    assert len(counts) == 120
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_neighbours_epochs_and_seeds_are_unrelated():
    n = 20000
    (first, second), (other,) = take(2, n, n)[0], take(1, n, n, seed=1)[0]
    pairs = [(first, np.arange(n)), (first, np.roll(first, 1)), (first, second), (second, other)]
    for a, b in pairs:
        table = np.histogram2d(a, b, bins=16)[0]
        assert stats.chi2_contingency(table).pvalue > 0.001


def test_each_sample_has_a_new_seed_in_each_epoch():
    _, seeds = take(None, 50, 10, epochs=40)
    assert len(np.unique(seeds)) == seeds.size
    assert stats.kstest(seeds.ravel() / 2**32, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"n": 0}, "n must"),
        ({"n": 2**62}, "n must"),
        ({"global_batch_size": 11}, "at most n"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"start": 1.0}, "start"),
        ({"epochs": -1}, "epochs"),
    ],
)
def test_bad_arguments_are_named_before_the_first_batch(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        du.distributed.train_batches(**{"n": 10, "global_batch_size": 2} | arguments)
