"""topk, topk_correct and topk_accuracy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import top_k_accuracy_score
from torchmetrics.functional.classification import multiclass_accuracy

from dualutils.metrics import topk, topk_accuracy, topk_correct
from support.reference import reference_cases
from support.runner import assert_identical, snapshot

NAN, INF = math.nan, math.inf
AWKWARD = st.sampled_from([NAN, -NAN, INF, -INF, 0.0, -0.0, 1.0]) | st.integers(-30, 30).map(float)


def ranked(row):
    """The parity rules, in plain Python."""
    return sorted(range(len(row)), key=lambda i: (1, 0) if math.isnan(row[i]) else (0, -row[i]))


@reference_cases("metrics", "topk_accuracy")
def test_reference(run, inputs, expected):
    logits, labels = run.array(inputs["logits"]), run.array(inputs["labels"])
    result = run(lambda z, y: topk_accuracy(z, y, inputs["k"]), logits, labels)
    run.check(result, expected["accuracy"])


def test_agrees_with_scikit_learn_and_torchmetrics(eager):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(300, 20)).astype("f"), rng.integers(0, 20, 300)
    for k in (1, 5):
        ours = topk_accuracy(eager.array(logits), labels, k)
        eager.check(ours, top_k_accuracy_score(labels, logits, k=k))
        theirs = multiclass_accuracy(torch.tensor(logits), torch.tensor(labels), 20, "micro", k)
        eager.check(ours, theirs.item())


@given(
    logits=arrays(np.float32, (4, 16), elements=AWKWARD),
    labels=arrays(np.int64, 4, elements=st.integers(0, 15)),
    k=st.sampled_from([1, 3, 16]),
)
@pytest.mark.slow
def test_any_values_rank_by_the_rules(eager, logits, labels, k):
    order = np.array([ranked(row)[:k] for row in logits.tolist()])
    values, indices = topk(eager.array(logits), k)
    eager.check(indices, order, "index")
    eager.check(values, np.take_along_axis(logits, order, 1), atol=0, rtol=0)
    correct = (order == labels[:, None]).any(1) & ~np.isnan(logits[range(4), labels])
    eager.check(topk_correct(eager.array(logits), labels, k), correct, "bool")


def test_ties_signed_zeros_and_nan(run, dtype):
    rows = [[1.0] * 16, [-0.0, 0.0] * 8, [NAN, -NAN, -INF, -5] + [NAN] * 12, [9] + [NAN] * 15]
    top, correct = run(
        lambda z, y: (topk(z, 3), [topk_correct(z, y, k) for k in (2, 99)]),
        run.array(rows, dtype),
        run.array([2, 1, 2, 1]),
    )
    run.check(top.indices, [[0, 1, 2], [0, 1, 2], [3, 2, 0], [0, 1, 2]], "index")
    run.check(top.values, [[1] * 3, [0] * 3, [-5, -INF, NAN], [9, NAN, NAN]], dtype)
    run.check(correct[0], [False, True, True, False], "bool")
    run.check(correct[1], [True, True, True, False], "bool")


@pytest.mark.parametrize("kind", ["int8", "uint8", "int32"])
def test_integers_rank_without_overflow(eager, kind):
    low, high = np.iinfo(kind).min, np.iinfo(kind).max
    x = eager.array([low, high - 1, high, high], kind)
    eager.check(topk(x, 4).indices, [2, 3, 1, 0], "index")
    eager.check(topk_correct(x, 3, 2), True, "bool")


def test_topk_values_carry_gradients(autodiff):
    x = autodiff.array([[1.0, 3.0, 3.0, 3.0, NAN]])
    autodiff.check(autodiff.grad(lambda x: topk(x, 2).values, x), [[0, 1, 1, 0, 0]])


@pytest.mark.filterwarnings("ignore:k is at least")
def test_cases_that_break_other_tools(run):
    def cases(perfect, labels, second):
        return (
            topk_accuracy(perfect, labels, k=(1, 5)),
            topk_accuracy(perfect, labels[:, None]),
            topk_accuracy(second, labels[:1], k=5),
            topk_accuracy(second, labels[:1], k=(1, 2)),
        )

    results = run(cases, run.array(np.eye(8)), run.array(range(8)), run.array([[2.0, 3.0, 1.0]]))
    for result, expected in zip(results, ([1, 1], 1, 1, [0, 1]), strict=True):
        run.check(result, expected)


def test_masked_rows_may_hold_anything(run):
    logits = run.array([[[0, 1.0], [1, 0]], [[NAN, NAN], [0, INF]]])
    labels = run.array([[1, 1], [-100, 1]])
    before = snapshot((logits, labels))
    accuracy = run.compile(lambda mask: topk_accuracy(logits, labels, mask=mask))
    run.check(accuracy(run.array([True, False])), 0.5)
    run.check(accuracy(run.array([[True, True], [False, True]])), 2 / 3)
    run.check(accuracy(run.array([False, False])), NAN)
    assert_identical((logits, labels), before)


def test_an_empty_batch(run):
    logits, labels = run.array(np.zeros((0, 9))), run.array([], "int32")
    accuracy, top = run(lambda z, y: (topk_accuracy(z, y), topk(z, 2)), logits, labels)
    run.check(accuracy, NAN)
    run.check(top.indices, np.zeros((0, 2)), "index")


@pytest.mark.parametrize("label", [-1, 2])
def test_a_bad_label_raises_on_the_host(eager, label):
    for labels in ([0, label], eager.array([0, label])):
        with pytest.raises(IndexError, match=rf"labels must be in \[0, 2\), got {label}"):
            topk_accuracy(eager.array(np.eye(2)), labels)


def test_a_bad_label_is_wrong_when_traced(traced):
    logits, labels = traced.array(np.eye(2)[[0, 1, 1]]), traced.array([0, -1, 2])
    traced.check(traced(lambda z, y: topk_correct(z, y, 5), logits, labels), [1, 0, 0], "bool")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": [0]}, ValueError, r"labels.*\(3,\).*got \(1,\)"),
        ({"labels": np.eye(3, dtype=int)}, ValueError, "labels"),
        ({"labels": [0.0, 1.0, 2.0]}, TypeError, "labels.*integer"),
        ({"mask": [1.0, 1.0, 0.0]}, TypeError, "mask.*boolean"),
        ({"mask": [True]}, ValueError, r"mask.*\(3,\), got \(1,\)"),
        ({"k": 0}, ValueError, "k must"),
        ({"k": ()}, ValueError, "k must"),
        ({"k": 1.0}, TypeError, "k must"),
    ],
)
def test_bad_input(eager, change, error, message):
    with pytest.raises(error, match=message):
        topk_accuracy(eager.array(np.eye(3)), **{"labels": [0, 1, 2], **change})


def test_topk_cannot_return_more_than_there_is(eager):
    with pytest.raises(ValueError, match=r"k=4.*\(3,\)"):
        topk(eager.array([1.0, 2.0, 3.0]), 4)


@pytest.mark.parametrize("shape", [(50,), (2, 3, 50)])
def test_distinct_values_in_any_number_of_axes(eager, shape):
    x = np.random.default_rng(0).normal(size=shape).astype("f")
    eager.check(topk(eager.array(x), 4).indices, np.argsort(-x)[..., :4], "index")
