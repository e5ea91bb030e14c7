"""Every test here is harmless even if the guards are broken."""

import os
from pathlib import Path

import pytest

import dualutils as du
from dualutils.run import _directory, prepare_directory


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """A home and a working folder of our own, each with a file to lose, and one earlier run."""
    for name in ("users/me", "work/project", "work/project/runs/old"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "notes.txt").write_text("keep")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "users/me"))
    monkeypatch.chdir(tmp_path / "work/project")


def notes(tmp_path):
    return len(list(tmp_path.rglob("notes.txt")))


def test_makes_parents_and_accepts_an_empty_folder(tmp_path):
    for options in ({}, {}, {"resume": True}, {"overwrite": True}):
        assert prepare_directory("runs/a/b", **options) == Path("runs/a/b")
    assert list(Path("runs/a/b").iterdir()) == []
    assert prepare_directory("~/run") == tmp_path / "users/me/run"


def test_never_asks_so_enter_cannot_delete_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "")
    with pytest.raises(FileExistsError, match=r"old is not empty.*resume=True.*overwrite=True"):
        prepare_directory("runs/old")
    assert prepare_directory("runs/old", resume=True) == Path("runs/old")
    assert notes(tmp_path) == 3


def test_overwrite_empties_only_that_folder_and_follows_no_inner_link(tmp_path):
    du.run.save_config("runs/old", {})
    du.run.save_config("runs/old/export", {})
    Path("runs/old/link").symlink_to(Path.home())
    Path("runs/old/export/link").symlink_to(Path.home())
    Path("runs/alias").symlink_to("old")
    prepare_directory("runs/alias", overwrite=True)
    assert list(Path("runs/old").iterdir()) == []
    assert Path("runs/alias").is_symlink()
    assert notes(tmp_path) == 2


@pytest.mark.parametrize("name", ["", " ", ".", "old/..", "missing/.."])
def test_an_empty_run_name_deletes_nothing(tmp_path, name):
    with pytest.raises(ValueError, match="name may be empty"):
        prepare_directory(f"runs/{name}", overwrite=True)
    assert notes(tmp_path) == 3


def test_an_empty_run_name_that_pathlib_hid_deletes_nothing(tmp_path):
    du.run.save_config("runs/old", {})
    with pytest.raises(ValueError, match="other runs, such as 'old'"):
        prepare_directory(Path("runs") / "", overwrite=True)
    assert notes(tmp_path) == 3


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    "files",
    [
        ["model/seed0/config.json"],
        ["log.txt", "a/b/c/d/.e/config.json"],
        ["model/seed0/log.txt"],
        ["model/checkpoints/step_00000001.safetensors"],
        ["a/step_00000001.safetensors", "b/step_00000001.safetensors"],
    ],
)
def test_runs_at_any_depth_are_never_deleted(files):
    touch(*[f"runs/{file}" for file in files])
    with pytest.raises(ValueError, match="holds other runs"):
        prepare_directory(Path("runs") / "", overwrite=True)
    assert all(Path("runs", file).exists() for file in files)


@pytest.mark.parametrize(
    "files",
    [
        ["config.json", "checkpoints/checkpoint-500/config.json"],
        ["logs/log.txt", "checkpoints/step_00000001.safetensors", "board/train/events"],
        ["log.txt", "saved/ema/step_00000001.safetensors", "saved/net/step_00000001.safetensors"],
    ],
)
def test_one_run_with_subfolders_can_be_overwritten(files):
    touch(*[f"runs/old/{file}" for file in files])
    assert list(prepare_directory("runs/old", overwrite=True).iterdir()) == []


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("~", "home"),
        ("{}/users/me", "home"),
        ("{}/users", "home"),
        ("to_home", "home"),
        (".", "working"),
        ("..", "working"),
        ("../project", "working"),
        ("missing/../../project", "working"),
        ("{}/work", "working"),
    ],
)
def test_refuses_the_home_and_working_folders_and_their_parents(tmp_path, path, reason):
    Path("to_home").symlink_to(Path.home())
    with pytest.raises(ValueError, match=f"refusing.*the {reason} folder"):
        prepare_directory(path.format(tmp_path), overwrite=True)
    assert notes(tmp_path) == 3


def test_refuses_the_root(monkeypatch):
    deleted = []
    monkeypatch.setattr(_directory, "_delete_contents", deleted.append)
    prepare_directory("runs/old", overwrite=True)
    # The recorder is known to be in place before the root is named.
    assert deleted == [Path("runs/old")]
    assert Path("runs/old/notes.txt").exists()
    with pytest.raises(ValueError, match="the root folder"):
        prepare_directory(os.sep, overwrite=True)
    assert deleted == [Path("runs/old")]


@pytest.mark.parametrize(
    ("path", "options", "error", "message"),
    [
        ("", {"overwrite": True}, ValueError, "path is empty"),
        (None, {}, TypeError, "path must be"),
        ("runs/old", {"overwrite": "no"}, TypeError, "overwrite must be"),
        ("runs/old", {"overwrite": True, "resume": True}, ValueError, "only one"),
        ("notes.txt", {"overwrite": True}, NotADirectoryError, "notes.txt"),
    ],
)
def test_bad_arguments_delete_nothing(tmp_path, path, options, error, message):
    with pytest.raises(error, match=message):
        prepare_directory(path, **options)
    assert notes(tmp_path) == 3


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket") / "run"])
def test_a_url_is_never_taken_for_a_local_folder(url):
    for write in (
        prepare_directory,
        du.checkpoint.Manager,
        du.monitor.get_logger,
        lambda path: du.checkpoint.save(path, {"step": 1}),
        lambda path: du.run.save_config(path, {}),
    ):
        with pytest.raises(ValueError, match="local or mounted path, got the URL"):
            write(url)
    assert {path.name for path in Path().iterdir()} == {"notes.txt", "runs"}
