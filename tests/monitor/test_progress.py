import copy
import logging
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.monitor import Progress, TensorBoard, _pace, get_logger
from support.processes import run_python, run_ranks


def messages(text):
    return [re.fullmatch(r"\[[-\d]+ [:\d]+\] (.*)", line)[1] for line in text.splitlines()]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(_pace, "perf_counter", lambda: clock.now)
    return clock


def test_meters_by_name(eager):
    progress = Progress(window=1)
    progress.update(3, loss=eager.array(2.0), self=1)
    progress.update(loss=6.0)
    assert str(copy.deepcopy(progress)) == "loss 6 (3)  self 1 (1)"
    assert (list(progress), "loss" in progress, "lr" in progress) == (["loss", "self"], True, False)
    with pytest.raises(KeyError, match="no meter is named 'lr'"):
        progress["lr"]


def test_a_meter_may_have_any_name():
    progress = Progress()
    progress.update(n=-4.0)
    progress.update(1, n=0, count=7, loss=1.0)
    assert [progress[name].mean for name in ("n", "count", "loss")] == [-2, 7, 1]
    progress.update(n=3, loss=5.0)  # With no other count, it is that as well.
    assert (progress["n"].value, progress["n"].count, progress["loss"].mean) == (3, 3, 4)


def test_one_bad_value_adds_none():
    progress = Progress()
    with pytest.raises(ValueError, match="accuracy must be a scalar"):
        progress.update(loss=1.0, accuracy=np.ones(2))
    assert progress.meters == {}


def test_lines_give_the_eta_and_tell_data_time_from_step_time(clock, capsys):
    def slow_loader():
        for item in range(6):
            clock.now += 0.25
            yield item

    progress = Progress()
    for item in progress.track(slow_loader(), "train", every=2, total=6):
        clock.now += 59.75 if item == 0 else 1.75
        progress.update(loss=item)
    assert messages(capsys.readouterr().err) == [
        "train  [1/6]  eta 0:05:00  loss 0 (0)  step 60.00 s  data 250.0 ms",
        "train  [2/6]  eta 0:02:04  loss 0.5 (0.5)  step 31.00 s  data 250.0 ms",
        "train  [4/6]  eta 0:00:04  loss 1.5 (1.5)  step 2.00 s  data 250.0 ms",
        "train  [6/6]  took 0:01:10  loss 2.5 (2.5)  step 11.67 s  data 250.0 ms",
    ]


def test_a_resumed_loop_counts_on_and_short_steps_report_less_often(clock, capsys):
    for _ in Progress().track(range(8), every=2, start=100, min_seconds=3):
        clock.now += 1
    assert [line.split("  step")[0] for line in messages(capsys.readouterr().err)] == [
        "[101/108]  eta 0:00:07",
        "[104/108]  eta 0:00:04",
        "[108/108]  took 0:00:08",
    ]


def test_loaders_that_are_empty_or_have_no_length(clock, capsys):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([7, 8])

    assert list(Progress().track([])) == []
    assert list(Progress().track(x for x in "a")) == ["a"]
    assert list(Progress().track(torch.utils.data.DataLoader(Stream(), None))) == [7, 8]
    starts = [line.split("  step")[0] for line in messages(capsys.readouterr().err)]
    assert starts == ["[0/0]  took 0:00:00", "[1]", "[1]  took 0:00:00", "[1]", "[2]  took 0:00:00"]


def test_meters_are_read_only_for_a_report(monkeypatch):
    reads = []
    monkeypatch.setattr(Progress, "__str__", lambda _: reads.append(step) or "")
    for step in Progress().track(range(1, 26), every=10):  # noqa: B007
        pass
    assert reads == [1, 10, 20, 25]


def test_a_terminal_gets_a_bar_and_the_file_gets_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    get_logger(tmp_path)
    progress = Progress()
    for _ in progress.track(range(3), "train"):
        progress.update(loss=0.5)
    screen = capsys.readouterr().err
    assert re.search(r"\rtrain: +33%.* 1/3 \[00:00<00:00.*loss 0.5", screen)
    assert ("[1/3]" in screen, "[3/3]  took" in screen) == (False, True)
    logged = messages((tmp_path / "log.txt").read_text())
    assert [line[:12] for line in logged] == ["train  [1/3]", "train  [3/3]"]


