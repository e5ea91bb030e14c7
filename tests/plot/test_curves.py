"""The curves of runs, read from their folders."""

import io
import os

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import dualutils as du


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def logged(folder, **curves):
    with du.monitor.ScalarLog(folder) as log:
        for name, values in curves.items():
            for step, value in enumerate(values, 1):
                log.write(step, **{name: value})
    return folder


def labels(legend):
    return [text.get_text() for text in legend.get_texts()]


def test_a_run_that_was_resumed_has_each_step_once(tmp_path):
    for steps in (2, 3):
        with du.run.Run(tmp_path, {}) as run:
            for step in run.steps(range(run.step, steps)):
                run.log(loss=1 / (step + 1))
    figure = du.plot.curves(tmp_path)
    (panel,) = figure.axes
    np.testing.assert_allclose(panel.lines[0].get_xydata(), [[1, 1], [2, 1 / 2], [3, 1 / 3]])
    assert (panel.get_title(), panel.get_yscale(), figure.legends) == ("loss", "linear", [])


def test_each_run_keeps_its_colour_in_every_panel(tmp_path):
    a, b = logged(tmp_path / "a", loss=[2, 1]), logged(tmp_path / "b", loss=[3], top1=[0.5])
    for runs in ([a, str(b)], [[a, b]], [tmp_path], [{"a": a, "b": b}]):
        figure = du.plot.curves(*runs)
        loss, top1 = figure.axes
        assert [line.get_ydata().tolist() for line in loss.lines] == [[2, 1], [3]]
        assert loss.lines[0].get_color() != loss.lines[1].get_color() == top1.lines[0].get_color()
        assert (top1.lines[0].get_marker(), labels(figure.legends[0])) == (".", ["a", "b"])


def test_runs_of_one_name_are_told_apart_on_the_user_s_axes(tmp_path):
    runs = [logged(tmp_path / name / "run", loss=[1], lr=[2]) for name in "ab"]
    ax = Figure().subplots()
    assert du.plot.curves(runs, names="lr", ax=ax) is ax.figure
    assert labels(ax.get_legend()) == [f"{name}{os.sep}run" for name in "ab"]
    assert ax.lines[0].get_ydata().tolist() == [2]


def test_a_long_curve_keeps_its_spike_and_its_nans(tmp_path):
    values = np.ones(1000)
    values[[400, 801]], values[996:] = (101, np.inf), np.nan
    (panel,) = du.plot.curves(logged(tmp_path, loss=values.tolist())).axes
    line, crosses = panel.lines
    np.testing.assert_array_equal(
        line.get_xydata()[[0, 100, 200, 249]].T, [[2.5, 402.5, 802.5, 998.5], [1, 26, 1, np.nan]]
    )
    assert panel.collections[0].get_paths()[0].vertices[:, 1].max() == 101
    assert (crosses.get_xdata().tolist(), panel.get_yscale()) == ([802.5, 998.5], "log")


def test_names_and_labels_are_drawn_as_typed(tmp_path):
    texts, file = ["$10-$20", r"_$\oops_$"], io.StringIO()
    run = logged(tmp_path, **{text: [np.nan] for text in texts})
    figure = du.plot.curves(dict.fromkeys([*texts, "caf\udce9"], run))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    assert [file.getvalue().count(f">{text}</text>") for text in texts] == [2, 2]


def test_what_cannot_be_drawn_is_named(tmp_path):
    wide = logged(tmp_path / "wide", **{f"layer {i}": [1] for i in range(25)})
    for runs, options, message in (
        ([], {}, "1 to 28 folders, got 0"),
        (logged(tmp_path / "empty"), {}, "nothing has been logged"),
        (wide, {}, "1 to 24 scalars, got 25"),
        (wide, {"names": ["loss"]}, "no run has logged 'loss'; names may be 'layer 0'"),
        (wide, {"ax": Figure().subplots()}, "one scalar for ax"),
    ):
        with pytest.raises(ValueError, match=message):
            du.plot.curves(runs, **options)
    with pytest.raises(FileNotFoundError, match="absent"):
        du.plot.curves(wide, tmp_path / "absent")
    assert pyplot.get_fignums() == []
