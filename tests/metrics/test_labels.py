"""ignore_index, class_axis and meaningless input, in the top-k and real/fake calls."""

import functools
import math

import numpy as np
import pytest

import dualutils as du
from dualutils import metrics
from metrics.cases import arrays, assert_scores, evaluate, make_case, score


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


def test_a_k_that_covers_every_class_warns(eager):
    with pytest.warns(UserWarning, match="k is at least the number of classes"):
        metrics.topk_accuracy(eager.array(np.eye(3)), [0, 1, 2], k=(1, 5))


def test_one_logit_column_is_refused(eager):
    streamed = functools.partial(evaluate, metrics.TopKAccuracy(1))
    for call in (metrics.topk_accuracy, metrics.topk_correct, streamed):
        with pytest.raises(ValueError, match=r"one column.*\(0, z\)"):
            call(eager.array([[2.0], [-1.0]]), [0, 0])


def test_real_fake_refuses_odd_labels_and_probabilities(eager):
    logits = eager.array(np.eye(2))
    with pytest.raises(ValueError, match="labels must not be NaN"):
        metrics.real_fake_accuracy(logits, [0, math.nan])
    with pytest.raises(ValueError, match="pass labels > 0"):
        metrics.real_fake_accuracy(logits, [-1, 1])
    streamed = functools.partial(evaluate, metrics.RealFakeAccuracy())
    for call in (metrics.real_fake_accuracy, streamed):
        with pytest.raises(ValueError, match="they are probabilities"):
            call(eager.array([[0.6, 0.3, 0.1]] * 4), [0, 0, 1, 1])


def test_a_bad_label_that_cannot_be_seen_gives_nan_or_raises_later(traced):
    logits, labels = traced.array(2 * np.eye(2)), traced.array([0, -100])
    traced.check(traced(metrics.topk_accuracy, logits, labels), math.nan)
    for odd in (labels, traced.array([0, math.nan])):
        found = traced(metrics.real_fake_accuracy, logits, odd)
        traced.check(found.overall, math.nan)
        traced.check(found.fake_count, 0, "index")
    for metric in (metrics.TopKAccuracy(1), metrics.RealFakeAccuracy()):
        state = traced(metric.update, metric.init(), logits, labels)
        with pytest.raises(ValueError, match=r"1 labels were not among.*ignore_index"):
            metric.compute(state)


def test_an_integer_mask_is_a_mask(eager):
    case = make_case("masked")
    logits, labels = eager.array(case.logits), eager.array(case.labels)
    every = metrics.Collection(
        top=metrics.TopKAccuracy(1), area=metrics.AUROC(num_classes=7), ece=metrics.Calibration()
    )

    def results(mask):
        one_batch = metrics.topk_accuracy, metrics.auroc, metrics.fit_temperature
        return {
            **{call.__name__: du.to_numpy(call(logits, labels, mask=mask)) for call in one_batch},
            "fake": du.to_numpy(metrics.real_fake_accuracy(logits, labels, mask=mask).fake),
            "mean": evaluate(metrics.Mean(), logits, mask=mask),
            "loss": du.to_numpy(du.imbalance.weighted_loss(logits[:, 0], labels, mask=mask)),
            **evaluate(metrics.Regression(), logits[:, 0], labels, mask=mask),
            **evaluate(every, logits, labels, mask=mask),
        }

    segments = case.mask * (1 + np.arange(60) % 3)
    assert_scores(results(eager.array(segments)), results(eager.array(case.mask)), rtol=0, atol=0)


def test_indices_are_no_mask(eager):
    logits, labels = eager.array(np.eye(6)), [0, 1, 2, 3, 4, 0]
    for indices in (range(6), [3, 0, 5, 1, 4, 2], [4, 4, 1, 5, 2, 2]):
        with pytest.raises(ValueError, match="mask looks like indices"):
            metrics.topk_accuracy(logits, labels, mask=eager.array(indices))
    for segments in ([1, 2, 3, 4, 5, 0], [1, 2, 3, 1, 2, 0]):
        eager.check(metrics.topk_accuracy(logits, labels, mask=eager.array(segments)), 1)


def test_the_pair_of_cross_entropy_must_be_unpacked(eager):
    pair = du.logits.cross_entropy(eager.array(np.eye(2)), [0, 1])
    with pytest.raises(TypeError, match=r"logits is the pair \(loss, summary\)"):
        evaluate(metrics.Perplexity(), pair, [0, 1])
