import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dualutils.generative import inception_score
from support.reference import reference_cases


@reference_cases("generative", "inception_score")
def test_reference(eager, inputs, expected):
    score = inception_score(eager.array(inputs["probabilities"]), inputs["splits"], shuffle=False)
    assert score._asdict() == pytest.approx(expected, rel=1e-4)


@given(st.integers(1, 7), st.integers(0, 30), st.integers(0, 99))
def test_agrees_with_scipy(splits, extra, seed):
    count = splits + extra
    rows = np.random.RandomState(seed).dirichlet(np.ones(6), count)
    parts = [rows[i * count // splits : (i + 1) * count // splits] for i in range(splits)]
    scores = [np.exp(np.mean([stats.entropy(p, part.mean(0)) for p in part])) for part in parts]
    assert inception_score(rows, splits, shuffle=False) == pytest.approx(
        (np.mean(scores), np.std(scores))
    )


def test_probabilities_of_exactly_zero(eager, dtype):
    certain = np.eye(5)[np.arange(40) % 4]
    assert inception_score(eager.array(certain, dtype), shuffle=False) == pytest.approx((4.0, 0.0))


def test_rows_in_class_order_score_as_any_others(eager):
    rows = np.eye(10).repeat(500, axis=0)
    assert inception_score(eager.array(rows)).mean == pytest.approx(10, abs=0.15)
    assert inception_score(rows, shuffle=False).mean == 1


@pytest.mark.parametrize(
    ("rows", "splits", "message"),
    [
        ([0.5, 0.5], 1, r"shape \(samples, classes\)"),
        ([[2.0, -1.0]], 1, "apply a softmax"),
        ([[0.9, 0.8]], 1, "apply a softmax"),
        ([[np.nan, 1.0]], 1, "finite"),
        ([[0.5, 0.5]], 2, "splits must be at most the 1 rows"),
        ([[0.5, 0.5]], 0, "splits must be at least 1"),
    ],
)
def test_bad_input(rows, splits, message):
    with pytest.raises(ValueError, match=message):
        inception_score(rows, splits)
