import tracemalloc
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import dualutils as du
from dualutils.generative import _distances, _pairs, kernel_distance, prdc
from generative.material import rounded_matmuls


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_pairs, "BLOCK_ROWS", 64)


def two_sets(real=300, fake=280, dim=8, mean=0.0):
    random = np.random.RandomState(0)
    sets = random.randn(real, dim), 0.8 * random.randn(fake, dim) + 0.4
    return [(x + mean).astype(np.float32) for x in sets]


def clusters(spread, dtype=np.float32, count=200):
    random = np.random.RandomState(0)
    centres = random.randn(5, 64)[np.arange(count) % 5]
    return [(centres + spread * random.randn(count, 64)).astype(dtype) for _ in range(2)]


def exact_mmd(real, fake):
    """In rational numbers, since float64 too loses digits to a large mean."""
    real, fake = (np.vectorize(Fraction)(np.float64(x)) for x in (real, fake))

    def mean_kernel(a, b):
        kernel = (a @ b.T / a.shape[1] + 1) ** 3
        return (kernel[~np.eye(len(a), dtype=bool)] if a is b else kernel).mean()

    return float(mean_kernel(real, real) + mean_kernel(fake, fake) - 2 * mean_kernel(real, fake))


def torchmetrics_mmd(real, fake):
    from torchmetrics.image.kid import poly_mmd

    return poly_mmd(*du.convert([np.float64(real), np.float64(fake)], "torch")).item()


def prdc_by_brute_force(real, fake, k):
    real_radii, fake_radii = (np.sort(cdist(x, x), axis=1)[:, k] for x in (real, fake))
    distances = cdist(real, fake)
    inside = distances < real_radii[:, None]
    recall = (distances < fake_radii).any(axis=1).mean()
    coverage = (distances.min(axis=1) < real_radii).mean()
    return inside.any(axis=0).mean(), recall, inside.sum() / (k * len(fake)), coverage


def test_kid_agrees_with_torchmetrics(eager):
    real, fake = two_sets(300, 300)
    result = kernel_distance(eager.array(real), eager.array(fake))
    assert result == pytest.approx((torchmetrics_mmd(real, fake), 0.0), rel=1e-5)


def test_kid_on_subsets_agrees_with_torchmetrics_on_the_same_draws(eager):
    real, fake = two_sets()
    random = np.random.RandomState(7)
    draws = [[x[random.permutation(len(x))[:44]] for x in (real, fake)] for _ in range(6)]
    estimates = [torchmetrics_mmd(*draw) for draw in draws]
    result = kernel_distance(eager.array(real), fake, subsets=6, subset_size=44, seed=7)
    assert result == pytest.approx((np.mean(estimates), np.std(estimates)), rel=1e-4)


@pytest.mark.parametrize(("mean", "scale"), [(100, 1), (10_000, 1), (0, 1e8), (0, 1e-25)])
@pytest.mark.slow
def test_kid_keeps_its_digits_at_any_mean_and_scale(eager, mean, scale):
    random = np.random.RandomState(0)
    real, fake = (np.float32(mean + scale * random.randn(count, 4)) for count in (40, 33))
    result = kernel_distance(eager.array(real), eager.array(fake))
    assert result.mean == pytest.approx(exact_mmd(real, fake), rel=1e-4, abs=0)


@pytest.mark.usefixtures("small_blocks")
def test_kid_of_unequal_sets():
    real, fake = (np.float64(x) for x in two_sets(270, 30))
    within = [(x @ x.T / 8 + 1)[~np.eye(len(x), dtype=bool)] ** 3 for x in (real, fake)]
    expected = within[0].mean() + within[1].mean() - 2 * ((real @ fake.T / 8 + 1) ** 3).mean()
    assert kernel_distance(real, fake, subset_size=None).mean == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("mean", [0.0, 1000.0])
@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_prdc_agrees_with_brute_force(eager, mean):
    real, fake = two_sets(mean=mean)
    result = prdc(eager.array(real), eager.array(fake))
    assert result == pytest.approx(prdc_by_brute_force(real, fake, 5), abs=1e-12)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("spread", [1e-2, 1e-3, 1e-6])
def test_prdc_of_tight_clusters(eager, spread):
    real, fake = clusters(spread)
    result = prdc(eager.array(real), eager.array(fake))
    assert result == pytest.approx(prdc_by_brute_force(real, fake, 5), abs=1e-12)
    assert 0.8 < result.density < 1.2


def test_prdc_of_clusters_that_are_tight_even_for_float64():
    real, fake = clusters(1e-10, np.float64)
    assert prdc(real, fake) == pytest.approx(prdc_by_brute_force(real, fake, 5), abs=1e-12)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_prdc_of_features_whose_squares_do_not_fit_float32(scale):
    real, fake = (x * np.float32(scale) for x in two_sets(40, 40))
    result = prdc(du.asarray(real, backend="torch"), fake)
    assert result == pytest.approx(prdc_by_brute_force(real, fake, 5), abs=1e-12)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("k", [1, 9, 70, 139])
