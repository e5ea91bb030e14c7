import pytest

from dualutils.checkpoint import Manager, load
from dualutils.monitor import read_scalars
from support.processes import ROOT, run_python
from support.runner import assert_identical

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/resumable_run.py"
# Each command is "STEPS SIGNAL ARGUMENTS": after so many steps, the run and its workers get the
# signal, as under SLURM.
RUN_EACH = """
import itertools, os, runpy, signal, sys, dualutils.torch
os.setsid()
(script, *commands), update = sys.argv[1:], dualutils.torch.ModelEMA.update

def update_and_signal(*arguments):
    update(*arguments)
    if next(steps) == int(last):
        os.killpg(os.getpid(), getattr(signal, name))

dualutils.torch.ModelEMA.update = update_and_signal
for command in commands:
    last, name, *sys.argv[1:] = command.split()
    steps = itertools.count(1)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 128 + getattr(signal, name)
"""


def run_each(folder, *commands, code):
    run_python("-c", RUN_EACH, EXAMPLE, *commands, cwd=folder, imported="torch", status=code)


def test_the_example_ends_the_same_after_signals_and_a_kill_in_mid_epoch(tmp_path):
    run_each(tmp_path, "21 SIGTERM", "2 SIGUSR1", "21 SIGKILL", code=-9)
    run_each(tmp_path, "0 none", "0 none --out straight --workers 0", code=0)
    folders = tmp_path / "outputs/resumable_run", tmp_path / "straight"
    resumed, straight = (load(Manager(folder).latest()) for folder in folders)
    assert resumed.pop("dualutils.run")["step"] == straight.pop("dualutils.run")["step"] == 128
    assert_identical(resumed, straight)
    assert_identical(*map(read_scalars, folders))
    log = (folders[0] / "log.txt").read_text()
    assert log.count("Resumed from") == 3
    for step, name in ((21, "SIGTERM"), (23, "SIGUSR1")):
        assert f"Saved step {step}, and stopped on {name}" in log
        assert f"Resumed from step_000000{step}" in log
    assert read_scalars(folders[0])["accuracy"][1][-1] > 0.85
