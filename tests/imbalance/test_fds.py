import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import dualutils as du
from dualutils._core import tallies
from dualutils.imbalance import FDS, kernel_window
from support.meshes import AXIS, every_style, run_sharded
from support.reference import reference_cases
from support.runner import assert_close, assert_identical, snapshot

FOUR_BINS = FDS(range(5), [0.5, 1.0, 0.5])


def make_batch(seed=0, size=24, width=4):
    rng = np.random.default_rng(seed)
    labels = rng.uniform(0, 4, size).astype(np.float32)
    return (rng.gamma(2, 1 + labels[:, None], (size, width))).astype(np.float32), labels


def learn(fds, features, labels, **options):
    state = fds.observe(fds.init(features.shape[-1]), features, labels, **options)
    return fds.end_epoch(state)


def brute_force(fds, epochs, features, labels):
    """The definition, bin by bin in float64."""
    bins, half = len(fds.edges) - 1, features.shape[1] // 2
    running = {}
    for rows, values in epochs:
        ids = np.digitize(values, fds.edges[1:-1])
        for i in np.unique(ids):
            x = rows[ids == i].astype(np.float64)
            if fds.probabilistic:
                u, s = x[:, :half], x[:, half:]
                q = s.sum(0) / len(x) ** 2
                epoch = np.stack([u.mean(0), u.var(0) + s.mean(0) - q, q])
            else:
                epoch = np.stack([x.mean(0), x.var(0, ddof=min(1, len(x) - 1))])
            running[i] = fds.momentum * running.get(i, epoch) + (1 - fds.momentum) * epoch

    padded = np.pad(np.arange(bins), len(fds.window) // 2, "reflect")
    result = features.astype(np.float64)
    for row, i in zip(result, np.digitize(labels, fds.edges[1:-1]), strict=True):
        if i not in running or running[i][1].sum() < 1e-10:
            continue
        near = [(w, j) for w, j in zip(fds.window[::-1], padded[i:], strict=False) if j in running]
        total = sum(w for w, _ in near)
        (m1, v1), (m2, v2) = running[i][:2], sum(w / total * running[j][:2] for w, j in near)
        for c in np.flatnonzero(v1):
            scale = math.sqrt(np.clip(v2[c] / v1[c], *fds.clip))
            row[c] = (row[c] - m1[c]) * scale + m2[c]
            if fds.probabilistic:
                q2 = sum((w / total) ** 2 * running[j][2, c] for w, j in near)
                row[half + c] = (row[half + c] + running[i][2, c]) * scale + q2
    return result


@reference_cases("imbalance", "FDS")
def test_reference(run, inputs, expected):
    fds = FDS(inputs["edges"], kernel_window(**inputs["window"]), momentum=inputs["momentum"])
    probe = run.array(inputs["features"]), run.array(inputs["labels"])

    @run.compile
    def train(state, features, labels, *probe):
        state = fds.end_epoch(fds.observe(state, features, labels))
        return state, fds.apply(state, *probe)

    state = fds.init(3, like=probe[0])
    for epoch, after in zip(inputs["epochs"], expected["output_after_each_epoch"], strict=True):
        state, output = train(state, *map(run.array, (epoch["features"], epoch["labels"])), *probe)
        run.check(output, after)


def check_against_brute_force(eager, bins, taps, probabilistic, momentum, seed):
    window = np.random.default_rng(seed).uniform(0.1, 1, taps)
    fds = FDS(
        np.linspace(0.5, 3.5, bins + 1),
        window,
        momentum=momentum,
        clip=(0.5, 3.0),
        probabilistic=probabilistic,
    )
    epochs = [make_batch(seed + epoch, size=12) for epoch in range(3)]
    state = fds.init(4)
    for features, labels in epochs:
        for part in np.split(np.arange(12), 3):
            state = fds.observe(state, eager.array(features[part]), labels[part], donate=True)
        state = fds.end_epoch(state)
    features, labels = make_batch(seed + 3, size=60)
    expected = brute_force(fds, epochs, features, labels)
    eager.check(fds.apply(state, eager.array(features), labels), expected)


@settings(max_examples=3)
@given(st.integers(1, 30), st.sampled_from([1, 3, 7]), st.floats(0, 1), st.integers(0, 1000))
@pytest.mark.parametrize("probabilistic", [False, True])
@pytest.mark.slow
def test_agrees_with_brute_force(eager, probabilistic, bins, taps, momentum, seed):
    check_against_brute_force(eager, bins, taps, probabilistic, momentum, seed)


def test_a_window_wider_than_the_bins_reflects_again(eager):
    check_against_brute_force(eager, 3, 9, True, 0.9, 0)


def test_smoothed_means_agree_with_scipy():
    features, labels = make_batch(size=200)
    means = pd.DataFrame(features).groupby(labels.astype(int)).mean().to_numpy()
    fds = FDS(range(5), [0.1, 0.2, 0.4, 0.2, 0.1])
    moved = fds.apply(learn(fds, features, labels), means, range(4))
    assert_close(moved, ndimage.convolve1d(means, fds.window, axis=0, mode="mirror"))


def test_every_real_label_in_a_bin_counts(eager):
    state = learn(FOUR_BINS, eager.array([[1.0], [2.0], [6.0]]), pd.Series([2.1, 2.5, 2.9]))
    eager.check(state.running_mean[2], [3.0])
    eager.check(state.running_var[2], [7.0])


def test_an_empty_bin_drags_no_neighbour_down(eager):
    fds = FDS(range(6), np.ones(5))
    features, labels = eager.array([[99.0], [101.0]] * 4), np.repeat([0, 1, 3, 4], 2)
    state = learn(fds, features, labels)
    unmoved = [[100.0]] * 4 + [[7.0]]
    eager.check(fds.apply(state, eager.array(unmoved), [0, 1, 3, 4, 2]), unmoved)


def test_a_label_beyond_the_edges_joins_the_end_bin_whatever_the_batch(eager):
    features, labels = make_batch()
    beyond = np.where(labels > 3, 1e6, np.where(labels < 1, -math.inf, labels))
    state = learn(FOUR_BINS, eager.array(features), beyond)
    assert_identical(state, learn(FOUR_BINS, eager.array(features), labels))
    alone = FOUR_BINS.apply(state, features[:1], [9.0])
    eager.check(alone, brute_force(FOUR_BINS, [(features, labels)], features[:1], [3.5]))


def test_nothing_is_calibrated_before_the_first_epoch_ends(eager):
    features, labels = make_batch()
    state = FOUR_BINS.observe(FOUR_BINS.init(4), eager.array(features), labels)
    assert_identical(FOUR_BINS.apply(state, eager.array(features), labels), features)


def test_an_epoch_without_rows_changes_nothing(eager):
    state = learn(FOUR_BINS, *map(eager.array, make_batch()))
    idle = FOUR_BINS.observe(state, eager.array(np.zeros((0, 4))), [])
    assert_identical(FOUR_BINS.end_epoch(idle), state)
    eager.check(FOUR_BINS.apply(state, np.zeros((0, 4), np.float32), []), np.zeros((0, 4)))


@pytest.mark.parametrize("batch_size", [50, 20_000])
@pytest.mark.slow
def test_statistics_are_accurate_when_the_mean_dwarfs_the_spread(eager, batch_size):
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(20_000, 3)) + np.array([0, 5_000, -100_000])).astype(np.float32)
    features[[0, -1], 0] = 1_000  # An outlier makes a poor origin.
    labels, state = np.full(batch_size, 1.5), FOUR_BINS.init(3)
    for rows in np.split(features, len(features) // batch_size):
        state = FOUR_BINS.observe(state, eager.array(rows), labels, donate=True)
    state, exact = FOUR_BINS.end_epoch(state), features.astype(np.float64)
    mean_error = np.abs(du.to_numpy(state.running_mean[1]) - exact.mean(0))
    assert (mean_error <= np.spacing(np.abs(features).mean(0)) + 1e-3 * exact.std(0)).all()
    eager.check(state.running_var[1], exact.var(0, ddof=1), rtol=1e-3 if batch_size > 50 else 1e-4)


def test_a_constant_column_has_no_variance_and_passes_through(eager):
    features, labels = make_batch()
    features[:, 0] = np.float32(1000.1) * np.floor(labels + 1)
    state = FOUR_BINS.init(4)
    for part in np.split(np.arange(24), 3):
        state = FOUR_BINS.observe(state, eager.array(features[part]), labels[part])
    calibrated = FOUR_BINS.apply(FOUR_BINS.end_epoch(state), eager.array(features), labels)
    assert_identical(calibrated[:, 0], features[:, 0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow
def test_low_precision_features_have_float32_statistics(eager, dtype):
    features, labels = make_batch(size=2000)
    narrow = eager.array(features + 300, dtype)
    rounded = du.to_numpy(narrow).astype(np.float32)
    state = learn(FOUR_BINS, narrow, labels)
    assert_identical(state, learn(FOUR_BINS, eager.array(rounded), labels))
    expected = brute_force(FOUR_BINS, [(rounded, labels)], rounded, labels)
    half_a_unit = {"bfloat16": 2**-8, "float16": 2**-11}[dtype]
    eager.check(FOUR_BINS.apply(state, narrow, labels), expected, dtype, rtol=half_a_unit)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_float64_features_keep_their_dtype_and_the_state_keeps_its_own(backend):
    features, labels = make_batch()
    wide = du.asarray(features, backend=backend, dtype="float64")
    state = FOUR_BINS.observe(FOUR_BINS.init(4), wide, labels)
    assert [x.dtype for x in snapshot(state)] == [x.dtype for x in FOUR_BINS.init(4)]
    calibrated = FOUR_BINS.apply(FOUR_BINS.end_epoch(state), wide, labels)
    assert calibrated.dtype == wide.dtype
    assert_close(calibrated, brute_force(FOUR_BINS, [(features, labels)], features, labels))


def test_each_pixel_may_have_a_label(eager):
    features, labels = make_batch()
    maps, depths = eager.array(features.reshape(2, 3, 4, 4)), labels.reshape(2, 3, 4, 1)
    state = learn(FOUR_BINS, maps, depths, mask=[True, False])
    expected = brute_force(FOUR_BINS, [(features[:12], labels[:12])], features, labels)
    eager.check(FOUR_BINS.apply(state, maps, depths), expected.reshape(2, 3, 4, 4))


def test_the_gradient_is_the_scale_and_observing_adds_none(autodiff):
    features, labels = make_batch()

    arrays = autodiff.array(features), autodiff.array(labels)
    state = learn(FOUR_BINS, *arrays)

    def calibrate(x, y):
        return FOUR_BINS.apply(state, x, y) + FOUR_BINS.observe(state, x, y).squares[0]

    gradient = autodiff.grad(calibrate, *arrays)
    at_one, at_zero = [
        brute_force(FOUR_BINS, [(features, labels)], np.full((24, 4), x), labels) for x in (1, 0)
    ]
    autodiff.check(gradient, at_one - at_zero)


def test_masked_and_overflowed_rows_change_nothing(eager):
    features, labels = make_batch()
    expected = brute_force(FOUR_BINS, [(features[5:], labels[5:])], features, labels)
    features[[0, 3], 1], features[4, 2], labels[1] = math.nan, math.inf, math.nan
    expected[:3], expected[3, 1], expected[4, 2] = features[:3], math.nan, math.inf

    def step(state, x, y, mask):
        state = FOUR_BINS.end_epoch(FOUR_BINS.observe(state, x, y, mask=mask))
        return FOUR_BINS.apply(state, x, y, mask=mask)

    arrays = [eager.array(x) for x in (features, labels, np.arange(24) >= 3)]
    eager.check(eager(step, FOUR_BINS.init(4, like=arrays[0]), *arrays), expected)


def test_a_nan_label_raises_on_the_host(eager):
    features, state = eager.array(np.ones((2, 4))), FOUR_BINS.init(4)
    for method in (FOUR_BINS.observe, FOUR_BINS.apply):
        with pytest.raises(ValueError, match="labels must not be NaN, got NaN at position 1"):
            method(state, features, eager.array([math.nan] * 2), mask=[False, True])


def test_a_traced_nan_label_is_ignored_and_passes_through(traced):
    features, labels = make_batch()
    expected = brute_force(FOUR_BINS, [(features[1:], labels[1:])], features, labels)
    labels[0], expected[0] = math.nan, features[0]
    arrays = traced.array(features), traced.array(labels)
    state = traced(FOUR_BINS.observe, FOUR_BINS.init(4, like=arrays[0]), *arrays)
    traced.check(traced(FOUR_BINS.apply, FOUR_BINS.end_epoch(state), *arrays), expected)


def test_calls_are_pure_and_donation_gives_up_only_its_own_state(eager):
    batch = [eager.array(x) for x in make_batch()]
    first = FOUR_BINS.observe(learn(FOUR_BINS, *batch), *batch)
    before = snapshot((first, batch))
    second = FOUR_BINS.observe(first, *batch)
    expected = snapshot(FOUR_BINS.observe(second, *batch))
    FOUR_BINS.apply(first, *batch)
    for derived in (FOUR_BINS.end_epoch(first), FOUR_BINS.merge(first, first)):
        FOUR_BINS.observe(derived, *batch, donate=True)
    third = FOUR_BINS.observe(second, *batch, donate=True)
    assert_identical(third, expected)
    assert_identical((first, batch), before)
    assert (
        second.squares.is_deleted() if eager.backend == "jax" else third.squares is second.squares
    )


def test_merged_replicas_equal_one_that_saw_everything(eager):
    start = learn(FOUR_BINS, *map(eager.array, make_batch(1)))
    features, labels = make_batch()
    a, b, whole = [
        FOUR_BINS.observe(start, eager.array(features), labels, mask=mask)
        for mask in (labels < 1.5, labels >= 1.5, labels >= 0)
    ]
    assert_close(FOUR_BINS.end_epoch(FOUR_BINS.merge(a, b)), FOUR_BINS.end_epoch(whole))
    assert_identical(FOUR_BINS.merge(FOUR_BINS.init(4), a), a)
    assert_identical(FOUR_BINS.merge(a, FOUR_BINS.init(4)), a)


def test_a_checkpoint_resumes_mid_epoch(eager, tmp_path):
    batch = [eager.array(x) for x in make_batch()]
    state = FOUR_BINS.observe(learn(FOUR_BINS, *batch), *batch)
    du.checkpoint.save(tmp_path / "fds", state)
    loaded = du.checkpoint.load(tmp_path / "fds", like=FOUR_BINS.init(4, like=batch[0]))
    assert_identical(*[FOUR_BINS.observe(x, *batch, donate=True) for x in (loaded, state)])


def test_counts_pass_two_to_the_31(eager):
    state = FOUR_BINS.observe(FOUR_BINS.init(1), eager.array([[1.0], [3.0]]), [0, 0])
    for _ in range(32):
        state = FOUR_BINS.merge(state, state)
    assert tallies.read(state.tally) == [2**33, 0, 0, 0]
    eager.check(FOUR_BINS.end_epoch(state).running_var[0], [1.0])


@every_style
@pytest.mark.slow
def test_several_devices_give_the_statistics_of_one(style):
    features, labels = make_batch()
    features[:, 1] += 5_000
    features[:, 2] = np.float32(1000.1) * np.floor(labels + 1)
    mask = np.arange(24) >= 8  # All of the first device's rows, and some of the second's.
    features[~mask] = math.nan

    def observe(state, batch):
        state = FOUR_BINS.observe(state, *batch[:2], mask=batch[2], donate=True, across=AXIS)
        return FOUR_BINS.end_epoch(state)

    state = run_sharded(style, observe, FOUR_BINS.init(4), (features, labels, mask))
    one = learn(FOUR_BINS, features[mask], labels[mask])
    assert_close(state.running_var, one.running_var, atol=0)
    assert_close(state.running_mean, one.running_mean, rtol=1e-6)

    def calibrate(state, batch):
        import jax

        gradient = jax.grad(lambda x: FOUR_BINS.apply(state, x, batch[1]).sum())(batch[0])
        return FOUR_BINS.apply(state, *batch), gradient

    results = run_sharded(style, calibrate, snapshot(state), (features, labels), per_sample=True)
    assert_close(results, (FOUR_BINS.apply(one, features, labels), one.scale[labels.astype(int)]))


def test_torch_vmap_gives_each_sample_its_gradient():
    import torch

    features, labels = du.convert(make_batch(), "torch")
    state = learn(FOUR_BINS, features, labels)
    gradient = torch.func.grad(lambda row: FOUR_BINS.apply(state, row, labels[0]).sum())
    assert_close(torch.vmap(gradient)(features), state.scale[int(labels[0])].expand(24, 4))


def test_settings_are_hashable_values():
    same = FDS(du.asarray(np.arange(5), backend="torch"), np.array([0.5, 1, 0.5]), clip=[0.1, 10])
    assert {same: "found"}[FOUR_BINS] == "found"
    assert same != FDS(range(5), [1.0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"edges": [1, 0]}, ValueError, "edges must increase"),
        ({"window": [1, 1]}, ValueError, "window must have an odd length"),
        ({"window": None}, TypeError, "window must hold numbers"),
        ({"momentum": 1.5}, ValueError, "momentum must be"),
        ({"clip": (0, 1)}, ValueError, r"clip\[0\] must be"),
        ({"probabilistic": "yes"}, TypeError, "probabilistic must be True or False"),
        ({"probabilistic": True}, ValueError, "feature_dim must be even"),
    ],
)
def test_bad_settings(arguments, error, message):
    with pytest.raises(error, match=message):
        FDS(**{"edges": [0, 1], "window": [1], **arguments}).init(3)


@pytest.mark.parametrize("method", [FOUR_BINS.observe, FOUR_BINS.apply], ids=["observe", "apply"])
def test_bad_batches_and_states(eager, method):
    state, features = FOUR_BINS.init(4), eager.array(np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"labels must have one value per sample.*got \(3,\)"):
        method(state, features, [1, 2, 3])
    with pytest.raises(ValueError, match=r"features must have shape \(\.\.\., 4\).*got \(2, 3\)"):
        method(state, features[:, :3], [1, 2])
    with pytest.raises(TypeError, match="labels must be an array, got None"):
        method(state, features, None)
    with pytest.raises(TypeError, match="state must be the FDSState"):
        method(state._asdict(), features, [1, 2])
    with pytest.raises(ValueError, match=r"state does not belong to FDS\(4 bins"):
        method(FDS(range(9), [1]).init(4), features, [1, 2])
    with pytest.raises(ValueError, match="leading axis of 2 replicas"):
        method(type(state)(*[np.stack([x, x]) for x in state]), features, [1, 2])


def test_states_of_other_widths_do_not_merge():
    with pytest.raises(ValueError, match=r"b does not belong.*\(4, 4\), got \(4, 1\)"):
        FOUR_BINS.merge(FOUR_BINS.init(4), FOUR_BINS.init(1))
