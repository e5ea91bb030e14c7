"""Every file is read back by TensorBoard's own reader."""

import io
import math
import pickle
import sys

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dualutils.monitor import TensorBoard
from support.processes import run_python


def read(folder):
    return EventAccumulator(str(folder), {"histograms": 0}).Reload()


def scalars(events, name):
    return [(event.step, event.value) for event in events.Scalars(name)]


def test_scalars_and_stats(eager, dtype, tmp_path):
    with TensorBoard(tmp_path) as board:
        board.scalar("train/loss", eager.array(0.5, dtype), eager.array(3))
        board.stats("sigma", eager.array([[1.0, 2.0], [3.0, 10.0]], dtype), step=7)
    events = read(tmp_path)
    assert scalars(events, "train/loss") == [(3, 0.5)]
    for name, value in {"highest": 10, "lowest": 1, "mean": 4, "std": math.sqrt(50 / 3)}.items():
        assert scalars(events, f"sigma/{name}") == [(7, pytest.approx(value))]
    (event,) = events.Histograms("sigma")
    found = event.histogram_value
    assert (event.step, found.min, found.max, found.sum, sum(found.bucket)) == (7, 1, 10, 16, 4)


@pytest.mark.parametrize(
    "values", [[1.0, math.nan, math.inf, 2.0], [1e30] * 2, [1.0, 1 + 2e-16], [True, False]]
)
def test_awkward_values_still_make_a_histogram(values, tmp_path):
    with TensorBoard(tmp_path) as board:
        board.stats("x", values, 0)
    assert sum(read(tmp_path).Histograms("x")[0].histogram_value.bucket) == 2


@pytest.mark.parametrize("values", [[], [math.nan]])
def test_statistics_of_nothing_are_nan(values, tmp_path):
    with TensorBoard(tmp_path) as board:
        board.stats("x", values, 0)
    events = read(tmp_path)
    assert [math.isnan(events.Scalars(tag)[0].value) for tag in events.Tags()["scalars"]] == [1] * 4
    assert events.Tags()["histograms"] == []


def test_images(eager, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), np.uint8)
    with TensorBoard(tmp_path) as board:
        board.images("bytes", eager.array(pixels), 0)
        board.images("floats", eager.array(pixels.transpose(0, 3, 1, 2) / 127.5 - 1), 0)
        board.images("grey", eager.array(pixels[..., :1] / 255), 0, value_range=(0, 1))
    events, row = read(tmp_path), np.hstack(pixels)
    for name, expected in {"bytes": row, "floats": row, "grey": row[..., [0, 0, 0]]}.items():
        picture = Image.open(io.BytesIO(events.Images(name)[0].encoded_image_string))
        np.testing.assert_array_equal(picture.convert("RGB"), expected)


def test_reopening_within_a_second_loses_nothing(tmp_path):
    board = TensorBoard(tmp_path)
    for step in range(3):
        board.scalar("x", step, step)
        board.close()
        board = pickle.loads(pickle.dumps(board))
    board.close()
    assert scalars(read(tmp_path), "x") == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.slow
def test_a_script_that_never_closes_loses_nothing(tmp_path):
    script = "import dualutils as du; b = du.monitor.TensorBoard('.')\n"
    script += "for i in range(200): b.scalar('x', i, i)"
    run_python("-c", script, cwd=tmp_path, imported="torch")
    assert len(scalars(read(tmp_path), "x")) == 200


def test_tags_are_kept_as_they_are(tmp_path):
    names = ["acc@1", "acc_1", "acc 1", "/acc_1", "précision (%)"]
    with TensorBoard(tmp_path) as board:
        for value, name in enumerate(names):
            board.scalar(name, value, 0)
            board.histogram(f"{name}h", [value], 0)
            board.images(f"{name}i", np.zeros((1, 2, 2, 3), np.uint8), 0, layout="NHWC")
    events = read(tmp_path)
    assert [scalars(events, name) for name in names] == [[(0, i)] for i in range(5)]
    assert events.Tags()["histograms"] == [f"{name}h" for name in names]
    assert events.Tags()["images"] == [f"{name}i" for name in names]


KILLED = """
import os, signal, dualutils as du
board = du.monitor.TensorBoard(".")
for step in range(1, 32):
    board.scalar("x", 0, step)
    board.scalar("rare", 0, step)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_resume_after_a_kill_keeps_the_earlier_steps_and_drops_the_later(tmp_path):
    run_python("-c", KILLED, cwd=tmp_path, imported="torch", status=-9)
    assert len(scalars(read(tmp_path), "x")) == 31
    board = TensorBoard(tmp_path, resume_from=28)
    board.scalar("x", 1, 29)
    board.close()
    board.scalar("x", 1, 30)
    board.flush()
    kept = [(step, 0) for step in range(1, 29)]
    assert scalars(read(tmp_path), "x") == [*kept, (29, 1), (30, 1)]
    assert scalars(read(tmp_path), "rare") == kept
    server = plugin_event_accumulator.EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    assert [event.step for event in server.Tensors("x")] == list(range(1, 31))


FULL_DISK = """
import resource, warnings, dualutils as du
board, (_, hard) = du.monitor.TensorBoard("."), resource.getrlimit(resource.RLIMIT_FSIZE)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for limit, steps in [(10, range(5)), (1001, range(5, 500)), (hard, range(500, 503))]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        for step in steps:
            board.scalar("x", step, step)
        board.flush()
board.close()
print([str(warning.message) for warning in caught])
"""


@pytest.mark.slow
def test_a_full_disk_warns_once_and_logging_goes_on_when_there_is_room(tmp_path):
    printed = run_python("-c", FULL_DISK, cwd=tmp_path, imported="torch")
    assert printed.count("are being dropped") == printed.count("File too large") == 1
    steps = [step for step, _ in scalars(read(tmp_path), "x")]
    assert 10 < len(steps) < 100
    assert steps == [*range(5, 2 + len(steps)), 500, 501, 502]


def test_bad_arguments_are_named(tmp_path):
    with TensorBoard(tmp_path) as board:
        with pytest.raises(ValueError, match="step must be a whole number"):
            board.scalar("x", 1.0, 0.5)
        with pytest.raises(ValueError, match="value must be a scalar"):
            board.scalar("x", np.ones(2), 0)
        with pytest.raises(TypeError, match="name"):
            board.stats(np.ones(2), "x", 0)
        with pytest.raises(TypeError, match="array"):
            board.histogram("x", ["a"], 0)


def test_without_tensorboardx_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ModuleNotFoundError, match=r"dualutils\[tensorboard\]"):
        TensorBoard(tmp_path)
