"""What each plot puts on its axes."""

import io
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import binomtest

import dualutils as du
from support.processes import run_python

LOGITS = np.log([[0.8, 0.1, 0.1]] * 4 + [[0.3, 0.45, 0.25]] * 2)
LABELS = [0, 0, 0, 2, 1, 0]
METRICS = du.metrics.Collection(
    a=du.metrics.Calibration(4), b=du.metrics.Classification(3, matrix=True)
)
RESULT = METRICS.compute(METRICS.update(METRICS.init(), LOGITS, LABELS))
AUDIT = {"suspects": np.array([2, 0]), "suggested": np.array([1, 1, 0])}


@pytest.fixture
def ax():
    return Figure().subplots()


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_reliability(ax):
    assert du.plot.reliability(RESULT, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.45, 0.5], [0.8, 0.75]], rtol=1e-6)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], [0, 1 / 3, 0, 2 / 3])
    interval = binomtest(3, 4).proportion_ci(method="wilson")
    np.testing.assert_allclose(ax.collections[0].get_segments()[1][:, 1], interval, atol=1e-4)
    assert ax.get_legend().get_title().get_text() == "ECE 5.0%"


def test_confusion(ax):
    du.plot.confusion(RESULT, class_names=["cat", "dog", "fox"], ax=ax)
    np.testing.assert_allclose(ax.images[0].get_array(), [[0.75, 0.25, 0], [0, 1, 0], [1, 0, 0]])
    cells = {text.get_position(): text.get_text() for text in ax.texts}
    assert cells == {(0, 0): "3", (1, 0): "1", (1, 1): "1", (0, 2): "1"}
    assert [label.get_text() for label in ax.get_yticklabels()] == ["cat", "dog", "fox"]
    shares = du.plot.confusion(RESULT, normalize=True, ax=Figure().subplots())
    assert texts(shares) == ["75%", "25%", "100%", "100%"]
    assert texts(du.plot.confusion({"confusion": np.eye(100, dtype=int)}, ax=Figure().gca())) == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({2: "c", 0: "a", 1: "b", 3: "unused"}, "abc"),
        ({"2": "c", "0": "a", "1": "b"}, "abc"),
        ({"c": 2, "a": 0, "b": 1}, "abc"),
        ({"c": "2", "a": "0", "b": "1"}, "abc"),
        ({"0": 2, "1": 0, "2": 1}, "120"),  # ImageFolder's class_to_idx, of numbered folders.
        ({0: 7, 1: 8, 2: 9}, "789"),
        ({9: 2, 7: 0, 8: 1}, "789"),
        (np.array([b"a", b"b", b"c"]), "abc"),
        (["a\r\n", "b\r\n", "c"], "abc"),
    ],
)
def test_class_names_as_people_hold_them(ax, given, expected):
    du.plot.confusion(RESULT, class_names=given, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(expected)


def test_class_names_in_any_backend_s_array(eager, ax):
    du.plot.confusion(RESULT, class_names=eager.array([4, 5, 6]), ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list("456")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["background", "a", "b", "c"], r"must name \d classes, got 4"),
        ({1: "a", 2: "b", 3: "c"}, "lacks 0"),
        ({"a": "x", "b": "y", "c": "z"}, "indices to names"),
        ("names.txt", "a name on each line"),
        (Path("names.txt"), "a name on each line"),
        ({"a", "b", "c"}, "in the order of the classes"),
    ],
)
def test_class_names_that_would_mislead_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        du.plot.confusion(RESULT, class_names=given)
    with pytest.raises((TypeError, ValueError), match=message):
        du.plot.suspects(AUDIT, np.ones((3, 2, 2)), [0, 1, 1], class_names=given)


def test_class_names_are_drawn_as_typed():
    names, figure, file = ["$10-$20", r"$\oops_$", "c"], Figure(), io.StringIO()
    left, right = figure.subplots(1, 2)
    du.plot.confusion(RESULT, class_names=names, ax=left)
    du.plot.suspects(AUDIT, np.ones((3, 2, 2)), [0, 1, 1], class_names=names[:2], ax=right)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    assert [file.getvalue().count(f"{name}</text>") for name in names] == [4, 4, 2]


