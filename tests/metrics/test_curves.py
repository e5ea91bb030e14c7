"""auroc and average_precision over classes, their bad input, and the streaming AUROC."""

import math
import warnings

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score, roc_auc_score
from torchmetrics.functional import classification as tm

import dualutils as du
from dualutils.metrics import AUROC, auroc, average_precision
from metrics.cases import CLASSES, arrays, assert_scores, evaluate, make_case, score

NAN, INF = math.nan, math.inf
PEERS = [(auroc, roc_auc_score), (average_precision, average_precision_score)]
both = pytest.mark.parametrize(("ours", "theirs"), PEERS, ids=["auroc", "average_precision"])
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*the labels lack some", "ignore:AUROC has no area"
)


def one_against_the_rest(peer, scores, labels):
    return np.mean([peer(labels == c, scores[:, c]) for c in np.unique(labels)])


@both
def test_two_classes_with_ties(eager, ours, theirs):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        labels, mask = rng.integers(0, 2, 50), rng.random(50) < 0.8
        scores = np.round(rng.normal(labels), seed % 2)
        found = ours(eager.array(scores), np.where(mask, labels, -100), ignore_index=-100)
        eager.check(found, theirs(labels[mask], scores[mask]), rtol=1e-6)


@both
@pytest.mark.parametrize("name", ["absent", "ties", "sequence", "map"])
@pytest.mark.slow
def test_class_labels(eager, ours, theirs, name):
    case = make_case(name)
    axis = case.options.get("class_axis", -1)
    # Rounded, so that float32 and float64 see the same ties.
    scores, flat = (
        np.round(softmax(np.float64(x), axis=at), 4)
        for x, at in ((case.logits, axis), (case.flat_logits, -1))
    )
    scores, labels, mask = arrays(eager, case._replace(logits=scores))
    found = ours(scores, labels, mask=mask, **case.options)
    eager.check(found, one_against_the_rest(theirs, flat, case.flat_labels), rtol=1e-6)


@both
def test_several_labels_for_each_sample(run, ours, theirs):
    rng = np.random.default_rng(0)
    labels, mask = rng.integers(0, 2, (40, 4)), rng.random(40) < 0.8
    scores = np.round(rng.normal(labels + np.arange(4)), 1)

    def averages(scores, labels, mask):
        maps = [x.T[None] for x in (scores, labels, mask[:, None] & (labels < 2))]
        return [
            *[ours(scores, labels, mask=mask, average=how) for how in ("macro", "micro")],
            ours(maps[0], maps[1], mask=maps[2], class_axis=1),
        ]

    found = run(averages, run.array(scores), run.array(labels), run.array(mask))
    for result, how in zip(found, ("macro", "micro", "macro"), strict=True):
        run.check(result, theirs(labels[mask], scores[mask], average=how))


@both
def test_labels_of_different_frequency_are_scored_apart(ours, theirs):
    rng, frequency = np.random.default_rng(0), np.geomspace(0.02, 0.7, 14)
    labels, scores = rng.random((2000, 14)) < frequency, rng.normal(frequency, 0.01, (2000, 14))
    assert ours(scores, labels) == pytest.approx(theirs(labels, scores))
    with pytest.raises(ValueError, match="can be read two ways"):
        ours(scores[None], labels[None])
    with pytest.raises(ValueError, match=r"AUROC\(num_classes=14\)"):
        evaluate(AUROC(), scores, labels)


def test_absent_classes_are_as_in_the_peers(eager):
    case = make_case("absent")
    p = softmax(case.logits, axis=-1)
    with warnings.catch_warnings(action="ignore"):
        by_class = tm.multiclass_average_precision(
            torch.tensor(p), torch.tensor(case.labels), CLASSES
        )
        by_label = average_precision_score(np.eye(CLASSES)[case.labels], p)
    with pytest.warns(UserWarning, match="average_precision needs positives"):
        eager.check(average_precision(eager.array(p), case.labels), by_class.item())
    eager.check(average_precision(eager.array(p), np.eye(CLASSES)[case.labels]), by_label)
    with pytest.warns(UserWarning, match="auroc needs positives and negatives"):
        eager.check(auroc(eager.array([0.3]), [1]), NAN)
    eager.check(average_precision(eager.array([0.3]), [1]), 1)
    eager.check(average_precision(eager.array([0.3]), [0]), 0)
    for function in (auroc, average_precision):
        eager.check(function(eager.array(np.zeros((0, 3))), np.zeros(0, int)), NAN)


@both
def test_narrowing_does_not_change_the_ranking(eager, ours, theirs):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 500)
    scores = expit(20 + rng.normal(2 * labels))
    assert len(np.unique(np.float32(scores))) < 5
    for given in (scores, scores.tolist(), (scores - 1) * 1e-60):
        eager.check(ours(given, eager.array(labels)), theirs(labels, scores), rtol=1e-6)


