import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal, stats

import dualutils as du
from dualutils.imbalance import kernel_window, label_density, lds_weights
from support.reference import reference_cases


@reference_cases("imbalance", "kernel_window")
def test_window_reference(inputs, expected):
    window = kernel_window(**inputs)
    np.testing.assert_allclose(window, np.array(expected["window"]), rtol=1e-7, strict=True)


@given(st.integers(0, 8), st.floats(0.05, 10))
def test_windows_agree_with_scipy(half, sigma):
    size = 2 * half + 1
    blurred = ndimage.gaussian_filter1d(signal.unit_impulse(size, "mid"), sigma)
    oracles = {
        "gaussian": blurred / blurred.max(),
        "normal": signal.windows.gaussian(size, sigma),
        "triang": signal.windows.triang(size),
        "laplace": 2 * sigma * stats.laplace.pdf(np.arange(-half, half + 1), scale=sigma),
    }
    for kind, expected in oracles.items():
        window = kernel_window(kind, size, sigma)
        np.testing.assert_allclose(window, expected, rtol=1e-9, atol=1e-300, err_msg=kind)
        np.testing.assert_array_equal(window, window[::-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 4}, "size must be odd"),
        ({"size": -1}, "size must be at least 1"),
        ({"bins": 2}, "bins must be odd"),
        ({"sigma": 0}, "sigma must be"),
        ({"sigma": -1.0}, "sigma must be"),
        ({"kind": "box"}, "kind must be one of"),
    ],
)
def test_bad_window_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        kernel_window(**arguments)


@reference_cases("imbalance", "lds_weights")
def test_weights_reference(eager, inputs, expected):
    counts = np.array(inputs["count_of_each_age"])
    weights = lds_weights(
        eager.array(np.repeat(np.arange(121), counts)),
        np.arange(122),
        reweight=inputs["reweight"],
        window=inputs["window"] and kernel_window(**inputs["window"]),
    )
    eager.check(weights, np.repeat(expected["weight_of_each_age_present"], counts[counts > 0]))


def test_integer_counts_are_smoothed_as_floats(eager):
    density = label_density(eager.array([1, 3, 3, 3, 3, 3]), range(5), window=(0.5, 1, 0.5))
    eager.check(density, [0.5, 1, 3, 5])


@settings(max_examples=6)
@given(
    st.integers(1, 12),
    st.sampled_from([1, 3, 9]),
    st.sampled_from(["sqrt_inv", "inverse"]),
    st.sampled_from([None, (5, 20), (0, 3), (2, math.inf)]),
)
def test_weights_agree_with_scipy(eager, bins, taps, reweight, clip):
    rng = np.random.default_rng(bins)
    labels = rng.normal(size=80).astype(np.float32)
    edges, window = np.sort(rng.uniform(-2, 2, bins + 1)), rng.uniform(0.1, 1, taps)
    found = stats.binned_statistic(labels.clip(edges[0], edges[-1]), None, "count", edges)
    counts = found.statistic if clip is None else found.statistic.clip(*clip)
    counts = np.sqrt(counts) if reweight == "sqrt_inv" else counts
    expected = 1 / ndimage.convolve1d(counts, window, mode="constant")[found.binnumber - 1]
    edges = [-math.inf, *edges[1:-1], math.inf]  # Many labels lie beyond the ends, on purpose.
    weights = lds_weights(eager.array(labels), edges, reweight=reweight, window=window, clip=clip)
    eager.check(weights, expected / expected.mean())


def test_bins_are_closed_below_and_the_ends_take_what_lies_beyond(eager):
    labels = [-math.inf, -5, -1, -0.0, 0, 0.1, 0.3, 7, math.inf]
    eager.check(label_density(eager.array(labels), [-1, 0, 0.1, 0.2, 0.3]), [3, 2, 1, 3])


def test_labels_meet_edges_in_float32(eager):
    # As float64 numbers, 0.3 lies below the edge 0.1 * 3.
    with du.use_backend(eager.backend):
        eager.check(label_density([0.3], [0, 0.1 * 3, 1]), [0, 1])


def test_labels_and_edges_come_from_anywhere(eager):
    labels, expected = [0.5, 0.7, 1.5], [0.75, 0.75, 1.5]
    column = pd.Series(labels, index=[7, 3, 5])
    with du.use_backend(eager.backend):
        for source in (labels, column, column.astype("Float64"), eager.array(labels, "bfloat16")):
            eager.check(lds_weights(source, eager.array([0, 1, 2]), reweight="inverse"), expected)
        weights = lds_weights(column.to_frame(), pd.Series([0, 1, 2]), reweight="inverse")
        eager.check(weights, np.c_[expected])
        eager.check(lds_weights([], [0, 1]), [])


@pytest.mark.parametrize("function", [lds_weights, label_density])
def test_a_nan_label_raises(eager, function):
    with pytest.raises(ValueError, match="labels must not be NaN, got NaN at position 1"):
        function(eager.array([0.5, math.nan]), [0, 1])


def test_a_nan_label_under_jit_spoils_only_its_own_weight():
    import jax

    weigh = jax.jit(lambda labels: lds_weights(labels, [0, 1, 2], reweight="inverse"))
    weights = weigh(np.array([0.5, math.nan, 0.7, 1.5]))
    np.testing.assert_allclose(weights, [0.75, math.nan, 0.75, 1.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"edges": [0, 2, 1]}, ValueError, r"edges must increase.*edges\[1\] = 2.0"),
        ({"edges": [0, 1, 1]}, ValueError, "edges must increase"),
        ({"edges": [0, math.nan]}, ValueError, "edges must increase"),
        ({"edges": [1e9, 1e9 + 1]}, ValueError, "edges must increase, as float32"),
        ({"edges": [0]}, ValueError, "edges must hold at least 2"),
        ({"edges": 10}, ValueError, "edges must be a vector"),
        ({"window": [1, 1]}, ValueError, "window must have an odd length"),
        ({"window": [1, 0, 1]}, ValueError, "positive centre"),
        ({"window": [-1, 1, 1]}, ValueError, "not negative"),
        ({"window": "gaussian"}, TypeError, "window must hold numbers"),
        ({"reweight": "sqrt"}, ValueError, "reweight must be one of"),
        ({"clip": 5}, TypeError, "clip must be a pair"),
        ({"clip": (5, 1)}, ValueError, r"clip\[1\] must be"),
        ({"clip": (0, 0)}, ValueError, r"clip\[1\] must be"),
        ({"labels": ["a"]}, TypeError, "labels must hold numbers"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        lds_weights(**{"labels": [0.5], "edges": [0, 1], **arguments})
