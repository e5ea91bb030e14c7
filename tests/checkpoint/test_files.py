"""Links, permissions and leftovers, for every call that replaces a file."""

import os
import stat
import time

import pytest

import dualutils as du
from dualutils._core import files

HEX = "0123456789abcdef" * 2


@pytest.fixture(params=["save", "background", "config"])
def write(request):
    """Writes a number to a file named config.json, and returns what is then read there."""

    def call(path, number):
        if request.param == "config":
            return du.run.load_config(du.run.save_config(path.parent, {"n": number}))["n"]
        du.checkpoint.save(path, number, wait=request.param == "save")
        return du.checkpoint.load(path)

    return call


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_stays_and_its_target_is_replaced(tmp_path, write, dangling):
    link, target = tmp_path / "config.json", tmp_path / "scratch/config.json"
    if not dangling:
        write(target, 1)
    link.symlink_to("scratch/config.json")
    assert write(link, 2) == 2
    assert link.is_symlink()
    assert link.samefile(target)
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_permissions_are_kept(tmp_path, write, mode):
    write(path := tmp_path / "config.json", 1)
    path.chmod(mode)
    assert (write(path, 2), stat.S_IMODE(path.stat().st_mode)) == (2, mode)


def test_leftovers_go_and_other_files_stay(tmp_path, write):
    def make(name, age=0):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)
        return name

    other_host = "00000000-"
    make(f".config.json.{HEX}.tmp")
    make(f".step_7.{files._HOST}{HEX}.tmp")
    make(f".idle.{other_host}{HEX}.tmp", age=3600)
    stay = [make(f".busy.{other_host}{HEX}.tmp"), make(f".foreign.{HEX}.tmp"), make(".a.tmp")]
    write(tmp_path / "config.json", 1)
    assert {path.name for path in tmp_path.iterdir()} == {*stay, "config.json"}


def test_a_live_writer_s_file_is_never_removed(tmp_path):
    manager, path = du.checkpoint.Manager(tmp_path), tmp_path / "step_00000001.safetensors"
    with files.atomic_write(path) as slow:
        (temporary,) = tmp_path.iterdir()
        os.utime(temporary, (0, 0))
        manager.save(1, "fast")
        slow.write(b"slow")
    assert path.read_bytes() == b"slow"


def test_a_file_that_is_removed_before_its_lock_is_made_again(tmp_path, monkeypatch):
    flock, removed = files.fcntl.flock, []

    def lose_the_race(*arguments):
        if not removed:
            removed.extend(path.unlink() for path in tmp_path.iterdir())
        flock(*arguments)

    monkeypatch.setattr(files.fcntl, "flock", lose_the_race)
    du.checkpoint.save(tmp_path / "last", 1)
    assert (len(removed), du.checkpoint.load(tmp_path / "last")) == (1, 1)
