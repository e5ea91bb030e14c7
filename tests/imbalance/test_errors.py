import importlib
import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mean_absolute_error, mean_squared_error

import dualutils as du
from dualutils.imbalance import shot_metrics, weighted_loss
from support.reference import reference_cases
from support.runner import assert_close

KINDS = ["l1", "mse", "huber", "focal_l1", "focal_mse"]


@reference_cases("imbalance", "weighted_loss")
def test_loss_reference(eager, inputs, expected):
    arrays = [eager.array(inputs[name]) for name in ("predictions", "targets", "weights")]
    eager.check(eager(lambda *a: weighted_loss(*a, kind=inputs["kind"]), *arrays), expected["loss"])


def test_loss_gradients_agree_with_central_differences(autodiff):
    predictions, weights = np.array([-3, -1, -0.4, 0, 0.7, 1, 9]), np.linspace(0.5, 2, 7)

    def losses(rows):
        pairs = enumerate(KINDS)
        return sum([weighted_loss(rows[i], [0.0] * 7, weights, kind=kind) for i, kind in pairs])

    rows = np.stack([predictions] * len(KINDS))
    steps = 1e-7 * np.eye(rows.size).reshape(-1, *rows.shape)
    expected = [(losses(rows + step) - losses(rows - step)) / 2e-7 for step in steps]
    autodiff.check(autodiff.grad(losses, autodiff.array(rows)), np.reshape(expected, rows.shape))


@pytest.mark.parametrize("columns", [(0,), (1,), (2,), (0, 1), (0, 1, 2)])
def test_a_column_is_matched_and_never_broadcast(eager, columns):
    arrays = [eager.array(x) for x in ([1.0, 5.0], [2.0, 2.0], [3.0, 1.0])]
    arrays = [x[:, None] if i in columns else x for i, x in enumerate(arrays)]
    eager.check(weighted_loss(*arrays), 3.0)


def test_loss_is_summed_in_float32(eager, dtype):
    predictions = eager.array(np.full((10, 100), 300.0), dtype)
    eager.check(weighted_loss(predictions, np.zeros((10, 100), int), kind="mse"), 90_000)


def test_masked_rows_reach_neither_loss_nor_gradient(autodiff):
    def loss(predictions, targets, weights, mask):
        return weighted_loss(predictions, targets, weights, kind="focal_mse", mask=mask)

    values = ([3.0, math.nan], [1.0, math.inf], [2.0, math.nan], [True, False])
    arrays = [autodiff.array(x) for x in values]
    autodiff.check(autodiff(loss, *arrays), 8 * math.tanh(0.2))
    autodiff.check(
        autodiff.grad(loss, *arrays), [8 * math.tanh(0.2) + 0.8 / math.cosh(0.2) ** 2, 0]
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_vmap_gives_each_sample_its_gradient(backend, shape, kind):
    framework = importlib.import_module(backend)
    grad = framework.func.grad if backend == "torch" else framework.grad

    def loss(predictions, targets, weights, mask):
        return weighted_loss(predictions, targets, weights, kind=kind, mask=mask)

    values = np.float32([-3, 1, 1.5, 9]).reshape(shape), np.ones(4, "f4"), np.float32([1, 2, 3, 4])
    arrays = du.convert((*values, np.array([True, True, True, False])), backend)
    assert_close(framework.vmap(grad(loss))(*arrays), 3 * grad(loss)(*arrays))


def test_a_loss_over_nothing_is_zero(eager):
    eager.check(weighted_loss(eager.array([]), eager.array([])), 0.0)
    eager.check(weighted_loss(eager.array([1.0]), [0], mask=[False]), 0.0)


def test_bad_loss_input(eager):
    predictions = eager.array([1.0, 2.0])
    with pytest.raises(ValueError, match=r"targets must have one value per sample.*got \(3,\)"):
        weighted_loss(predictions, [1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"weights must have one value per sample.*got \(1,\)"):
        weighted_loss(predictions, predictions, [1.0])
    with pytest.raises(ValueError, match="kind must be one of"):
        weighted_loss(predictions, predictions, kind="l2")


def test_shot_metrics_split_at_100_and_20(eager):
    rng = np.random.default_rng(0)
    train_labels = np.repeat(np.arange(5) + 0.5, [101, 100, 20, 19, 0])
    targets = rng.uniform(-1, 6, 200).astype(np.float32)
    predictions = targets + rng.normal(size=200).astype(np.float32)
    groups = {
        "all": np.full(200, True),
        "many": targets < 1,
        "medium": (targets >= 1) & (targets < 3),
        "few": targets >= 3,
    }
    result = shot_metrics(eager.array(predictions)[:, None], targets, train_labels, range(6))
    assert result.keys() == groups.keys()
    for name, members in groups.items():
        pair = targets[members], predictions[members]
        expected = {
            "mae": mean_absolute_error(*pair),
            "mse": mean_squared_error(*pair),
            "gmean": stats.gmean(np.abs(pair[0] - pair[1])),
            "count": members.sum(),
        }
        assert result[name] == pytest.approx(expected, rel=1e-5)
        assert [type(value) for value in result[name].values()] == [float, float, float, int]


@pytest.mark.parametrize(
    ("thresholds", "counts"), [((2, 3), [1, 2, 1]), ((0, 0), [4, 0, 0]), ([3, 3], [1, 1, 2])]
)
def test_shot_thresholds(thresholds, counts):
    labels = np.arange(4) + 0.5
    train_labels = np.repeat(labels, [1, 2, 3, 4])
    result = shot_metrics(labels, labels, train_labels, range(5), thresholds=thresholds)
    assert [result[group]["count"] for group in ("many", "medium", "few")] == counts


@pytest.mark.parametrize(
    ("thresholds", "error", "message"),
    [
        (20, TypeError, "thresholds must be a pair"),
        ((100, 20), ValueError, r"thresholds\[1\] must be at least 100"),
        ((0.2, 0.8), TypeError, r"thresholds\[0\] must be an integer"),
    ],
)
def test_bad_shot_thresholds(thresholds, error, message):
    with pytest.raises(error, match=message):
        shot_metrics([1.0], [1.0], [1.0], [0, 1], thresholds=thresholds)


def test_shot_metrics_of_an_empty_group_and_an_exact_prediction():
    result = shot_metrics([0.5, 2.5], [0.5, 0.5], [], [0, 1])
    assert result["few"] == {"mae": 1.0, "mse": 2.0, "gmean": 0.0, "count": 2}
    empty = {"mae": math.nan, "mse": math.nan, "gmean": math.nan, "count": 0}
    assert result["many"] == pytest.approx(empty, nan_ok=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [1.0, 2.0], [1.0]), "targets must have one value per sample"),
        (([1.0], [math.nan], [1.0]), "targets must not be NaN"),
        (([1.0], [1.0], [math.nan]), "train_labels must not be NaN"),
    ],
)
def test_bad_shot_metrics_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        shot_metrics(*arguments, [0, 1])
