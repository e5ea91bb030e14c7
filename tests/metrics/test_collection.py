"""Collection, and what must hold for every streaming metric in it."""

import pickle

import jax
import numpy as np
import pytest
import torch

import dualutils as du
from dualutils._core import trees
from dualutils.metrics import (
    AUROC,
    Calibration,
    Classification,
    Collection,
    Mean,
    RealFakeAccuracy,
    Regression,
    TopKAccuracy,
)
from metrics.cases import CLASSES, assert_scores, evaluate, make_case, score
from support.gpu import costs
from support.runner import assert_identical, snapshot
from support.versions import at_least

MEMBERS = {
    "top": TopKAccuracy((1, 3)),
    "classes": Classification(CLASSES, matrix=True),
    "calibration": Calibration(),
    "area": AUROC(num_classes=CLASSES),
    "fakes": RealFakeAccuracy(),
}
ALL = Collection(**MEMBERS)
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:AUROC has no area")


def one_by_one(case):
    batch = np.float32(case.flat_logits), case.flat_labels
    return {key: x for metric in MEMBERS.values() for key, x in evaluate(metric, *batch).items()}


@pytest.mark.parametrize("name", ["ties", "sequence", "map"])
def test_it_gives_what_its_members_give(run, name):
    case = make_case(name)
    found, expected = score(run, ALL, case), one_by_one(case)
    assert list(found) == list(expected)
    assert_scores(found, expected)
    assert found["top1"] == found["accuracy"]


def test_under_inductor(inductor):
    # On a CPU, the Inductor of torch 2.7 crashes on a mask for whole sequences (`try_loop_split`).
    case = make_case("sequence" if at_least("torch", "2.8") else "map")
    assert_scores(score(inductor, ALL, case), one_by_one(case))


def test_batches_add_up_and_leave_the_old_state_alone(eager):
    case = make_case("plain")
    parts = [
        ALL.update(ALL.init(), eager.array(case.logits[rows]), case.labels[rows])
        for rows in (slice(0, 30), slice(0, 0))
    ]
    before = snapshot(parts)
    state = ALL.update(ALL.merge(*parts), eager.array(case.logits[30:]), case.labels[30:])
    assert_scores(ALL.compute(state), one_by_one(case))
    assert_identical(parts, before)
    shapes = [
        {path: (x.shape, x.dtype) for path, x in trees.flatten(snapshot(each)).items()}
        for each in (ALL.init(), state)
    ]
    assert shapes[0] == shapes[1]


def test_an_empty_batch_gives_nan(run):
    state = run(ALL.update, ALL.init(), run.array(np.zeros((0, CLASSES))), run.array([], "int32"))
    scalars = [x for x in ALL.compute(state).values() if isinstance(x, float)]
    assert len(scalars) == 20
    assert np.isnan(scalars).all()


def test_under_scan_and_autocast():
    case = make_case("plain")
    batches = case.logits.reshape(4, 15, CLASSES), case.labels.reshape(4, 15)
    state = jax.lax.scan(lambda state, b: (ALL.update(state, *b), None), ALL.init(), batches)[0]
    assert_scores(ALL.compute(state), one_by_one(case))
    logits = torch.tensor(case.logits).half()
    with torch.autocast("cpu"):
        found = evaluate(ALL, logits, case.labels)
    assert_scores(found, evaluate(ALL, logits.float().numpy(), case.labels))


@pytest.mark.slow
def test_bfloat16_gives_one_result_on_both_frameworks():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, CLASSES, 3000)
    logits = 50 + rng.normal(2 * np.eye(CLASSES)[labels])  # In steps of 1/4, so with many ties.
    first, second = (
        evaluate(ALL, du.asarray(logits, backend=name, dtype="bfloat16"), labels)
        for name in ("torch", "jax")
    )
    assert_scores(first, second, rtol=1e-6)
    for key in ("top3", "confusion", "count", "macro_f1"):
        np.testing.assert_array_equal(first[key], second[key])


def test_the_work_is_shared(gpu_with_kernel):
    case = make_case("plain")
    batch = [torch.tensor(x).to(gpu_with_kernel) for x in case[:2]]

    def launches(metric):
        state = metric.init(like=batch[0])
        return costs(lambda: metric.update(state, *batch)).launches

    together = launches(ALL)
    assert together.count("summarize") == 1
    assert len(together) < 0.8 * sum(len(launches(metric)) for metric in MEMBERS.values())


def test_keys_that_several_metrics_give_are_prefixed():
    metrics = Collection(coarse=Calibration(2), fine=Calibration(20), top=TopKAccuracy(1))
    found = evaluate(metrics, *make_case("plain")[:2])
    assert {"coarse/ece", "fine/ece", "top1"} <= found.keys()
    assert "ece" not in found
    assert len(found["fine/count"]) == 20


