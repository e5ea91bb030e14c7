import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import dualutils as du
from dualutils.generative import kernel_distance, prdc


def two_sets(real=300, fake=280, dim=8, mean=0.0):
    random = np.random.RandomState(0)
    sets = random.randn(real, dim), 0.8 * random.randn(fake, dim) + 0.4
    return [(x + mean).astype(np.float32) for x in sets]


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


def test_kid_of_unequal_sets():
    real, fake = (np.float64(x) for x in two_sets(270, 30))
    within = [(x @ x.T / 8 + 1)[~np.eye(len(x), dtype=bool)] ** 3 for x in (real, fake)]
    expected = within[0].mean() + within[1].mean() - 2 * ((real @ fake.T / 8 + 1) ** 3).mean()
    assert kernel_distance(real, fake, subset_size=None).mean == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("mean", [0.0, 1000.0])
@pytest.mark.slow
def test_prdc_agrees_with_brute_force(eager, mean):
    real, fake = two_sets(mean=mean)
    result = prdc(eager.array(real), eager.array(fake))
    assert result == pytest.approx(prdc_by_brute_force(real, fake, 5), abs=1e-12)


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


def test_features_sharded_on_an_explicit_mesh():
    import jax

    from support import meshes

    real, fake = two_sets(40, 40)
    split = jax.NamedSharding(meshes.make_mesh(), jax.P(meshes.AXIS))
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
        (np.full((9, 2), np.nan), "fake must be finite"),
    ],
)
def test_bad_sets(score, fake, message):
    with pytest.raises(ValueError, match=message):
        score(np.zeros((9, 2)), fake)
