"""ignore_index, class_axis and meaningless input, in the top-k and real/fake calls."""

import math

import numpy as np
import pytest

from dualutils import metrics
from metrics.cases import arrays, assert_scores, make_case, score


@pytest.mark.parametrize("name", ["sequence", "map"])
def test_every_call_skips_labels_and_finds_the_classes(run, name):
    case = make_case(name)

    def calls(logits, labels, mask):
        return (
            metrics.topk_correct(logits, labels, 2, mask=mask, **case.options).sum(),
            metrics.topk_accuracy(logits, labels, 2, mask=mask, **case.options),
            metrics.real_fake_accuracy(logits, labels, mask=mask, **case.options).overall,
        )

    correct, accuracy, overall = run(calls, *arrays(run, case))
    hits = (np.argsort(-case.flat_logits)[:, :2] == case.flat_labels[:, None]).any(1)
    fakes = metrics.real_fake_accuracy(case.flat_logits, case.flat_labels)
    run.check(correct, hits.sum(), "index")
    run.check(accuracy, hits.mean())
    run.check(overall, fakes.overall)
    assert score(run, metrics.TopKAccuracy(2), case) == {"top2": hits.mean()}
    assert_scores(score(run, metrics.RealFakeAccuracy(), case), fakes._asdict())


def test_ignore_index_does_not_wrap_to_fit_small_labels(eager):
    labels = eager.array([156, 0], "uint8")
    found = metrics.real_fake_accuracy(eager.array(np.eye(2)), labels, ignore_index=-100)
    eager.check(found.fake_count, 1, "index")


def test_a_perfect_batch_has_accuracy_exactly_one(run):
    # Multiplying by the reciprocal of 41 would give 0.99999994.
    logits, labels = run.array(np.eye(41)), run.array(range(41))
    run.check(run(metrics.topk_accuracy, logits, labels), 1, rtol=0, atol=0)
    run.check(run(metrics.real_fake_accuracy, 9 * logits, labels).overall, 1, rtol=0, atol=0)


def test_accuracies_that_cannot_tell_anything_warn(eager):
    with pytest.warns(UserWarning, match="k is at least the number of classes"):
        metrics.topk_accuracy(eager.array(np.eye(3)), [0, 1, 2], k=(1, 5))
    with pytest.warns(UserWarning, match="logits have one column"):
        metrics.topk_accuracy(eager.array([[2.0], [-1.0]]), [0, 0])


def test_real_fake_labels(eager):
    logits = eager.array(np.eye(2))
    with pytest.raises(ValueError, match="labels must not be NaN"):
        metrics.real_fake_accuracy(logits, [0, math.nan])
    with pytest.warns(UserWarning, match="pass labels > 0"):
        metrics.real_fake_accuracy(logits, [-1, 1])


def test_a_nan_label_that_cannot_be_seen_is_wrong_and_not_fake(traced):
    found = traced(metrics.real_fake_accuracy, traced.array(np.eye(2)), traced.array([0, math.nan]))
    traced.check(found.overall, 0.5)
    traced.check(found.fake_count, 0, "index")
