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


def test_equal_shapes_pool_in_auroc_as_they_always_did():
    labels, scores = np.eye(3)[[0, 1, 2, 0]], np.arange(12.0).reshape(4, 3) % 5
    with pytest.warns(UserWarning, match='auroc pools.*average="macro"'):
        assert auroc(scores, labels) == pytest.approx(roc_auc_score(labels.ravel(), scores.ravel()))
    expected = average_precision_score(labels, scores)
    assert average_precision(scores, labels) == pytest.approx(expected)
    with pytest.raises(ValueError, match="can be read two ways"):
        average_precision(scores[None], labels[None])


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
    ]:
        with pytest.warns(UserWarning, match=remedy):
            call(scores, labels)


def test_labels_on_the_host_are_checked_beside_a_gpu(gpu):
    with pytest.warns(UserWarning, match="auroc needs positives and negatives"):
        auroc(torch.ones(3).to(gpu), [1, 1, 1])
    assert auroc(torch.arange(3.0).to(gpu), [0, 1, NAN], mask=[True, True, False]).item() == 1


def test_a_bad_label_that_cannot_be_seen_gives_nan(traced):
    traced.check(traced(auroc, traced.array([1.0, 2, 3]), traced.array([0, 1, NAN])), NAN)
    traced.check(traced(auroc, traced.array(np.eye(3)), traced.array([0, 1, 3])), NAN)


def test_logits_with_class_labels_warn(eager):
    case = make_case("plain")
    with pytest.warns(UserWarning, match="Pass the softmax"):
        found = auroc(eager.array(case.logits), case.labels)
    eager.check(found, one_against_the_rest(roc_auc_score, case.logits, case.labels))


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
    "rare": lambda z: expit(z - 9),
    "nearly certain": lambda z: expit(z + 8),
}


@pytest.mark.parametrize("kind", SCORES)
def test_streaming_is_within_its_bound(eager, kind):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 6000)
    scores = np.float32(SCORES[kind](rng.normal(labels)))
    metric = AUROC()
    state = metric.init()
    for rows in np.arange(6000).reshape(3, -1):
        state = metric.update(state, eager.array(scores[rows]), labels[rows])
    found = metric.compute(state)
    assert abs(found["auroc"] - roc_auc_score(labels, scores)) <= found["error_bound"] < 5e-3


def test_the_bound_is_reached_and_a_loose_one_warns(eager):
    with pytest.warns(UserWarning, match="may be off by 0.500"):
        found = evaluate(AUROC(8), eager.array([0.51, 0.52]), [0, 1])
    assert found == {"auroc": 0.5, "error_bound": 0.5}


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


def test_streaming_notices_probabilities():
    case = make_case("plain")
    with pytest.warns(UserWarning, match="look like probabilities"):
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
    with pytest.warns(UserWarning, match="pass num_classes="):
        evaluate(AUROC(), eager.array(scores), labels)
    with pytest.raises(ValueError, match="num_classes is None"):
        evaluate(AUROC(), eager.array(np.eye(3)), [0, 1, 2])


@pytest.mark.parametrize(
    ("labels", "message", "area"),
    [
        ([0, 1, NAN], "is NaN, since 1 labels", NAN),
        ([0, 1, -100], "counted 1 labels that were neither", 1),
        ([1, 1, 1], "lacks positives or negatives", NAN),
    ],
)
def test_streaming_reports_labels_that_could_not_be_seen(traced, labels, message, area):
    metric = AUROC()
    state = traced(metric.update, metric.init(), traced.array([1.0, 2, 3]), traced.array(labels))
    with pytest.warns(UserWarning, match=message):
        assert_scores(metric.compute(state), {"auroc": area})


def test_average_precision_of_two_columns_says_that_it_averages_them(eager):
    scores, labels = eager.array(np.full((50, 2), 0.5)), eager.array([1] + [0] * 49)
    eager.check(average_precision(scores[:, 1], labels), 0.02)
    eager.check(average_precision(scores, labels, average="macro"), 0.5)
    with pytest.warns(UserWarning, match=r"scores\[:, 1\]"):
        eager.check(average_precision(scores, labels), 0.5)
