"""real_fake_accuracy and auroc."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import roc_auc_score
from torchmetrics.functional.classification import binary_auroc

from dualutils.metrics import auroc, real_fake_accuracy
from support.reference import reference_cases

NAN, INF = math.nan, math.inf


def check_fields(run, result, expected):
    for name, actual, value in zip(result._fields, result, expected, strict=True):
        run.check(actual, value, "index" if name.endswith("count") else "float32")


@reference_cases("metrics", "real_fake_accuracy")
def test_real_fake_reference(run, inputs, expected):
    result = run(real_fake_accuracy, run.array(inputs["logits"]), run.array(inputs["labels"]))
    check_fields(run, result, [expected[name] for name in result._fields])


def test_an_absent_class_is_nan(eager):
    result = real_fake_accuracy(eager.array([[1.0, 0.0], [0.0, 1.0]]), [[0], [0]])
    check_fields(eager, result, [0.5, 0.5, NAN, 2, 0])


def test_one_half_is_fake_and_nan_is_wrong(run, dtype):
    logits = run.array([[1, 1], [1, 1], [NAN, 0], [NAN, 0], [INF, 0], [0, -INF], [NAN, 0]], dtype)
    labels, mask = run.array([0, 7, 0, 1, 0, 0, 1]), run.array([True] * 6 + [False])
    result = run(lambda z, y, m: real_fake_accuracy(z, y, mask=m), logits, labels, mask)
    check_fields(run, result, [2 / 6, 1 / 4, 1 / 2, 4, 2])


def test_one_logit_column_is_an_error(eager):
    with pytest.raises(ValueError, match=r"at least 2 classes, got \(2, 1\)"):
        real_fake_accuracy(eager.array([[1.0], [0.0]]), [0, 1])


@reference_cases("metrics", "auroc")
def test_auroc_reference(run, inputs, expected):
    scores, labels = run.array(inputs["scores"]), run.array(inputs["labels"])
    run.check(run(auroc, scores, labels), expected["auroc"])


@given(
    scores=arrays(np.float32, 12, elements=st.sampled_from([NAN, INF, -INF, 0.0, -0.0, 1.0, 2.0])),
    labels=arrays(np.int64, 12, elements=st.integers(0, 1), fill=st.nothing()),
    mask=arrays(bool, 12, elements=st.sampled_from([True, True, False]), fill=st.nothing()),
)
@pytest.mark.filterwarnings("ignore:auroc needs positives")
def test_auroc_counts_pairs(eager, scores, labels, mask):
    finite = np.nan_to_num(scores, nan=-9, neginf=-8, posinf=8)
    gaps = finite[mask & (labels != 0), None] - finite[mask & (labels == 0)]
    expected = np.mean((gaps > 0) + (gaps == 0) / 2) if gaps.size else NAN
    eager.check(auroc(eager.array(scores), labels, mask=mask), expected)


def test_auroc_of_more_pairs_than_fit_32_bits(eager):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 200_000)
    scores = np.float32(np.round(rng.normal(labels), 2))
    ours = auroc(eager.array(scores), labels)
    eager.check(ours, roc_auc_score(labels, scores), rtol=1e-6, atol=0)
    eager.check(ours, binary_auroc(torch.tensor(scores), torch.tensor(labels)).item())


def test_auroc_takes_columns_and_half_precision(run, dtype):
    scores, labels = run.array([[0.1], [0.4], [0.4], [0.9]], dtype), run.array([0, 0, 1, 1], "bool")
    run.check(run(auroc, scores, labels), 0.875)


def test_auroc_of_nothing_and_of_the_wrong_shape(eager):
    eager.check(auroc(eager.array([]), []), NAN)
    with pytest.raises(ValueError, match="labels"):
        auroc(eager.array(np.eye(2)), [0, 1, 1])
