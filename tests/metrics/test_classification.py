"""Classification, against scikit-learn and torchmetrics."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torchmetrics.functional import classification as tm

from dualutils._core import trees
from dualutils.metrics import Classification
from metrics.cases import CLASSES, assert_scores, evaluate, every_case, make_case, score

NAN = math.nan


def by_scikit_learn(labels, predicted):
    pair, every = (labels, predicted), {"labels": range(CLASSES), "zero_division": 0}
    macro = sk.precision_recall_fscore_support(*pair, average="macro", zero_division=0)
    each = sk.precision_recall_fscore_support(*pair, **every)
    return {
        "accuracy": sk.accuracy_score(*pair),
        "balanced_accuracy": sk.balanced_accuracy_score(*pair),
        **dict(zip(["macro_precision", "macro_recall", "macro_f1"], macro, strict=False)),
        "weighted_f1": sk.f1_score(*pair, average="weighted"),
        "mean_iou": sk.jaccard_score(*pair, average="macro"),
        "mcc": sk.matthews_corrcoef(*pair),
        "kappa": sk.cohen_kappa_score(*pair),
        **dict(zip(["precision", "recall", "f1", "support"], each, strict=True)),
        "iou": sk.jaccard_score(*pair, average=None, **every),
        "confusion": sk.confusion_matrix(*pair, labels=range(CLASSES)),
    }


@every_case
@pytest.mark.filterwarnings("ignore:::sklearn")
@pytest.mark.slow
def test_agrees_with_scikit_learn(eager, name):
    for seed in range(3):
        case = make_case(name, seed)
        expected = by_scikit_learn(case.flat_labels, case.flat_logits.argmax(-1))
        found = score(eager, Classification(CLASSES, matrix=seed == 0), case)
        if seed:
            del expected["confusion"]
        assert found.keys() == expected.keys()
        assert_scores(found, expected, rtol=1e-12, atol=1e-12)
        assert {type(x) for x in found.values()} == {float, np.ndarray}
        assert found["support"].dtype == np.int64


def test_agrees_with_torchmetrics_on_a_segmentation_map():
    case = make_case("map")
    batch = torch.tensor(case.logits), torch.tensor(case.labels).long()
    found = evaluate(Classification(CLASSES), *batch, **case.options)
    expected = {
        "mean_iou": tm.multiclass_jaccard_index(*batch, CLASSES, ignore_index=255),
        "macro_f1": tm.multiclass_f1_score(*batch, CLASSES, ignore_index=255),
    }
    assert_scores(found, expected)
    with_axis = evaluate(Classification(CLASSES), batch[0], batch[1][:, None], **case.options)
    assert_scores(with_axis, expected)


@pytest.mark.parametrize("matrix", [False, True])
def test_nan_logits_rank_last_and_a_row_of_them_is_wrong(eager, matrix):
    logits = eager.array([[NAN, NAN], [NAN, -math.inf], [1.0, NAN]])
    found = evaluate(Classification(2, matrix=matrix), logits, [0, 1, 0])
    assert_scores(found, {"accuracy": 2 / 3, "precision": [1, 1], "recall": [0.5, 1]})


@pytest.mark.parametrize("matrix", [False, True])
def test_a_bad_label_that_could_not_be_seen_is_refused(traced, matrix):
    metric = Classification(2, matrix=matrix)
    batch = traced.array([[1.0, 0.0]] * 4), traced.array([0, -100, 2, 0])
    state = traced(metric.update, metric.init(), *batch)
    with pytest.raises(ValueError, match=r"2 labels were not among.*ignore_index"):
        metric.compute(state)


@pytest.mark.parametrize("matrix", [False, True])
def test_an_ignored_class_that_is_predicted_stays_out_of_the_means(eager, matrix):
    labels = np.arange(2000) % 2 + 1
    logits = eager.array(np.eye(3)[[0, *labels[1:]]])
    found = evaluate(Classification(3, matrix=matrix), logits, labels, ignore_index=0)
    assert_scores(found, {"mean_iou": 0.9995, "accuracy": 0.9995, "macro_precision": 1})


def test_counts_are_exact_past_32_bits(eager):
    metric, logits = Classification(2), eager.array([[1.0, 0.0], [0.0, 1.0], [0.0, 1.0]])
    state = metric.update(metric.init(), logits, [0, 1, 0])
    for _ in range(45):
        state = metric.merge(state, state)
    found = metric.compute(metric.update(state, logits, [0, 0, 0]))
    assert found["support"].tolist() == [2**46 + 3, 2**45]
    assert found["mcc"] == pytest.approx(0.5)


def test_fifty_thousand_classes_take_little_memory(eager):
    metric = Classification(50_000)
    state = metric.update(metric.init(), eager.array(np.eye(2, 50_000)), [0, 49_999])
    assert sum(x.nbytes for x in trees.flatten(state).values()) < 1.3e6
    assert metric.compute(state)["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("logits", "labels", "options", "error", "message"),
    [
        (np.eye(4), [0, 1, 2, 0], {}, ValueError, "num_classes=3 entries.*got 4"),
        (np.eye(3), [0, 1, -100], {}, IndexError, "pass ignore_index=-100"),
        (np.eye(3), [0, 3, -100], {"ignore_index": -100}, IndexError, "got 3$"),
        (np.eye(3), np.eye(3, dtype=int), {}, ValueError, "not one-hot"),
        ([0, 1, 2], [0, 1, 2], {}, ValueError, "a score for every class"),
        (np.ones((2, 3, 4, 5)), np.ones((2, 4, 5), int), {}, ValueError, "pass class_axis="),
        (np.eye(3), [0, 1, 2], {"class_axis": 2}, ValueError, "class_axis=2 is not an axis"),
        (np.eye(3), [0, 1, 2], {"class_axis": 1.0}, TypeError, "class_axis must be an integer"),
        (np.eye(3), [0, 1, 2], {"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
    ],
)
def test_bad_input(eager, logits, labels, options, error, message):
    with pytest.raises(error, match=message):
        evaluate(Classification(3), eager.array(logits), labels, **options)


def test_bad_settings():
    with pytest.raises(ValueError, match="num_classes must be at least 2"):
        Classification(1)
    with pytest.raises(ValueError, match=r"needs a state of 18.6 GiB"):
        Classification(50_000, matrix=True)