@pytest.mark.parametrize("shape", [(5, 6), (1, 5, 6), (3, 5, 6), (5, 6, 3)])
def test_suspects(eager, ax, shape):
    images = np.random.default_rng(0).normal(size=(3, *shape))
    du.plot.suspects(
        AUDIT, eager.array(images), eager.array([0, 1, 1]), class_names=["a", "b"], ax=ax
    )
    assert texts(ax) == ["#2 given: b", "suggested: a", "#0 given: a", "suggested: b"]
    first = images[2] if shape[0] == 5 else np.moveaxis(images[2], 0, -1).squeeze()
    expected = (first - first.min()) / np.ptp(first)
    np.testing.assert_allclose(ax.images[0].get_array(), expected, atol=1e-6)


def test_suspects_of_a_real_audit(ax):
    audit, labels = du.curriculum.LabelAudit(3), [0, 1, 1]
    state = audit.update(audit.init(), [[3.0, 0], [0, 3], [3, 0]], labels, [0, 1, 2])
    du.plot.suspects(audit.compute(state), np.zeros((3, 2, 2)), labels, ax=ax)
    assert texts(ax) == ["#2 given: 1", "suggested: 0"]
    none = du.plot.suspects(audit.compute(audit.init()), [], labels, ax=Figure().gca())
    assert none.get_title() == "No suspect labels"


def test_label_density(eager, ax):
    labels, edges = eager.array([0.5, 1.5, 1.5, 9.0]), [0, 1, 2, np.inf]
    density = du.imbalance.label_density(labels, edges)
    smoothed = du.imbalance.label_density(labels, edges, window=[1, 1, 1])
    du.plot.label_density(density, edges, smoothed=smoothed, ax=ax)
    counts, drawn_edges, _ = ax.patches[0].get_data()
    assert (counts.tolist(), drawn_edges.tolist()) == ([1, 2, 1], [0, 1, 2, 3])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1.2, 1.6, 1.2])


def test_without_axes_each_makes_a_figure_that_can_be_saved(tmp_path):
    matplotlib.use("agg")
    from matplotlib import pyplot

    figure = du.plot.confusion(RESULT).figure
    assert figure is not du.plot.reliability(RESULT).figure
    figure.savefig(tmp_path / "plot.png")
    pyplot.close("all")
    assert pyplot.imread(tmp_path / "plot.png").std() > 0


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: du.plot.confusion({"accuracy": 1.0}), "matrix=True"),
        (lambda: du.plot.reliability({"fine/confidence": 1}), "without the prefix"),
        (lambda: du.plot.confusion(RESULT, class_names=["cat"]), "must name 3 classes"),
        (lambda: du.plot.suspects(AUDIT, np.ones((3, 64)), [0, 1, 1]), r"images\[2\] must have"),
        (lambda: du.plot.suspects(AUDIT, np.ones((3, 8, 8)), [0, 1]), "labels must have"),
        (lambda: du.plot.label_density(np.ones(50), [0, 1, 2]), "a count for each bin"),
    ],
)
def test_bad_input(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"its 'plot' extra: dualutils\[plot\]"):
        du.plot.reliability(RESULT)


@pytest.mark.slow
def test_importing_it_does_not_import_matplotlib():
    code = "import sys, dualutils.plot; print('matplotlib' in sys.modules)"
    assert run_python("-c", code).strip() == "False"


def test_the_curriculum_s_course():
    rule = du.curriculum.RunParameters(num_instances=8, epochs=4, held_out=0.25)
    state = rule.init()
    assert du.plot.curriculum(rule.compute(state)).get_title() == "No sample is left out"
    for epoch in range(4):
        _, state = rule.step(state, epoch * np.eye(8), np.arange(8), np.arange(8))
    result = rule.compute(state) | {"began": 2.0, "left_out": np.arange(1200)}
    ax = du.plot.curriculum(result)
    assert ax.get_title() == "Left out 1,200 samples, beginning after epoch 2"
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 1 / (1 + 7 / np.exp(range(4))), rtol=1e-5)
    with pytest.raises(ValueError, match="no 'left_out'"):
        du.plot.curriculum(state)