def test_peak_memory_is_shown_once_a_device_reports_it(monkeypatch, capsys):
    import jax

    jax.devices()
    devices = [{"peak_bytes_in_use": size * 2**20} for size in (3, 5)]
    devices = [SimpleNamespace(memory_stats=stats.copy) for stats in devices]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    list(Progress().track([0]))
    assert capsys.readouterr().err.endswith("peak 5 MiB\n")


@pytest.mark.gpu
def test_peak_cuda_memory(capsys):
    for _ in Progress().track([0]):
        torch.empty(2**26, dtype=torch.uint8, device="cuda")
    assert int(re.search(r"peak (\d+) MiB", capsys.readouterr().err)[1]) >= 64


@pytest.mark.slow
def test_tracking_imports_no_framework_and_does_not_start_jax():
    run_python(
        "-c",
        """
import sys, dualutils as du
list(du.monitor.Progress().track([0]))
assert not {"torch", "jax", "tensorboardX"} & set(sys.modules)
import jax
list(du.monitor.Progress().track([0]))
jax.config.update("jax_num_cpu_devices", 2)  # This raises once JAX has started.
""",
    )


@pytest.mark.parametrize(
    ("arguments", "name"),
    [({"iterable": 5}, "iterable"), ({"every": 0}, "every"), ({"total": -1}, "total")],
)
def test_track_checks_its_arguments_at_once(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        Progress().track(**{"iterable": [], **arguments})


def test_the_logger_appends_each_line_once_and_without_colour(tmp_path, capsys, caplog):
    first, second = tmp_path / "runs" / "a", tmp_path / "b"
    get_logger(first).info("\x1b[1;34m%s\x1b[0m", "café")
    get_logger(second).info("moved")
    get_logger(first)
    get_logger().warning("back")
    assert messages((first / "log.txt").read_text("utf-8")) == ["café", "back"]
    assert messages((second / "log.txt").read_text()) == ["moved"]
    assert messages(capsys.readouterr().err) == ["café", "moved", "back"]
    assert logging.getLogger("dualutils").propagate is False
    with pytest.raises(ValueError, match="directory must be a folder"):
        get_logger(first / "log.txt")


def job(backend, folder):
    rank, folder = du.distributed.rank(), Path(folder)
    progress, results = Progress(), {}
    for value in [[1.0, 1.0, 1.0], [5.0]][rank]:
        values = {"loss": du.asarray(value, backend=backend), "précision": 2.0**40 + rank}
        progress.update(**dict(sorted(values.items(), reverse=rank == 1)))
    if rank == 1:
        progress.update(2, rare=math.inf)

    def sums(progress):
        return {name: (progress[name].mean, progress[name].count) for name in progress}

    results["once"] = sums(progress.synced())
    results["again"] = [sums(progress.synced()), sums(progress.synced().synced())]
    results["own"] = progress["loss"].mean
    results["window"] = progress.synced()["loss"].value
    results["empty"] = sums((progress if rank == 0 else Progress()).synced())

    get_logger(folder / str(rank)).info("from rank %d", rank)
    results["items"] = list(progress.track("ab"))
    with TensorBoard(folder / str(rank)) as board:
        board.stats("x", [1.0, 2.0], 0)
    return results


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.slow
def test_two_processes(backend, tmp_path):
    ranks = run_ranks(job, backend, 2, str(tmp_path))
    expected = {"loss": (2.0, 4), "précision": (2**40 + 0.25, 4), "rare": (math.inf, 2)}
    for results, own in zip(ranks, (1.0, 5.0), strict=True):
        assert [results["once"], *results["again"]] == [expected] * 3
        assert results["own"] == results["window"] == own
        assert results["empty"] == {"loss": (1.0, 3), "précision": (2**40, 3)}
        assert results["items"] == ["a", "b"]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert messages((tmp_path / "0" / "log.txt").read_text())[0] == "from rank 0"
