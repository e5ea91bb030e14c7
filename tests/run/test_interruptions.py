"""A run is killed in its second epoch, and resumed on one process and on two."""

import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from dualutils.checkpoint import Manager, load
from support.processes import child_environment, run_python, start_ranks
from support.runner import assert_identical

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("interrupted_run.py")


@pytest.fixture(scope="module", params=["torch", "jax"])
def runs(request, tmp_path_factory):
    straight, killed, two = (tmp_path_factory.mktemp(name) for name in ("straight", "one", "two"))
    command = [sys.executable, SCRIPT, request.param, f"{straight}:finish", f"{killed}:kill"]
    done = subprocess.run(command, env=child_environment(), start_new_session=True, timeout=240)
    assert (done.returncode, Manager(killed).entries()[-1].step) == (-9, 8)
    shutil.rmtree(killed / "seen")
    shutil.copytree(killed, two, dirs_exist_ok=True)
    run_python(SCRIPT, request.param, f"{killed}:finish")
    ranks = start_ranks(2, [SCRIPT, request.param, f"{two}:preempt"])
    return types.SimpleNamespace(straight=straight, resumed=killed, two=two, ranks=ranks)


def seen(folder, step, rank=0):
    return load(folder / f"seen/{step}-{rank}", backend="numpy")


def test_the_resumed_run_ends_bit_for_bit_the_same(runs):
    assert len(list(runs.resumed.glob("seen/*"))) == 18 - 8
    assert_identical(load(runs.resumed / "end-0"), load(runs.straight / "end-0"))


def test_two_processes_see_the_same_batches_with_the_same_noise(runs):
    for step in (9, 10, 11):
        shares = zip(seen(runs.two, step, 0), seen(runs.two, step, 1), strict=True)
        assert_identical([np.concatenate(pair) for pair in shares], seen(runs.straight, step))


def test_sigterm_to_one_rank_makes_both_save_that_step_and_exit_cleanly(runs):
    assert [code for code, _ in runs.ranks] == [0, 0], runs.ranks
    assert [load(runs.two / f"end-{rank}")["step"] for rank in (0, 1)] == [11, 11]
    assert load(Manager(runs.two).latest())["step"] == 11