def test_narrowing_does_not_change_any_other_ranking(eager):
    logits, labels = np.array([[1, 1 + 1e-12, NAN], [1e-70, 1e-80, 1e-60]]), eager.array([1, 2])
    metrics = du.metrics.Collection(a=du.metrics.TopKAccuracy(1), b=du.metrics.Classification(3))
    assert_scores(evaluate(metrics, logits, labels), {"top1": 1, "accuracy": 1})
    eager.check(du.metrics.topk_accuracy(logits, labels), 1)
    with du.use_backend(eager.backend):
        eager.check(du.metrics.topk(logits, 3).indices, [[1, 0, 2], [2, 0, 1]], "index")


@pytest.mark.parametrize("function", [auroc, average_precision])
def test_a_perfect_ranking_is_exactly_one(eager, function):
    for positives in (7_001, 11_002, 15_003):
        labels = np.arange(22_004) >= 22_004 - positives
        eager.check(function(eager.array(np.arange(22_004.0)), labels), 1, rtol=0, atol=0)


@pytest.mark.parametrize("function", [auroc, average_precision, AUROC()])
def test_labels_that_are_not_binary(eager, function):
    call = (
        function if callable(function) else lambda *batch: function.update(function.init(), *batch)
    )
    scores = eager.array([0.1, 0.2, 0.3])
    with pytest.raises(ValueError, match="labels must not be NaN"):
        call(scores, [0, 1, NAN])
    for labels, remedy in [
        ([0, -1, 1], "pass labels > 0"),
        ([0, 9, 4], "pass a score for each"),
        ([0, 1, -100], "ignore_index=-100"),
        ([-2.5, 0.3, 1], "swap the two arguments"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            call(scores, labels)
    with pytest.raises(ValueError, match="swap the two arguments"):
        call(eager.array([0, 1, 2]), np.eye(3))


def test_labels_on_the_host_are_checked_beside_a_gpu(gpu):
    with pytest.warns(UserWarning, match="auroc needs positives and negatives"):
        auroc(torch.ones(3).to(gpu), [1, 1, 1])
    assert auroc(torch.arange(3.0).to(gpu), [0, 1, NAN], mask=[True, True, False]).item() == 1


def test_a_bad_label_that_cannot_be_seen_gives_nan(traced):
    area = traced.compile(auroc)
    for label in (NAN, -1, -100):
        traced.check(area(traced.array([1.0, 2, 3]), traced.array([0.0, 1, label])), NAN)
    traced.check(traced(auroc, traced.array(np.eye(3)), traced.array([0, 1, 3])), NAN)


@both
def test_logits_beside_class_labels_go_through_a_softmax(eager, ours, theirs):
    case = make_case("plain")
    shifted = case.logits + np.float32(np.arange(60) % 7 * 5)[:, None]
    expected = one_against_the_rest(theirs, softmax(case.flat_logits, axis=-1), case.labels)
    eager.check(ours(eager.array(shifted), case.labels), expected)


@both
def test_percentages_do_not(eager, ours, theirs):
    case = make_case("plain")
    percent = np.round(100 * softmax(case.logits, axis=-1))
    expected = one_against_the_rest(theirs, percent, case.labels)
    eager.check(ours(eager.array(percent), case.labels), expected)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16])
def test_half_precision_under_autocast(half, autocast):
    scores, labels = torch.tensor([0.1, 0.4, 0.4, 0.9], dtype=half), torch.tensor([0, 0, 1, 1])
    with torch.autocast("cpu", autocast):
        assert auroc(scores, labels) == 0.875
        assert average_precision(scores, labels.to(half)).item() == pytest.approx(5 / 6)


SCORES = {
    "logits": lambda z: z,
    "wide logits": lambda z: 20 * z,
    "probabilities": expit,
    "log-likelihoods": lambda z: 300 * z - 7000,
    "distances": lambda z: 100 * z + 1000,
    "a narrow range": lambda z: z / 1000 + 0.5,
    "tiny": lambda z: z * 1e-20,
    "rare": lambda z: expit(z - 9),
    "nearly certain": lambda z: expit(z + 8),
}


@pytest.mark.parametrize("kind", SCORES)
def test_streaming_is_within_its_bound(eager, kind):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 6000)
    scores = np.float32(SCORES[kind](rng.normal(labels)))
    metric = AUROC()
    parts = [metric.init(), metric.init()]
    # In order, so that no part knows the range of the scores.
    for i, rows in enumerate(scores.argsort().reshape(3, -1)):
        parts[i % 2] = metric.update(parts[i % 2], eager.array(scores[rows]), labels[rows])
    found = metric.compute(metric.merge(*parts))
    assert abs(found["auroc"] - roc_auc_score(labels, scores)) <= min(found["error_bound"], 5e-3)
    # Scores of both signs, far from the scale of logits, have the widest bound.
    assert found["error_bound"] < (1e-2 if kind == "tiny" else 5e-3)


