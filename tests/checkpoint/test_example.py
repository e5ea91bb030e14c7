import pytest

from dualutils.checkpoint import Manager, load
from support.processes import ROOT, run_python
from support.runner import assert_identical

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/resumable_run.py"
# One interpreter serves the three runs, as importing torch takes longer than they do.
RUN_EACH = """
import runpy, sys
script, *commands = sys.argv[1:]
for command in commands:
    sys.argv[1:] = command.split()
    runpy.run_path(script, run_name="__main__")
"""


def test_the_example_ends_the_same_after_a_restart(tmp_path):
    commands = ["--epochs 3", "--resume", "--out straight"]
    run_python("-c", RUN_EACH, EXAMPLE, *commands, cwd=tmp_path)
    folder = tmp_path / "outputs/resumable_run"
    resumed, straight = (load(Manager(run).latest()) for run in (folder, tmp_path / "straight"))
    assert resumed["epoch"] == 8
    assert_identical(resumed, straight)
    log = (folder / "log.txt").read_text()
    assert (log.count("Resumed from"), log.count("Epoch 3:")) == (1, 1)
    assert float(log.partition("Epoch 8: held-out accuracy")[2].split()[0]) > 0.85
