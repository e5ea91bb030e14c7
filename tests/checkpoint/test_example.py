import subprocess
import sys

import pytest

from dualutils.checkpoint import Manager, load
from support.processes import ROOT, child_environment
from support.runner import assert_identical

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/resumable_run.py"
# One interpreter serves several runs, as importing torch takes longer than they do. Each run is
# "STEPS SIGNAL ARGUMENTS": after so many steps, it and its workers get the signal, as under SLURM.
RUN_EACH = """
import itertools, os, runpy, signal, sys, dualutils.torch
assert os.getpgid(0) == os.getpid()
(script, *commands), update = sys.argv[1:], dualutils.torch.ModelEMA.update

def update_and_signal(*arguments):
    update(*arguments)
    if next(steps) == int(last):
        os.killpg(os.getpid(), getattr(signal, name))

dualutils.torch.ModelEMA.update = update_and_signal
for command in commands:
    last, name, *sys.argv[1:] = command.split()
    steps = itertools.count(1)
    runpy.run_path(script, run_name="__main__")
"""


def run_each(folder, *commands, code):
    done = subprocess.run(
        [sys.executable, "-c", RUN_EACH, EXAMPLE, *commands],
        cwd=folder,
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=240,
        start_new_session=True,
    )
    assert done.returncode == code, done.stderr


def test_the_example_ends_the_same_after_signals_and_a_kill_in_mid_epoch(tmp_path):
    run_each(tmp_path, "21 SIGTERM", "2 SIGUSR1 --resume", "21 SIGKILL --resume", code=-9)
    run_each(tmp_path, "0 none --resume", "0 none --out straight --workers 0", code=0)
    folder = tmp_path / "outputs/resumable_run"
    resumed, straight = (load(Manager(run).latest()) for run in (folder, tmp_path / "straight"))
    assert resumed["step"] == 128
    assert_identical(resumed, straight)
    log = (folder / "log.txt").read_text()
    assert log.count("Resumed from") == 3
    for step in (21, 23):
        assert f"Stopping at step {step};" in log
        assert f"Resumed from outputs/resumable_run/step_000000{step}" in log
    assert float(log.partition("Epoch 8: held-out accuracy")[2].split()[0]) > 0.85