def test_prdc_with_more_neighbours_than_a_block_has_rows(k):
    real, fake = two_sets(140, 150)
    assert prdc(real, fake, k) == pytest.approx(prdc_by_brute_force(real, fake, k), abs=1e-12)


@pytest.mark.parametrize("kind", ["clusters", "collapsed", "half collapsed"])
@pytest.mark.slow
def test_prdc_subtracts_only_a_few_pairs_for_each_point(monkeypatch, kind):
    real, fake = clusters(1e-3 if kind == "clusters" else 1.0, count=1000)
    if kind != "clusters":
        fake[:: 1 if kind == "collapsed" else 2] = fake.mean(axis=0)
    pairs, exact = [], _distances.exact
    monkeypatch.setattr(_distances, "exact", lambda *x: pairs.append(len(x[1])) or exact(*x))
    assert prdc(real, fake) == pytest.approx(prdc_by_brute_force(real, fake, 5), abs=1e-12)
    assert sum(pairs) < 20 * (len(real) + len(fake))


@pytest.mark.parametrize("score", [prdc, partial(kernel_distance, subset_size=None)])
@pytest.mark.slow
def test_on_a_gpu_with_tf32_no_tile_is_converted_or_waited_for(gpu, monkeypatch, score):
    import torch

    from support.gpu import record

    sets = two_sets(250, 250)
    expected, found = score(*sets), []
    real, fake = (torch.tensor(x).to(gpu) for x in sets)
    for rows in (256, 64):
        monkeypatch.setattr(_pairs, "BLOCK_ROWS", rows)
        with rounded_matmuls(), record() as costs:
            assert score(real, fake) == pytest.approx(expected, rel=1e-5)
        found.append((len(costs.waits), costs.launches.count("_to_copy")))
    assert found[0] == found[1]


def test_prdc_ranks_no_whole_row(monkeypatch):
    import dualutils_numpy

    widths, top_indices = [], dualutils_numpy.top_indices
    monkeypatch.setattr(
        dualutils_numpy, "top_indices", lambda x, k: widths.append(x.shape[1]) or top_indices(x, k)
    )
    prdc(*two_sets(2048, 1024))
    assert max(widths) == 128


def test_prdc_of_shuffled_copies_is_exactly_one(eager):
    real, _ = two_sets()
    assert prdc(eager.array(real), eager.array(real[::-1][:300])) == (1.0, 1.0, 1.0, 1.0)


@given(
    st.integers(1, 4), st.integers(5, 40), st.integers(0, 99), st.sampled_from(["numpy", "torch"])
)
def test_prdc_with_ties_and_repeated_points(k, count, seed, backend):
    random = np.random.RandomState(seed)
    real, fake = random.randint(0, 4, (count, 3)), random.randint(1, 5, (23, 3))
    result = prdc(du.asarray(real, backend=backend), fake, k)
    assert result == pytest.approx(prdc_by_brute_force(real, fake, k), abs=1e-12)


def test_narrow_features_are_widened(eager):
    real, fake = (eager.array(x, "bfloat16") for x in two_sets(300, 300))
    exact = [du.to_numpy(x).astype(np.float64) for x in (real, fake)]
    assert kernel_distance(real, fake).mean == pytest.approx(torchmetrics_mmd(*exact), rel=1e-5)


@pytest.mark.slow
def test_features_sharded_on_a_mesh():
    import jax

    from support import meshes

    real, fake = two_sets(40, 40)
    split = jax.NamedSharding(meshes.make_mesh(), jax.sharding.PartitionSpec(meshes.AXIS))
    sharded = jax.device_put([real, fake], split)
    assert prdc(*sharded) == pytest.approx(prdc_by_brute_force(real, fake, 5), abs=1e-12)
    expected = kernel_distance(real, fake, subsets=2, subset_size=30)
    assert kernel_distance(*sharded, subsets=2, subset_size=30) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("score", [prdc, lambda *sets: kernel_distance(*sets, subset_size=None)])
def test_memory_grows_with_n_and_not_its_square(score):
    peaks = []
    for count in (600, 2400):
        sets = two_sets(count, count)
        tracemalloc.start()
        score(*sets)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 5 * peaks[0]


@pytest.mark.parametrize("score", [prdc, kernel_distance])
@pytest.mark.parametrize(
    ("fake", "message"),
    [
        (np.zeros(9), r"fake must have shape \(samples, features\)"),
        (np.zeros((1, 2)), "at least [26] samples"),
        (np.zeros((9, 3)), "real has 2 features but fake has 3"),
        (np.where(np.eye(9, 2), -np.inf, 0), "fake must be finite"),
        (np.where(np.eye(9, 2), np.nan, 0), "fake must be finite"),
    ],
)
def test_bad_sets(eager, score, fake, message):
    with pytest.raises(ValueError, match=message):
        score(np.zeros((9, 2)), eager.array(fake))
