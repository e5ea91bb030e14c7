"""Calibration and fit_temperature."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.metrics import log_loss
from torchmetrics.functional.classification import multiclass_calibration_error

from dualutils.metrics import Calibration, fit_temperature
from metrics.cases import CLASSES, arrays, assert_scores, evaluate, every_case, make_case, score

NAN, INF = math.nan, math.inf


@every_case
def test_agrees_with_torchmetrics_and_scikit_learn(eager, name):
    for seed in range(3):
        case = make_case(name, seed)
        p, labels = softmax(case.flat_logits, axis=-1), case.flat_labels
        batch = torch.tensor(p), torch.tensor(labels)
        bins = np.ceil(p.max(-1) * 15).astype(int) - 1
        right = p.argmax(-1) == labels
        expected = {
            "ece": multiclass_calibration_error(*batch, CLASSES, norm="l1"),
            "mce": multiclass_calibration_error(*batch, CLASSES, norm="max"),
            "nll": log_loss(labels, p, labels=range(CLASSES)),
            "brier": np.square(p - np.eye(CLASSES)[labels]).sum(-1).mean(),
            "count": np.bincount(bins, minlength=15),
            "confidence": [p.max(-1)[bins == i].mean() if i in bins else NAN for i in range(15)],
            "bin_accuracy": [right[bins == i].mean() if i in bins else NAN for i in range(15)],
        }
        found = score(eager, Calibration(), case)
        assert found.keys() == expected.keys()
        assert_scores(found, expected)


def test_a_confidence_on_an_edge_is_in_the_bin_below(run):
    # Row n has n equal classes and rules out the rest, so its confidence is exactly 1 / n.
    sizes = np.array([1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30, 60])
    logits, metric = np.where(np.arange(60) < sizes[:, None], 7.0, -INF), Calibration(60)
    state = run(metric.update, metric.init(), run.array(logits), run.array([0] * 12))
    found = metric.compute(state)
    assert np.flatnonzero(found["count"]).tolist() == sorted(60 // sizes - 1)
    assert found["nll"] == pytest.approx(np.log(sizes).mean())


@pytest.mark.slow
def test_a_large_batch_keeps_its_digits(eager):
    # Added one after another in float32, these confidences would be off by about 1%.
    logits = eager.array(np.tile(np.float32([math.log(0.9), math.log(0.1)]), (2_000_001, 1)))
    found = evaluate(Calibration(), logits, np.zeros(2_000_001, int))
    assert_scores(found, {"ece": 0.1, "nll": -math.log(0.9)}, rtol=2e-4)


def test_many_batches_keep_their_digits():
    metric, batch = Calibration(), (np.float32([[2.0, 0.0]]), np.array([1]))
    state = metric.update(metric.init(), *batch)
    for _ in range(26):
        state = metric.merge(state, state)
    for _ in range(300):
        state = metric.update(state, *batch)
    assert metric.compute(state)["nll"] == pytest.approx(math.log(1 + math.e**2), rel=2e-7)


def test_probabilities_are_refused_even_on_a_device(run):
    case = make_case("plain")
    with pytest.raises(ValueError, match="they are probabilities"):
        score(run, Calibration(), case._replace(logits=softmax(case.logits, axis=-1)))


def test_a_diverged_model_gives_nan_and_a_bad_label_raises(traced):
    metric = Calibration()
    update = traced.compile(metric.update)

    def result(row, label):
        batch = traced.array([[3.0, 0.0], row]), traced.array([0, label])
        return metric.compute(update(metric.init(), *batch))

    for found in (result([NAN, 0], 1), result([INF, 0], 0)):
        assert_scores(found, dict.fromkeys(["ece", "mce", "nll", "brier"], NAN))
        assert found["count"].sum() == 1
    with pytest.raises(ValueError, match=r"1 labels were not among.*ignore_index"):
        result([2, 0], -100)


def test_an_impossible_label_has_infinite_loss(eager):
    metric = Calibration()
    state = metric.update(metric.init(), eager.array([[0.0, -INF]]), [1])
    found = metric.compute(metric.update(state, eager.array([[0.0, -INF]]), [0]))
    assert_scores(found, {"nll": INF, "ece": 0.5, "brier": 1})


def test_one_logit_is_refused():
    with pytest.raises(ValueError, match="two columns"):
        evaluate(Calibration(), [[2.0], [1.0]], [0, 0])


def best_temperature(logits, labels):
    def loss(log_t):
        return -log_softmax(logits / math.exp(log_t), axis=-1)[range(len(labels)), labels].mean()

    return math.exp(minimize_scalar(loss, (-0.5, 0.5), tol=1e-12).x)


@pytest.mark.parametrize("name", ["plain", "absent", "ties", "masked", "sequence", "map"])
def test_the_temperature_minimises_the_loss(eager, name):
    case = make_case(name)
    logits, labels, mask = arrays(eager, case)
    found = fit_temperature(logits, labels, mask=mask, **case.options)
    assert type(found) is float
    assert found == pytest.approx(best_temperature(case.flat_logits, case.flat_labels), rel=1e-5)


def test_the_temperature_follows_any_scale(eager):
    case = make_case("plain")
    expected = best_temperature(case.flat_logits, case.flat_labels)
    ruled_out = np.pad(case.logits, [(0, 0), (0, 2)], constant_values=-INF)
    for scale in (1e-6, 1, 1e6):
        found = fit_temperature(eager.array(ruled_out * scale), case.labels)
        assert found == pytest.approx(expected * scale, rel=1e-5)


def test_the_temperature_on_a_gpu_and_in_half_precision(gpu):
    case = make_case("plain")
    logits = torch.tensor(case.logits).bfloat16()
    expected = best_temperature(logits.double().numpy(), case.labels)
    found = fit_temperature(logits.to(gpu).requires_grad_(), case.labels)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (np.zeros((0, 2)), [], "no samples"),
        ([[2.0, 0.0], [3.0, 3.0]], [0, 1], "no sample is misclassified"),
        ([[2.0, 0.0], [3.0, 0.0]], [0, 1], "no better than chance"),
        ([[2.0, 0.0], [NAN, 0.0]], [1, 1], "1 samples have a logit of NaN"),
        ([[2.0, 0.0], [-INF, 0.0]], [1, 0], "-inf at their label"),
    ],
)
def test_when_no_temperature_is_best(eager, logits, labels, message):
    with pytest.raises(ValueError, match=message):
        fit_temperature(eager.array(logits), labels)


def test_a_temperature_for_probabilities_is_refused():
    case = make_case("plain")
    with pytest.raises(ValueError, match="they are probabilities"):
        fit_temperature(softmax(case.logits, axis=-1), case.labels)
