import json
import math
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from dualutils.checkpoint import Entry, Manager, _folder, load, load_per_process, save
from support.processes import run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("step_0*.safetensors"))


def fill(manager, losses, start=0):
    return [
        manager.save(step, {"w": np.full(4, step)}, None if loss is None else {"loss": loss})
        for step, loss in enumerate(losses, start)
    ]


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_nothing_saved_yet(tmp_path):
    manager = Manager(tmp_path / "new", best=("loss", "min"))
    assert (manager.latest(), manager.best()) == (None, None)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 3)])
def test_keeps_the_newest_and_the_best_across_restarts(tmp_path, mode, best):
    for step, loss in enumerate([math.nan, 0.1, 0.1, math.inf, None, 0.5, math.nan, 0.4]):
        manager = Manager(tmp_path, keep=2, best=("loss", mode))
        fill(manager, [loss], step)
    assert steps(tmp_path) == [best, 6, 7]
    assert (load(manager.best())["w"][0], load(manager.latest())["w"][0]) == (best, 7)


def test_a_manager_without_a_criterion_spares_the_earlier_best(tmp_path):
    fill(Manager(tmp_path, keep=1, best=("loss", "min")), [0.3, 0.1, 0.2])
    fill(Manager(tmp_path, keep=1), [None, None], 3)
    assert steps(tmp_path) == [1, 4]


def test_keep_none_keeps_all_and_steps_sort_as_numbers(tmp_path):
    manager = Manager(tmp_path, keep=None)
    paths = [manager.save(step, step) for step in (1, 2, 3, 99_999_999, 100_000_000)]
    assert (sorted(tmp_path.iterdir()), manager.latest()) == (sorted(paths), paths[-1])


def test_steps_and_metrics_may_be_any_backend_s_scalars(eager, tmp_path):
    manager = Manager(tmp_path, best=("top1", "max"))
    best = manager.save(eager.array(1), {}, {"top1": eager.array(0.75, "bfloat16")})
    manager.save(eager.array(2), {}, {"top1": eager.array(0.5)})
    assert manager.best() == best == tmp_path / "step_00000001.safetensors"


def test_prunes_only_its_own_files(tmp_path):
    manager = Manager(tmp_path, keep=1)
    (first,) = fill(manager, [None], 10)
    foreign = [tmp_path / f"step_0000000{i}.safetensors" for i in range(4)]
    foreign += [tmp_path / name for name in ("final.safetensors", "step_5.safetensors", ".a.tmp")]
    save(foreign[0], "by hand")
    foreign[1].write_text("notes")
    foreign[2].mkdir()
    for path in foreign[3:]:
        shutil.copy(first, path)
    last = fill(manager, [None, None], 11)[-1]
    assert sorted(tmp_path.iterdir()) == sorted([*foreign, last])


def test_falls_back_past_damaged_files_with_a_warning(tmp_path):
    manager = Manager(tmp_path, best=("loss", "min"))
    paths = fill(manager, [0.3, 0.2, 0.1])
    paths[2].write_bytes(paths[2].read_bytes()[:-1])
    flip_last_byte(paths[1])
    for find in (manager.latest, manager.best):
        with pytest.warns(UserWarning, match="skipping") as caught:
            assert find() == paths[0]
        assert f"{paths[2]} is truncated" in str(caught[0].message)
        assert f"{paths[1]} has been altered" in str(caught[1].message)
        assert {warning.filename for warning in caught} == {__file__}
    paths[0].write_bytes(b"")
    with pytest.raises(ValueError, match="No sound checkpoint is left"):
        manager.latest()


def test_a_damaged_best_does_not_cost_the_second_best(tmp_path):
    paths = fill(Manager(tmp_path, best=("loss", "min")), [0.2, 0.1, 0.9])
    flip_last_byte(paths[1])
    manager = Manager(tmp_path, keep=1, best=("loss", "min"))
    with pytest.warns(UserWarning, match="has been altered"):
        fill(manager, [0.8], 3)
    assert manager.best() == paths[0]


def test_saving_an_earlier_step_deletes_neither_it_nor_later_ones(tmp_path):
    manager = Manager(tmp_path, keep=2)
    fill(manager, [None, None], 8)
    fill(manager, [None] * 3)
    assert steps(tmp_path) == [1, 2, 8, 9]


