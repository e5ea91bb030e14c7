"""Mean, TopKAccuracy and RealFakeAccuracy."""

import math

import jax
import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.metrics import Mean, RealFakeAccuracy, TopKAccuracy
from support.runner import assert_identical, snapshot

_rng = np.random.default_rng(0)
LOGITS, LABELS = _rng.normal(size=(24, 6)).astype("f"), _rng.integers(0, 6, 24)
MASK = _rng.random(24) < 0.8
METRICS = (Mean(), TopKAccuracy(k=(1, 3)), RealFakeAccuracy())


def update_all(states, logits, labels, mask):
    mean, topk, real_fake = METRICS
    return (
        mean.update(states[0], logits, mask=mask),
        topk.update(states[1], logits, labels, mask=mask),
        real_fake.update(states[2], logits, labels, mask=mask),
    )


def assert_whole_dataset(states):
    mean, topk, real_fake = (m.compute(s) for m, s in zip(METRICS, states, strict=True))
    logits, labels = LOGITS[MASK], LABELS[MASK]
    assert type(mean) is float
    assert mean == pytest.approx(logits.mean(dtype=float), rel=1e-5)
    hits = np.argsort(-logits) == labels[:, None]
    assert topk == {"top1": hits[:, 0].mean(), "top3": hits[:, :3].any(1).mean()}
    assert real_fake == pytest.approx(du.metrics.real_fake_accuracy(logits, labels)._asdict())


@pytest.mark.slow
def test_batches_add_up_and_states_merge(run):
    update = run.compile(update_all)
    halves = []
    for rows in np.arange(24).reshape(2, 2, 6):
        states = tuple(metric.init() for metric in METRICS)
        for batch in rows:
            states = update(states, *(run.array(x[batch]) for x in (LOGITS, LABELS, MASK)))
        halves.append(states)
    before = snapshot(halves)
    merged = run(lambda a, b: [METRICS[i].merge(a[i], b[i]) for i in range(3)], *halves)
    assert_whole_dataset(merged)
    assert_identical(halves, before)


def test_under_inductor(inductor):
    batch = [inductor.array(x) for x in (LOGITS, LABELS, MASK)]
    assert_whole_dataset(inductor(update_all, [m.init(like=batch[0]) for m in METRICS], *batch))


def test_under_autocast_and_scan():
    states = tuple(metric.init() for metric in METRICS)
    with torch.autocast("cpu"):
        assert_whole_dataset(update_all(states, torch.tensor(LOGITS), LABELS, MASK))
    batches = (LOGITS.reshape(4, 6, 6), LABELS.reshape(4, 6), MASK.reshape(4, 6))
    assert_whole_dataset(jax.lax.scan(lambda s, b: (update_all(s, *b), None), states, batches)[0])


def test_states_start_as_numpy_and_move(eager):
    du.set_backend("torch" if eager.backend != "numpy" else None)
    state = Mean().init()
    assert isinstance(state.total, np.ndarray)
    eager.check(Mean().update(state, eager.array([1.0, 2.0])).total, 3.0)
    eager.check(Mean().init(like=eager.array([1])).total, 0.0)


def test_a_mean_over_nothing_is_nan():
    assert math.isnan(Mean().compute(Mean().init()))
    assert all(map(math.isnan, TopKAccuracy().compute(TopKAccuracy().init()).values()))


@pytest.mark.slow
def test_half_precision_ones_have_mean_one(run, dtype):
    update, state, one = run.compile(Mean().update), Mean().init(), run.array(1.0, dtype)
    for _ in range(300):  # A bfloat16 sum would stall at 256.
        state = update(state, one)
    assert Mean().compute(update(state, run.array(np.ones(70_000), dtype))) == 1.0


def test_a_row_mask_covers_whole_rows(eager):
    values = eager.array(np.arange(6).reshape(2, 3))
    for mask in ([True, False], [[True], [False]]):
        assert Mean().compute(Mean().update(Mean().init(), values, mask=mask)) == 1.0
    with pytest.raises(ValueError, match="mask"):
        Mean().update(Mean().init(), values, mask=[True, False, True])


def test_the_sum_is_compensated(run):
    update = run.compile(Mean().update)
    state = update(Mean().init(), run.array(2.0**25))
    for _ in range(99):
        state = update(state, run.array(1.0))
    assert Mean().compute(state) == (2**25 + 99) / 100


def test_float64_keeps_its_digits_and_infinity_stays_infinite(eager):
    assert Mean().compute(Mean().update(Mean().init(), 0.1)) == pytest.approx(0.1, rel=1e-14)
    state = Mean().update(Mean().init(), eager.array([math.inf]))
    assert Mean().compute(Mean().update(state, [1.0])) == math.inf


def test_counts_are_exact_past_32_bits(eager):
    metric, logits = RealFakeAccuracy(), eager.array([[1.0, 0.0]] * 3)
    state = metric.update(metric.init(), logits, [0, 0, 0])
    for _ in range(40):
        state = metric.merge(state, state)
    result = metric.compute(metric.update(state, logits, [0, 1, 1]))
    assert (result["real_count"], result["fake_count"]) == (3 * 2**40 + 1, 2)


def test_no_graph_is_kept():
    assert not Mean().update(Mean().init(), torch.ones(2, requires_grad=True)).total.requires_grad


def test_a_state_of_another_metric_is_refused():
    with pytest.raises(TypeError, match="state must be the MeanState"):
        Mean().update(TopKAccuracy().init(), [1.0])
    for k in (1, (2, 3), (2, 5)):
        with pytest.raises(ValueError, match="does not belong to TopKAccuracy"):
            TopKAccuracy(k).compute(TopKAccuracy((1, 5)).init())
    with pytest.raises(ValueError, match="4 replicas"):
        Mean().compute(jax.tree.map(lambda x: np.stack([x] * 4), Mean().init()))
    assert {TopKAccuracy([1, 5]), TopKAccuracy()} == {TopKAccuracy((1, 5))}


@pytest.mark.parametrize(
    ("metric", "batch"), [(Mean(), [LOGITS]), (TopKAccuracy(), [LOGITS, LABELS])]
)
def test_a_stack_of_replicas_is_not_taken_for_one_state(metric, batch):
    stacked = jax.tree.map(lambda x: np.stack([x] * 4), metric.init())
    with pytest.raises(ValueError, match="b has a leading axis of 4 replicas"):
        metric.merge(metric.init(), stacked)
    with pytest.raises(ValueError, match="state has a leading axis of 4 replicas"):
        metric.update(stacked, *batch)
