"""A user's own metric on Summed."""

import copy
import pickle
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.metrics import Classification, Collection, Metric, Summed
from metrics.cases import CLASSES, assert_scores, evaluate, make_case, score


@dataclass(frozen=True)
class Within(Summed):
    tolerance: float = 1.0
    note: str = field(default="", compare=False)

    def zeros(self):
        return {"close": 0, "error": 0.0}

    def terms(self, predictions, targets):
        error = abs(predictions - targets)
        return {"close": error < self.tolerance, "error": error}

    def result(self, totals):
        return {name: totals[name] / totals["samples"] for name in ("close", "error")}


class ByClass(Summed):
    """Not a dataclass, with vector totals, and it indexes with the labels."""

    def zeros(self):
        sums = np.zeros(CLASSES)
        return {"seen": np.zeros(CLASSES, int), "own": sums, "all": sums}

    def terms(self, logits, labels):
        xp = du.namespace(logits)
        own = xp.take_along_axis(
            logits, labels[..., None] + xp.zeros_like(logits, dtype=int), axis=-1
        )
        return {"seen": (labels, 1), "own": (labels, own[..., 0]), "all": logits}

    def result(self, totals):
        return dict(totals)


def test_it_gets_masks_and_merging(run):
    metric = Within()
    assert isinstance(metric, Metric)
    update = run.compile(lambda state, p, t, m: metric.update(state, p, t, mask=m))
    batch = [[0.5, 3], [np.nan, 0], [0, 0]], np.zeros((3, 2)), [True, False, True]
    state = update(metric.init(), *map(run.array, batch))
    found = metric.compute(metric.merge(state, update(state, *map(run.array, batch))))
    assert found == {"close": 0.75, "error": 3.5 / 4}
    assert type(found["close"]) is float
    assert np.isnan(metric.compute(metric.init())["close"])


@pytest.mark.parametrize("name", ["sequence", "map"])
def test_vector_totals_and_skipped_labels(run, name):
    case = make_case(name)
    logits, labels = case.flat_logits, case.flat_labels
    expected = {
        "seen": np.bincount(labels, minlength=CLASSES),
        "own": np.bincount(labels, logits[range(len(labels)), labels], CLASSES),
        "all": logits.sum(0),
        "samples": len(labels),
    }
    assert_scores(score(run, ByClass(), case), expected, atol=1e-4)
    together = Collection(own=ByClass(), classes=Classification(CLASSES))
    assert_scores(score(run, together, case), expected, atol=1e-4)


def test_a_state_belongs_to_its_settings():
    state = Within(1.0).init()
    with pytest.raises(ValueError, match=r"Within\(tolerance=2.0\), but to Within\(tolerance=1.0"):
        Within(2.0).compute(state)
    with pytest.raises(ValueError, match=r"b does not belong to ByClass\(\)"):
        ByClass().merge(ByClass().init(), state)
    Within(1.0, note="not a setting").compute(state)


def test_a_metric_copies_and_pickles_without_private_parts():
    metric = Classification(3)
    state = metric.update(metric.init(), np.eye(3), [0, 1, 1])
    assert b"_layout" not in pickle.dumps([metric, Collection(a=metric)])
    for again in (pickle.loads(pickle.dumps(metric)), copy.deepcopy(metric)):
        assert again == metric
        assert again.compute(state)["accuracy"] == 2 / 3


def test_no_graph_is_kept():
    state = Within().update(Within().init(), torch.ones(2, requires_grad=True), [0.0, 0.0])
    assert not any(x.total.requires_grad for x in state.totals.values())


def test_a_subclass_of_ours_is_used_as_written():
    class Reversed(Classification):
        def terms(self, logits, labels):
            return super().terms(-logits, labels)

    class Percent(Classification):
        def compute(self, state):
            return {"percent": 100 * super().compute(state)["accuracy"]}

    found = evaluate(Collection(a=Reversed(2), b=Percent(2)), np.eye(2), [0, 1])
    assert (found["accuracy"], found["percent"]) == (0, 100)


def metric_of(zeros, terms):
    methods = {"zeros": lambda _: zeros, "terms": lambda _, x: terms(x), "result": lambda _, t: t}
    return type("Mine", (Summed,), methods)()


@pytest.mark.parametrize(
    ("zeros", "terms", "error", "message"),
    [
        ({"a": 0}, lambda x: {"a": x / 2}, TypeError, "start it at 0.0"),
        ({"a": 0}, lambda x: {"b": x}, ValueError, r"keys of zeros, \['a'\], got \['b'\]"),
        ({"a": 0}, lambda x: {"a": x.sum()}, ValueError, "not their sum"),
        ({"a": 0, "b": 0}, lambda x: {"a": x, "b": x[:2]}, ValueError, "same samples"),
        ({"a": np.zeros(2)}, lambda x: {"a": x}, ValueError, r"its total's, \(2,\)"),
        ({"a": np.zeros(2)}, lambda x: {"a": (x, 1)}, IndexError, r"index of Mine.*got 2"),
        ({"a": 0}, lambda x: {"a": (x, 1)}, ValueError, "must be a vector"),
        ({"a": 1}, lambda x: {"a": x}, ValueError, "array of zeros"),
        ({"samples": 0}, lambda x: {"samples": x}, ValueError, "counted for you"),
        ({}, lambda x: {}, ValueError, "at least one total"),
    ],
)
def test_mistakes_are_named(zeros, terms, error, message):
    with pytest.raises(error, match=message):
        evaluate(metric_of(zeros, terms), np.arange(3))


def test_an_index_out_of_range_touches_no_entry_when_traced(traced):
    metric = metric_of({"a": np.zeros(2, int)}, lambda x: {"a": (x, 1)})
    state = traced(metric.update, metric.init(), traced.array([0, 1, 1, 2, -1]))
    assert metric.compute(state)["a"].tolist() == [1, 2]


@pytest.mark.parametrize("shapes", [((4, 1), (4,)), ((4,), (4, 1))])
def test_a_column_is_not_broadcast_against_a_row(eager, shapes):
    batch = [eager.array(np.ones(shape)) for shape in shapes]
    for metric in (Within(), Collection(own=Within())):
        with pytest.raises(ValueError, match=r"samples of shape \(4, 4\).*broadcast"):
            metric.update(metric.init(), *batch)
    assert evaluate(Within(), np.eye(4), np.zeros(4)) == {"close": 0.75, "error": 0.25}