def test_equal_scores_have_their_exact_area(eager):
    found = evaluate(AUROC(), eager.array([0.51, 0.51]), [0, 1])
    assert found == {"auroc": 0.5, "error_bound": 0.5}
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 300)
    z = rng.normal(labels)
    for scores in (z.round() / 10, np.int64(z), np.float32(expit(z + 17))):
        found = evaluate(AUROC(), scores, eager.array(labels))
        assert found["auroc"] == pytest.approx(roc_auc_score(labels, scores))
    assert evaluate(AUROC(num_classes=2), eager.array(np.zeros((300, 2))), labels)["auroc"] == 0.5


def test_scores_that_only_float32_ties_are_refused(eager):
    rng = np.random.default_rng(0)
    labels, metric = rng.integers(0, 2, 300), AUROC()
    z = rng.normal(labels)
    for scores in (np.exp(z - 200), z + 1e9, expit(z + 25), np.int64(4 * z + 1e9)):
        native = torch.tensor(scores) if eager.backend == "torch" else scores
        for given in (scores, native):
            state = metric.init()
            for rows in (labels == 0, labels == 1):  # No batch holds a pair.
                state = metric.update(state, given[rows], eager.array(labels[rows]))
            with pytest.raises(ValueError, match="cannot tell these scores apart"):
                metric.compute(state)


def test_scores_that_the_bins_of_classes_cannot_tell_apart_are_refused():
    labels = np.random.default_rng(0).integers(0, 2, (100, 2))
    for scores in (300.0 * labels - 7000, expit(labels - 40.0), 0.51 + 1e-6 * labels):
        with pytest.raises(ValueError, match="cannot tell these scores apart"):
            evaluate(AUROC(num_classes=2), scores, labels)


def test_a_state_of_gigabytes_is_refused():
    with pytest.raises(ValueError, match=r"needs a state of 3.1 GiB.*fewer bins"):
        AUROC(num_classes=50_000)


def test_streaming_keeps_the_order_of_any_scores(eager):
    scores = [NAN, -INF, -1e3, -1, 0, 1e-9, 0.5, 1 - 1e-7, 1, 2, 1e3, INF]
    for cut in range(1, len(scores)):
        found = evaluate(AUROC(), eager.array(scores), np.arange(len(scores)) >= cut)
        assert found == {"auroc": 1, "error_bound": 0}


@pytest.mark.parametrize("name", ["absent", "ties", "sequence", "map"])
def test_streaming_over_classes(eager, name):
    case, metric = make_case(name), AUROC(num_classes=CLASSES)
    p = softmax(case.flat_logits, axis=-1)
    expected = one_against_the_rest(roc_auc_score, p, case.flat_labels)
    found = score(eager, metric, case)
    assert abs(found["auroc"] - expected) <= found["error_bound"] + 1e-12 < 5e-3
    assert np.nanmean(found["class_auroc"]) == pytest.approx(found["auroc"])


def test_streaming_refuses_probabilities():
    case = make_case("plain")
    with pytest.raises(ValueError, match="they are probabilities"):
        evaluate(AUROC(num_classes=CLASSES), softmax(case.logits, axis=-1), case.labels)


def test_streaming_two_logits_and_several_labels(eager):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, (300, 2))
    scores = np.float32(rng.normal(labels))
    found = evaluate(AUROC(), eager.array(scores), labels[:, 1])
    expected = roc_auc_score(labels[:, 1], scores[:, 1] - scores[:, 0])
    assert abs(found["auroc"] - expected) <= found["error_bound"] < 1e-3
    found = evaluate(AUROC(num_classes=2), eager.array(scores), labels)
    assert abs(found["auroc"] - roc_auc_score(labels, scores)) <= found["error_bound"] < 1e-3
    with pytest.raises(ValueError, match="num_classes is None"):
        evaluate(AUROC(), eager.array(np.eye(3)), [0, 1, 2])


def test_streaming_reports_labels_that_could_not_be_seen(traced):
    metric, scores = AUROC(), traced.array([1.0, 2, 3])
    update = traced.compile(metric.update)

    def result(labels):
        return metric.compute(update(metric.init(), scores, traced.array(np.float32(labels))))

    for label in (NAN, -1, -100):
        with pytest.raises(ValueError, match=r"1 labels were not among.*ignore_index.*labels > 0"):
            result([0, 1, label])
    with pytest.warns(UserWarning, match="lacks positives or negatives"):
        assert_scores(result([1, 1, 1]), {"auroc": NAN})


def test_average_precision_of_two_columns_is_that_of_class_1(eager):
    scores, labels = eager.array(np.full((50, 2), 0.5)), eager.array([1] + [0] * 49)
    eager.check(average_precision(scores, labels), 0.02)
    eager.check(average_precision(scores, labels, average="macro"), 0.5)
