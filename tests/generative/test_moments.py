import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dualutils as du
from dualutils.generative import Moments
from generative.material import rounded_matmuls
from support import meshes
from support.runner import assert_identical, snapshot


def rows(count, dim=4, mean=0.0, seed=0):
    random = np.random.RandomState(seed)
    mixing = np.eye(dim) + 0.3 * random.randn(dim, dim)
    return (mean + random.randn(count, dim) @ mixing).astype(np.float32)


def assert_describes(state, features, atol=1e-5):
    features = features.astype(np.float64)
    result = Moments(features.shape[1]).compute(state)
    assert result.count == len(features)
    assert result.mu.dtype == result.sigma.dtype == np.float64
    np.testing.assert_allclose(result.mu, features.mean(axis=0), rtol=0, atol=atol)
    np.testing.assert_allclose(result.sigma, np.cov(features.T), rtol=0, atol=atol)
    np.testing.assert_array_equal(result.sigma, result.sigma.T)


@pytest.mark.slow
def test_accurate_when_the_mean_is_a_thousand_times_the_spread(run):
    features, moments = rows(4000, mean=1000.0), Moments(4)
    update, state = run.compile(moments.update), moments.init(like=run.array(0.0))
    for batch in np.split(features, 200):
        state = update(state, run.array(batch))
    assert_describes(state, features)


@pytest.mark.slow
def test_the_state_is_float32_and_the_old_one_is_untouched(eager, dtype):
    features, moments = eager.array(rows(30), dtype), Moments(4)
    first = moments.update(moments.init(), features[:10])
    before = snapshot(first)
    state = moments.update(first, features[10:])
    assert_identical(first, before)
    assert {du.to_numpy(x).dtype.name for x in state} == {"int32", "float32"}
    assert_describes(state, du.to_numpy(features))


def test_float64_features_keep_their_precision():
    features, moments = np.random.RandomState(0).randn(100, 4) + 1000, Moments(4)
    halves = [moments.update(moments.init(), half) for half in (features[:30], features[30:])]
    assert_describes(moments.merge(*halves), features, atol=1e-11)


def test_masked_rows_may_hold_anything(run):
    features, moments = rows(12, mean=50.0), Moments(4)
    update = run.compile(lambda state, x, mask: moments.update(state, x, mask=mask))
    state = moments.init(like=run.array(0.0))
    masks = [np.zeros(12, bool), np.arange(12) % 3 > 0, np.zeros(12, bool)]
    for mask in masks:
        state = update(state, run.array(np.where(mask[:, None], features, np.nan)), run.array(mask))
    assert_describes(state, features[masks[1]])


@given(st.lists(st.sampled_from([0, 1, 7]), min_size=1, max_size=5), st.integers(0, 6))
@pytest.mark.slow
def test_any_batching_and_merging_gives_the_same(eager, sizes, cut):
    # Each batch has another mean, as in a data set that is sorted by class.
    batches = [rows(size, mean=1000.0 + i, seed=i) for i, size in enumerate([*sizes, 7])]
    moments = Moments(4)
    a, b = (
        functools.reduce(moments.update, map(eager.array, part), moments.init())
        for part in (batches[:cut], batches[cut:])
    )
    assert_describes(moments.merge(a, b), np.concatenate(batches))


def test_compiles_with_inductor(inductor):
    features, moments = rows(16), Moments(4)
    state = inductor(moments.update, moments.init(inductor.array(0.0)), inductor.array(features))
    assert_describes(state, features)


def test_autocast_and_gradients_do_not_reach_the_state():
    import torch

    features, moments = rows(64, mean=10.0), Moments(4)
    with torch.autocast("cpu", torch.bfloat16):
        state = moments.update(moments.init(), torch.tensor(features, requires_grad=True))
    assert not any(x.requires_grad for x in state)
    assert_describes(state, features)


@meshes.every_style
@pytest.mark.slow
def test_across_a_mesh_with_an_uneven_mask(style):
    features, moments = rows(16, mean=1000.0), Moments(4)
    mask = np.arange(16) > 5

    def step(state, batch):
        for _ in range(2):
            state = moments.update(state, batch[0], mask=batch[1], across=meshes.AXIS)
        return state

    state = meshes.run_sharded(style, step, moments.init(), (features, mask))
    assert_describes(state, np.tile(features[mask], (2, 1)))


def test_warns_unless_there_are_more_samples_than_features():
    moments = Moments(4)
    with pytest.warns(UserWarning, match="4 samples give a singular covariance for 4 features"):
        moments.compute(moments.update(moments.init(), rows(4)))
    with pytest.warns(UserWarning, match="0 samples"):
        empty = moments.compute(moments.init())
    assert np.isnan(empty.mu).all()
    assert np.isnan(empty.sigma).all()


@pytest.mark.parametrize("shape", [(8,), (4,), (8, 3), (8, 4, 1, 1)])
def test_features_must_be_rows(eager, shape):
    with pytest.raises(ValueError, match=r"features must have shape \(samples, 4\)"):
        Moments(4).update(Moments(4).init(), eager.array(np.zeros(shape)))


def test_foreign_states_are_refused():
    with pytest.raises(ValueError, match=r"does not belong to Moments\(dim=4\)"):
        Moments(4).merge(Moments(4).init(), Moments(3).init())
    with pytest.raises(TypeError, match="state must be the MomentsState"):
        Moments(4).compute(du.metrics.Mean().init())
    state = Moments(4).init()
    with pytest.raises(ValueError, match="2 replicas"):
        Moments(4).compute(type(state)(*(np.stack([x, x]) for x in state)))


def test_a_saved_state_of_version_0_1_still_reads():
    fields = {"tally": [0, 3], "origin": [8.0], "offset": [0.5], "scatter": [[6.0]]}
    state = type(Moments(1).init())(**{name: np.array(x) for name, x in fields.items()})
    result = Moments(1).compute(state, protocol="mine")
    assert (result.mu[0], result.sigma[0, 0], result.count, result.protocol) == (8.5, 3, 3, "mine")


@pytest.mark.gpu
def test_tf32_does_not_reach_the_state():
    import torch

    features, moments = rows(512, dim=64), Moments(64)
    with rounded_matmuls():
        state = moments.update(moments.init(), torch.tensor(features).cuda())
    assert_describes(state, features, atol=1e-4)