def test_metrics_that_are_not_sums(eager):
    metrics = Collection(errors=Regression())
    batch = eager.array([1.0, 2, 9]), [1.0, 3, 0]
    state = metrics.update(metrics.init(), *batch, mask=[True, True, False])
    assert metrics.compute(metrics.merge(state, state))["mae"] == 0.5
    assert evaluate(Collection(loss=Mean()), batch[0]) == {"loss": 4.0}


def test_a_state_is_saved_and_loaded(eager, tmp_path):
    case = make_case("plain")
    state = ALL.update(ALL.init(), eager.array(case.logits), case.labels)
    du.checkpoint.save(tmp_path / "state", {"metrics": state})
    reordered = pickle.loads(pickle.dumps(Collection(**dict(reversed(MEMBERS.items())))))
    assert reordered == ALL
    loaded = du.checkpoint.load(tmp_path / "state", like={"metrics": reordered.init()})
    assert_scores(reordered.compute(loaded["metrics"]), ALL.compute(state), rtol=0, atol=0)


def test_the_labels_in_saved_states_do_not_change():
    metrics = [Classification(3), Calibration(), AUROC(), Collection(t=TopKAccuracy(), m=AUROC(8))]
    assert [label for metric in metrics for label in metric.init().totals] == [
        "Classification(num_classes=3, matrix=False)",
        "Calibration(bins=15)",
        "AUROC(bins=4096)",
        "Collection(m=AUROC(bins=8), t=TopKAccuracy(k=(1, 5)))",
    ]


def test_another_metric_s_state_is_refused(run):
    # These two have states of the same shapes.
    first, second = Collection(top=TopKAccuracy((1, 5))), Collection(top=TopKAccuracy((2, 5)))
    # Older versions of torch.compile refuse too, but leave the message out.
    shown = run.compiler != "aot_eager" or at_least("torch", "2.13")
    with pytest.raises(Exception, match="does not belong to" if shown else "Observed exception"):
        run(second.update, first.init(), run.array(np.eye(6)), run.array(range(6)))


def test_bad_states_and_members():
    with pytest.raises(TypeError, match="must be the CalibrationState"):
        Calibration().compute(Classification(3).init())
    with pytest.raises(TypeError, match="must be the RegressionState"):
        Regression().compute(Mean().init())
    with pytest.raises(ValueError, match="4 replicas"):
        ALL.compute(jax.tree.map(lambda x: np.stack([x] * 4), ALL.init()))
    with pytest.raises(ValueError, match="at least one metric"):
        Collection()
    with pytest.raises(TypeError, match="top must be a metric"):
        Collection(top=TopKAccuracy)
    with pytest.raises(ValueError, match="loss does not take logits and labels"):
        Collection(top=TopKAccuracy(), loss=Mean())
    with pytest.raises(TypeError, match="needs logits and labels, got 1"):
        ALL.update(ALL.init(), np.eye(CLASSES))


def test_a_metric_that_takes_another_batch_is_named():
    for other in (Regression(), AUROC()):
        metrics = Collection(other=other, loss=Mean())
        with pytest.raises(TypeError, match="2 arrays, but loss takes only values"):
            metrics.update(metrics.init(), [0.2, 0.7], [0, 1])
    metrics = Collection(fit=Regression())
    with pytest.raises(TypeError, match=r"fit takes only .* no ignore_index"):
        metrics.update(metrics.init(), [0.2, 0.7], [0, 1], ignore_index=-100)


@pytest.mark.parametrize(("name", "value"), [("ignore_index", -100), ("class_axis", 1)])
@pytest.mark.parametrize("metric", [Classification(2), TopKAccuracy(1), Collection(a=AUROC())])
def test_a_traced_setting_says_how_to_make_it_static(metric, name, value):
    with pytest.raises(TypeError, match=f"static_argnames='{name}'"):
        jax.jit(metric.update)(metric.init(), np.eye(2), np.arange(2), **{name: value})


@pytest.mark.parametrize(
    ("metric", "name", "key"),
    [
        (Classification(2), "logits", "accuracy"),
        (Calibration(), "logits", "nll"),
        (AUROC(), "scores", "auroc"),
    ],
)
def test_the_batch_may_be_named(metric, name, key):
    state = metric.update(metric.init(), labels=[0, 1], **{name: 30 * np.eye(2)})
    assert metric.compute(state)[key] == pytest.approx(0 if key == "nll" else 1, abs=1e-6)


def test_a_result_s_arrays_are_refused_with_the_way_to_leave_them_out(tmp_path):
    metric, manager = Classification(2), du.checkpoint.Manager(tmp_path)
    result = metric.compute(metric.update(metric.init(), np.eye(2), [0, 0]))
    with pytest.raises(TypeError, match=r"'precision'.*shape \(2,\).*np\.ndim\(x\) == 0"):
        manager.save(1, {}, result)
    with pytest.raises(ValueError, match=r"precision.*shape \(2,\).*np\.ndim\(x\) == 0"):
        du.monitor.Progress().update(**result)
    manager.save(1, result, {k: x for k, x in result.items() if np.ndim(x) == 0})
    assert manager.entries()[0].metrics["accuracy"] == 0.5
