"""LabelAudit."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn.datasets import make_blobs
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_predict

import dualutils as du
from dualutils.curriculum import LabelAudit
from support.runner import assert_close, assert_identical, snapshot

AUDIT = LabelAudit(8)
_rng = np.random.default_rng(0)
GIVEN = _rng.integers(0, 4, 8)
INDICES = _rng.integers(0, 7, 24)  # Sample 7 is never seen.
LABELS = GIVEN[INDICES]
LOGITS = np.float32(_rng.normal(0, 1.5, (24, 4)) + 1.5 * np.eye(4)[LABELS])


def by_loop(logits, labels, indices):
    """The result, one sample at a time."""
    score, margin, suggested = np.full(8, np.nan), np.full(8, np.nan), np.full(8, -1)
    for i in set(indices):
        log_p, own = (
            log_softmax(logits[indices == i], -1),
            np.eye(4, dtype=bool)[labels[indices == i]],
        )
        others = np.where(own, -np.inf, log_p)
        score[i], margin[i] = -log_p[own].mean(), (log_p[own] - others.max(-1)).mean()
        suggested[i] = (others if margin[i] < 0 else np.where(own, log_p, -np.inf)).max(0).argmax()
    suspects = sorted(np.flatnonzero(margin < 0), key=lambda i: -score[i])
    return {
        "score": score,
        "margin": margin,
        "suggested": suggested,
        "suspects": np.array(suspects),
        "too_easy": np.array([]),
    }


def test_against_a_loop_over_the_samples(run):
    update = run.compile(lambda *arguments: AUDIT.update(*arguments, donate=True))
    state = AUDIT.init(like=run.array(0.0))
    for rows in np.arange(24).reshape(2, 12):
        state = update(state, *(run.array(x[rows]) for x in (LOGITS, LABELS, INDICES)))
    expected = by_loop(LOGITS, LABELS, INDICES)
    assert 1 < len(expected["suspects"]) < 7
    assert_close(AUDIT.compute(state), expected)


def test_merging_in_any_order_equals_one_pass(eager):
    a, b = (
        AUDIT.update(AUDIT.init(), eager.array(LOGITS[rows]), LABELS[rows], INDICES[rows])
        for rows in np.arange(24).reshape(2, 12)
    )
    assert_identical(AUDIT.merge(a, b), AUDIT.merge(b, a))
    assert_close(AUDIT.compute(AUDIT.merge(a, b)), by_loop(LOGITS, LABELS, INDICES))


def test_rows_that_do_not_count_may_hold_anything(run):
    logits, labels, indices = LOGITS.copy(), LABELS.copy(), INDICES.copy()
    logits[0], labels[0], indices[0] = np.nan, 99, -5  # Masked.
    labels[1], indices[1] = -100, 99
    logits[2, 1], logits[3, 0], logits[4] = np.nan, np.inf, -np.inf
    if run.compiler or run.device:  # On the host these raise.
        labels[5], indices[6] = 4, 8
    else:
        labels[5:7] = -100

    def update(state, logits, labels, indices, mask):
        return AUDIT.update(state, logits, labels, indices, mask=mask, ignore_index=-100)

    arrays = [run.array(x) for x in (logits, labels, indices, np.arange(24) > 0)]
    state = run(update, AUDIT.init(like=arrays[0]), *arrays)
    assert_close(AUDIT.compute(state), by_loop(LOGITS[7:], LABELS[7:], INDICES[7:]))


def test_one_index_for_each_padded_sequence(eager):
    indices, counted = np.array([3, 0, 3, 5]), np.arange(24) % 5 > 0
    logits, labels = LOGITS.reshape(4, 6, 4), np.where(counted, LABELS, -100).reshape(4, 6)
    logits = eager.array(logits.transpose(0, 2, 1))
    state = AUDIT.update(AUDIT.init(), logits, labels, indices, ignore_index=-100, class_axis=1)
    expected = by_loop(LOGITS[counted], LABELS[counted], np.repeat(indices, 6)[counted])
    found = AUDIT.compute(state)
    assert_close(*[{key: x[key] for key in ("score", "margin")} for x in (found, expected)])
    assert (found["suggested"] == -1).all()


def test_ties_extremes_and_classes_ruled_out(eager):
    logits = eager.array([[1, 1, 1], [0, 5, 5], [-np.inf, -500, 500], [500, -500, 0]])
    result = AUDIT.compute(AUDIT.update(AUDIT.init(), logits, [1, 0, 1, 0], np.arange(4)))
    assert_close(result["margin"][:4], np.array([0, -5, -1000, 500]))
    assert_close(result["score"][2:4], np.array([1000, 0]))
    assert result["suggested"][:4].tolist() == [1, 1, 2, 0]
    assert result["suspects"].tolist() == [2, 1]


def test_the_last_of_a_million_classes(eager):
    logits = np.zeros((1, 2**20), "f")
    logits[0, -1] = 99
    result = AUDIT.compute(AUDIT.update(AUDIT.init(), eager.array(logits), [0], [0]))
    assert result["suggested"][0] == 2**20 - 1


def test_half_precision_and_gradients_do_not_reach_the_state():
    logits = torch.tensor(LOGITS, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        state = AUDIT.update(AUDIT.init(), logits, LABELS, INDICES)
    assert not state.totals.requires_grad
    assert_identical(state, AUDIT.update(AUDIT.init(), logits.float(), LABELS, INDICES))


def test_nothing_seen(eager):
    state = AUDIT.update(AUDIT.init(), eager.array(LOGITS[:0]), [], [])
    result = AUDIT.compute(state)
    assert np.isnan([result["score"], result["margin"]]).all()
    assert (result["suggested"].tolist(), result["suspects"].tolist()) == ([-1] * 8, [])
    empty = LabelAudit(0)
    state = empty.update(empty.init(), eager.array(LOGITS[:1]), [0], [0], mask=[False])
    assert empty.compute(state)["score"].shape == (0,)


def test_the_old_state_is_kept_unless_donated(eager):
    old = AUDIT.init(like=eager.array(0.0))
    before = snapshot(old)
    AUDIT.update(old, LOGITS, LABELS, INDICES)
    assert_identical(old, before)
    new = AUDIT.update(old, LOGITS, LABELS, INDICES, donate=True)
    for a, b in zip(old, new, strict=True):
        assert a.is_deleted() if eager.backend == "jax" else a is b


def test_a_checkpoint_moves_the_state_between_backends(tmp_path):
    state = AUDIT.update(AUDIT.init(), torch.tensor(LOGITS[:12]), LABELS[:12], INDICES[:12])
    du.checkpoint.save(tmp_path / "audit.safetensors", state)
    state = du.checkpoint.load(tmp_path / "audit.safetensors", like=AUDIT.init(jnp.ones(())))
    state = AUDIT.update(state, LOGITS[12:], LABELS[12:], INDICES[12:])
    assert_close(AUDIT.compute(state), by_loop(LOGITS, LABELS, INDICES))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": None}, ValueError, "indices"),
        ({"indices": INDICES + 2}, IndexError, "indices"),
        ({"labels": LABELS + 4}, IndexError, "labels"),
        ({"labels": np.eye(4)[LABELS]}, TypeError, "labels"),
        ({"logits": LOGITS[:, :1], "labels": 0 * LABELS}, ValueError, r"pair \(0, z\)"),
        ({"state": LabelAudit(9).init()}, ValueError, "does not belong"),
        ({"state": {}}, TypeError, "like="),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"state": AUDIT.init(), "logits": LOGITS, "labels": LABELS, "indices": INDICES}
    with pytest.raises(error, match=message):
        AUDIT.update(**{**arguments, **change})


def verdict_of(logits, labels):
    audit = LabelAudit(len(labels))
    return audit.compute(audit.update(audit.init(), logits, labels, np.arange(len(labels))))


def test_a_forest_s_log_probabilities_with_classes_ruled_out(eager):
    x, truth = make_blobs(600, centers=[[0, 0], [9, 0], [0, 9]], random_state=0)
    labels = (truth + (np.arange(600) < 18)) % 3
    forest = RandomForestClassifier(30, min_samples_leaf=3, random_state=0)
    with np.errstate(divide="ignore"):
        log_p = np.log(cross_val_predict(forest, x, labels, method="predict_proba"))
    assert np.isinf(log_p[np.arange(18), labels[:18]]).any()
    result = verdict_of(eager.array(log_p), labels)
    assert np.isfinite(result["score"]).all()
    assert set(result["suspects"][:18]) == set(range(18))
    assert result["suggested"][:18].tolist() == truth[:18].tolist()


def test_a_rare_class_is_not_suspect_for_being_rare():
    # Two in a hundred, four deviations apart, and a model that has learned a third of the slope.
    labels = np.int64(np.arange(5000) < 100)
    x = np.random.default_rng(0).normal(4 * labels)
    logits = np.stack([0 * x, 4 / 3 * (x - 2) + np.log(0.02 / 0.98)], 1)
    assert (logits[:100, 1] < 0).mean() > 0.5
    assert len(verdict_of(logits, labels)["suspects"]) <= 15


@pytest.mark.parametrize(
    ("wrong_margin", "fewest", "most"),
    [(None, 0, 0.04), (-3, 0.35, 0.45), (0.5, 0.05, 0.06)],
    ids=["hard samples", "wrong labels", "memorised wrong labels"],
)
def test_the_list_is_cut_only_where_it_is_the_tail_of_the_hard_samples(wrong_margin, fewest, most):
    rng = np.random.default_rng(0)
    margins, labels = rng.normal(3, 0.7 if wrong_margin == 0.5 else 2.5, 4000), np.arange(4000) % 2
    if wrong_margin is not None:
        margins[:1400] = rng.normal(wrong_margin, 0.5, 1400)
    assert (margins < 0).mean() > 0.05
    suspects = verdict_of(np.eye(2)[labels] * margins[:, None], labels)["suspects"]
    assert fewest <= len(suspects) / 4000 <= most
