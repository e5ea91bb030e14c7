"""Regression, against scikit-learn and SciPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn import metrics as sk

from dualutils.metrics import Regression
from metrics.cases import assert_scores, evaluate

NAN = math.nan
METRIC = Regression()


def by_the_peers(predictions, targets):
    pair = [np.float64(x).reshape(len(x), -1) for x in (targets, predictions)]
    return {
        "mae": sk.mean_absolute_error(*pair),
        "mse": sk.mean_squared_error(*pair),
        "rmse": math.sqrt(sk.mean_squared_error(*pair)),
        "r2": sk.r2_score(*pair),
        "pearson": pearsonr(*pair).statistic.mean(),
    }


def make(shape, mean, dtype=np.float32):
    rng = np.random.default_rng(0)
    targets = rng.normal(mean, 1, shape)
    return dtype(targets + rng.normal(0.2, 0.5, shape)), dtype(targets)


@pytest.mark.parametrize("mean", [0, 1000, -100_000])
def test_masked_batches_add_up_at_any_mean(run, mean):
    predictions, targets = make((6, 20, 3), mean)
    mask = np.random.default_rng(1).random((6, 20)) < 0.7
    mask[0] = False
    targets[~mask] = NAN
    update = run.compile(lambda state, p, t, m: METRIC.update(state, p, t, mask=m))
    halves = [METRIC.init(like=run.array(0.0)) for _ in range(2)]
    for i, batch in enumerate(zip(predictions, targets, mask, strict=True)):
        halves[i % 2] = update(halves[i % 2], *map(run.array, batch))
    found = METRIC.compute(METRIC.merge(METRIC.init(), METRIC.merge(*halves)))
    assert_scores(found, by_the_peers(predictions[mask], targets[mask]), rtol=2e-6, atol=0)
    assert {type(x) for x in found.values()} == {float}


def test_a_large_batch_and_many_small_ones(eager):
    predictions, targets = make(1_000_000, 1000)
    found = evaluate(METRIC, eager.array(predictions), targets)
    assert_scores(found, by_the_peers(predictions, targets))
    state = METRIC.init()
    for i in range(200):
        state = METRIC.update(state, eager.array(predictions[i]), targets[i])
    assert_scores(METRIC.compute(state), by_the_peers(predictions[:200], targets[:200]))


def test_float64_keeps_what_float32_could_not_hold():
    predictions, targets = make(100, 1e8, np.float64)
    state = METRIC.update(METRIC.init(), predictions[:50], targets[:50])
    state = METRIC.update(state, predictions[50:], targets[50:])
    assert state.origin.dtype == np.float32
    assert_scores(METRIC.compute(state), by_the_peers(predictions, targets))


def test_columns_are_matched_and_never_broadcast(eager, dtype):
    predictions, targets = np.array([1.0, 2, 4]), np.array([1, 3, 4])
    for p, t in [(predictions[:, None], targets), (predictions, targets[:, None])]:
        found = evaluate(METRIC, eager.array(p, dtype), t)
        assert_scores(found, by_the_peers(predictions, targets))
    with pytest.raises(ValueError, match="targets must have one value per sample"):
        evaluate(METRIC, eager.array(np.ones((3, 3))), targets)


@pytest.mark.parametrize(
    ("predictions", "targets", "message", "expected"),
    [
        ([1.0], [3.0], "targets are all equal", {"mae": 2, "r2": NAN, "pearson": NAN}),
        ([0.1] * 41, [0.1] * 41, "targets are all equal", {"mse": 0, "r2": 1, "pearson": NAN}),
        ([1.0, 2, 3], [0.7] * 3, "targets are all equal", {"r2": 0, "pearson": NAN}),
        ([2.0] * 3, [1.0, 2, 3], "predictions are all equal", {"r2": 0, "pearson": NAN}),
    ],
)
def test_scores_without_meaning_warn(eager, predictions, targets, message, expected):
    with pytest.warns(UserWarning, match=message):
        assert_scores(evaluate(METRIC, eager.array(predictions), eager.array(targets)), expected)


def test_nothing(eager):
    assert all(map(math.isnan, evaluate(METRIC, eager.array([]), []).values()))


def test_a_model_that_ignores_its_input_explains_nothing(eager):
    rng = np.random.default_rng(0)
    targets = np.float32(rng.normal([0, 10, 20], 1, (500, 3)))
    predictions = np.float32(rng.normal([0, 10, 20], 0.01, (500, 3)))
    found = evaluate(METRIC, eager.array(predictions), targets)
    assert abs(found["r2"]) < 0.01
    assert_scores(found, by_the_peers(predictions, targets))
    pooled = evaluate(Regression(num_outputs=1), eager.array(predictions), targets)
    assert_scores(pooled, by_the_peers(predictions.ravel(), targets.ravel()))


def test_outputs_that_are_in_doubt_must_be_named():
    predictions, targets = make((4, 5, 3), 0)
    with pytest.raises(ValueError, match=r"can be read two ways.*num_outputs=3"):
        evaluate(METRIC, predictions, targets)
    with pytest.raises(ValueError, match="num_outputs=5 entries"):
        evaluate(Regression(5), predictions, targets)
    expected = by_the_peers(predictions.reshape(20, 3), targets.reshape(20, 3))
    assert_scores(evaluate(Regression(3), predictions, targets), expected)


def test_batches_of_different_widths_are_refused(run):
    predictions, targets = make((9, 4), 0)
    mask = np.random.default_rng(0).random((9, 4)) < [0, 0.5, 0.7, 1]

    def seen(metric, *parts):
        state = metric.init()
        for at in parts:
            state = run(metric.update, state, run.array(predictions[at]), run.array(targets[at]))
        return state

    rows = seen(METRIC, np.s_[:8])
    for state in (seen(METRIC, np.s_[:8], 8), METRIC.merge(seen(METRIC, np.s_[:, :3]), rows)):
        with pytest.raises(ValueError, match=r"different numbers of outputs.*num_outputs="):
            METRIC.compute(state)
    named = Regression(4)
    assert_scores(named.compute(seen(named, np.s_[:8], 8)), by_the_peers(predictions, targets))
    # Neither uneven counts nor an empty batch is another width.
    state = METRIC.update(METRIC.update(METRIC.init(), [], []), predictions, targets, mask=mask)
    assert_scores(METRIC.compute(state), {"mae": abs(predictions - targets)[mask].mean()})


def test_a_nan_prediction_gives_nan_and_a_nan_target_raises(eager):
    assert all(map(math.isnan, evaluate(METRIC, eager.array([1.0, NAN]), [1.0, 2]).values()))
    with pytest.raises(ValueError, match=r"a target was NaN.*mask="):
        evaluate(METRIC, eager.array([1.0, 2]), [1.0, NAN])


@pytest.mark.slow
def test_four_million_batches_do_not_drift():
    predictions, targets = make((1024, 2), 1000)
    predictions += np.linspace(0, 3, 1024, dtype=np.float32)[:, None]

    def add(i, state):
        row = i // 4096  # The errors grow, so that the late batches matter.
        return metric.update(state, jnp.asarray(predictions)[row], jnp.asarray(targets)[row])

    metric = Regression(num_outputs=1)
    found = metric.compute(jax.lax.fori_loop(0, 4096 * 1024, add, metric.init()))
    assert_scores(found, by_the_peers(predictions.ravel(), targets.ravel()), rtol=1e-5, atol=0)
