import contextlib
import math
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dualutils.imbalance import bin_edges, label_density, lds_weights, shot_metrics

SKEWED = np.random.default_rng(0).gamma(2, 3, 500).astype(np.float32)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize("bins", [1, 7])
def test_a_count_of_bins_agrees_with_numpy(eager, bins):
    edges = bin_edges(eager.array(SKEWED.reshape(100, 5)), bins)
    expected = np.histogram_bin_edges(np.float64(SKEWED), bins)
    np.testing.assert_allclose(edges, expected, strict=True)


@pytest.mark.parametrize("labels", [SKEWED, np.linspace(0, 1, 50)])
def test_auto_takes_the_finer_of_two_rules(labels):
    rules = [np.histogram_bin_edges(np.float64(labels), rule) for rule in ("fd", "sturges")]
    np.testing.assert_allclose(bin_edges(pd.Series(labels)), max(rules, key=len))


def test_whole_numbers_get_bins_that_hold_equally_many():
    assert bin_edges(np.float32([2, -1, 2])).tolist() == [-1.5, -0.5, 0.5, 1.5, 2.5]
    for span, width in [(200, 1), (201, 2), (1000, 5)]:
        counts = label_density(np.arange(span), bin_edges(np.arange(span)))
        assert len(counts) == math.ceil(span / width)
        assert set(counts[:-1]) == {width}


def test_outliers_constants_and_infinities():
    assert len(bin_edges(np.append(SKEWED, 1e15))) == 201
    assert bin_edges([0.25, 0.25]).tolist() == [-0.25, 0.75]
    assert bin_edges([-math.inf, 0.5, 1.5, math.inf], 2).tolist() == [0.5, 1, 1.5]


@given(st.lists(st.integers(-(10**5), 10**5), min_size=1, max_size=40), st.sampled_from([1, 0.3]))
def test_the_edges_cover_the_labels(numbers, scale):
    labels = scale * np.array(numbers)
    edges = bin_edges(labels)
    assert edges[0] <= labels.min() <= labels.max() <= edges[-1]
    with no_warning():
        lds_weights(labels, edges)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([],), ValueError, "at least one finite number"),
        (([1.0, math.nan],), ValueError, "labels must not be NaN, got NaN at position 1"),
        (([1.7e9, 1.7e9 + 10],), ValueError, "too close together for 11 bins in float32"),
        (([1.0], 0), ValueError, "bins must be at least 1"),
        (([1.0], 2.5), TypeError, "bins must be an integer"),
        (([1.0], "fd"), ValueError, "bins must be one of"),
        ((["a"],), TypeError, "labels must hold numbers"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        bin_edges(*arguments)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (SKEWED + 100, "over a quarter of labels lie outside the edges"),
        (SKEWED - np.median(SKEWED), "over a quarter of labels lie outside the edges"),
        (SKEWED / 100, "all labels lie in one of the 30 bins"),
    ],
)
def test_edges_that_miss_the_labels_are_refused(eager, labels, message):
    with pytest.raises(ValueError, match=f"{message}.*bin_edges"):
        lds_weights(eager.array(labels), range(31))
    with pytest.raises(ValueError, match=message.replace("labels", "train_labels")):
        shot_metrics([1.0], [1.0], eager.array(labels), range(31))


def test_edges_that_miss_unseen_labels_give_nan(gpu):
    def weights(labels):
        return lds_weights(labels, range(3))

    for labels, missed in [([0.5, 1.5, 9], True), ([0.1, 0.2, 0.3], True), ([0.5, 1, 2], False)]:
        for found in (weights(torch.tensor(labels).to(gpu)), jax.jit(weights)(np.array(labels))):
            assert np.isnan(found.tolist()).tolist() == [missed] * 3


def test_a_tail_in_the_end_bin_is_no_mistake(eager):
    with no_warning():
        lds_weights(eager.array(SKEWED), range(12))
        lds_weights(eager.array(SKEWED), [-math.inf, 1, math.inf])
        lds_weights(eager.array([0.5, 0.5]), range(3))