@pytest.mark.parametrize(
    ("best", "metrics"), [(("loss", "min"), None), (None, None), (None, {"top1": 0.5})]
)
def test_saving_the_best_step_again_does_not_lose_it(tmp_path, best, metrics):
    Manager(tmp_path, keep=1, best=("loss", "min")).save(1, "first", {"loss": 0.1})
    manager = Manager(tmp_path, keep=1, best=best)
    manager.save(1, "again", metrics)
    manager.save(2, "worse", {"loss": 0.2})
    assert manager.entries()[0].metrics == {"loss": 0.1, **(metrics or {})}
    assert load(Manager(tmp_path, best=("loss", "min")).best()) == "again"


def test_new_metrics_replace_the_old_ones(tmp_path):
    manager = Manager(tmp_path, best=("loss", "min"))
    manager.save(1, {}, {"loss": 0.1, "top1": 0.9})
    last, first = manager.save(3, {}), tmp_path / "step_00000001.safetensors"
    assert manager.entries() == [Entry(1, first, {"loss": 0.1, "top1": 0.9}), Entry(3, last, {})]
    manager.save(3, {}, {"loss": 0.3, "top1": 0.8})
    manager.save(3, {}, {"loss": 0.4})
    assert manager.entries()[1].metrics == {"loss": 0.4}


@pytest.mark.parametrize("restarts", [False, True])
def test_after_a_rewind_the_new_steps_are_the_newest(tmp_path, restarts):
    manager = Manager(tmp_path)

    def save_all(*numbers):
        for step in numbers:
            if restarts:
                _folder._last_saves.clear()
            path = (Manager(tmp_path) if restarts else manager).save(step, step)
            assert Manager(tmp_path).latest() == path
        return steps(tmp_path)

    assert save_all(800, 900, 1000, 820, 840, 860) == [820, 840, 860, 900, 1000]
    assert save_all(880) == [840, 860, 880, 900, 1000]
    assert save_all(850) == [840, 850, 860, 880, 900, 1000]
    assert save_all(870, 910) == [850, 870, 910, 1000]
    assert save_all(1010) == [870, 910, 1010]
    assert save_all(900, 1020) == [900, 1010, 1020]


def test_a_copy_through_a_mac_that_lost_the_file_times_resumes_alike(tmp_path):
    for step in (800, 900, 1000, 820, 840, 860):
        Manager(tmp_path / "run").save(step, step)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for age, path in enumerate(sorted(copy.iterdir())):
        os.utime(path, (age, age))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7Mac OS X")
    assert load(Manager(copy).latest()) == 860
    Manager(copy).save(880, 880)
    assert steps(copy) == [840, 860, 880, 900, 1000]


@pytest.mark.parametrize("times", ["kept", "equal", "by name"])
def test_a_folder_that_release_0_2_rewound(tmp_path, times):
    with zipfile.ZipFile(Path(__file__).parents[1] / "data" / "rewound-0.2.0.zip") as archive:
        archive.extractall(tmp_path)
    order = {"kept": [3, 4, 5, 1, 2], "equal": [1] * 5, "by name": [1, 2, 3, 4, 5]}[times]
    for time, path in zip(order, sorted(tmp_path.iterdir()), strict=True):
        os.utime(path, (time, time))
    manager = Manager(tmp_path)
    if times == "by name":  # Just as if the run had gone on past its abandoned steps.
        with pytest.raises(ValueError, match=r"step_00000860.* or step_00001000.* was saved last"):
            manager.latest()
    else:
        assert load(manager.latest()) == 860
    assert manager.save(880, 880) == manager.latest()
    assert steps(tmp_path) == [840, 860, 880, 900, 1000]


def test_another_process_s_rewind_is_seen(tmp_path):
    manager = Manager(tmp_path / "run")
    manager.save(900, 0)
    Manager(tmp_path / "other").save(900, 0)
    shutil.copy(Manager(tmp_path / "other").save(820, 0), tmp_path / "run")
    assert manager.save(950, 0) == manager.latest()


def test_an_abandoned_step_s_metrics_do_not_pass_to_new_weights(tmp_path):
    manager = Manager(tmp_path, best=("loss", "min"))
    fill(manager, [0.5, 0.1], 8)
    fill(manager, [0.4, None, None], 7)
    assert [entry.metrics for entry in manager.entries()] == [{"loss": 0.4}, {}, {}]


@pytest.mark.parametrize("best", [("loss", "min"), None])
@pytest.mark.parametrize("again", [[9, 8, 7], [9, None], [9, math.nan]])
def test_a_script_that_starts_again_does_not_cost_the_best(tmp_path, best, again):
    first = Manager(tmp_path, keep=1, best=("loss", "min"))
    for step, loss in enumerate([3, 0.1, 2]):
        first.save(step, loss, {"loss": loss})
    for _ in range(2):
        second = Manager(tmp_path, keep=1, best=best)
        assert fill(second, again)[-1] == second.latest()
        assert load(first.best()) == 0.1
    assert steps(tmp_path / "replaced") == [1]
    assert fill(first, [0.05], 1) == [first.best()]


@pytest.mark.parametrize(
    ("settings", "kept"), [({"keep_every": 2}, [2, 4]), ({"keep": None}, [1, 2, 3, 4, 5])]
)
def test_what_was_kept_for_good_stays_under_other_settings(tmp_path, settings, kept):
    fill(Manager(tmp_path, **{"keep": 1} | settings), [None] * 5, 1)
    fill(Manager(tmp_path, keep=1), [None] * 4, 4)
    fill(Manager(tmp_path, keep=1, keep_every=9), [None] * 4, 8)
    assert steps(tmp_path) == [*kept, 9, 11]


@pytest.mark.parametrize("read", [load, load_per_process])
def test_loading_the_latest_of_nothing_names_the_cause(tmp_path, read):
    with pytest.raises(TypeError, match=r"path is None, which a Manager's latest\(\)"):
        read(Manager(tmp_path).latest())


def test_falling_back_past_a_damaged_file(tmp_path):
    flip_last_byte(fill(Manager(tmp_path), [None], 400)[0])
    assert fill(Manager(tmp_path), [None], 310) == [Manager(tmp_path).latest()]


def test_every_nth_step_is_kept(tmp_path):
    fill(Manager(tmp_path, keep=2, keep_every=4), [None] * 11, 1)
    assert steps(tmp_path) == [4, 8, 10, 11]


def test_keeping_all_costs_a_save_no_look_at_the_others(tmp_path, monkeypatch):
    fill(Manager(tmp_path, keep=None), [None] * 110)
    for module, name in ((os, "listdir"), (os, "scandir"), (_folder, "_read_record")):
        monkeypatch.setattr(module, name, None)
    fill(Manager(tmp_path, keep=None), [None] * 2, 110)
    monkeypatch.undo()
    assert steps(tmp_path) == list(range(112))


def test_a_failure_to_prune_is_only_a_warning(tmp_path, monkeypatch):
    manager, unlink = Manager(tmp_path, keep=1), Path.unlink
    (first,) = fill(manager, [None])

    def refuse(path, **options):
        if path == first:
            raise PermissionError("in use")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse)
    with pytest.warns(UserWarning, match="could not prune"):
        fill(manager, [None], 1)
    assert steps(tmp_path) == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: Manager(folder, keep=0), "keep must be at least 1"),
        (lambda folder: Manager(folder, best="loss"), "best must be a pair"),
        (lambda folder: Manager(folder, best=("loss", "low")), r"best\[1\] must be one of"),
        (lambda folder: Manager(folder).best(), "needs a criterion"),
        (lambda folder: Manager(folder).save(-1, {}), "step must be at least 0"),
        (lambda folder: Manager(folder).save(1.5, {}), "step must be an integer"),
        (lambda folder: Manager(folder).save(1, {}, 0.5), "metrics must map"),
        (lambda folder: Manager(folder).save(1, {}, {"a": [1, 2]}), r"metrics\['a'\] must be one"),
        (lambda folder: Manager(folder, best=("a", "min")).save(1, {}, {"b": 1}), "hold 'a'"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(tmp_path, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["blocking", "background"])
def test_fifty_kills_never_leave_the_folder_without_a_checkpoint(tmp_path, mode):
    reports = json.loads(run_python(Path(__file__).with_name("kill_saves.py"), tmp_path, 50, mode))
    assert len(reports) >= 50
    for report in reports:
        assert report["exit_code"] == -9
        for saved in ("latest", "single"):
            step, values = report[saved]
            assert values == [step]
            assert step >= report["finished"]
    # The kills did land inside saves, and what those leave behind does not pile up.
    assert sum(report["unfinished_files"] > 0 for report in reports) >= 10
    assert max(report["unfinished_files"] for report in reports) == 1
    assert max(report["unfinished_single_files"] for report in reports) == 1
