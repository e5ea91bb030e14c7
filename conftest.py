"""For tests and doctests alike: settings that precede the first import of JAX, and `--fast`."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

runpy.run_path(str(Path(__file__).parent / "tests" / "support" / "startup" / "sitecustomize.py"))
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The suite runs one worker per core, so more threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The compilers' own bookkeeping: a collection after each graph, whole stacks in XLA's source
# locations, and a trial build for each instruction set that the processor says it has.
os.environ.setdefault("TORCH_DYNAMO_RUN_GC_AFTER_COMPILE", "0")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.pop("DUALUTILS_BACKEND", None)
os.environ.pop("DUALUTILS_TRITON", None)
if not any(map(shutil.which, ("nvidia-smi", "rocm-smi"))):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is imported.
# No test may download the Inception weights. Those that test downloading serve their own.
os.environ["DUALUTILS_INCEPTION_WEIGHTS"] = str(Path(__file__).parent / "tests" / "absent.pth")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="no subprocess, download or slow test")


def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        left_out = {x for x in items if any(map(x.get_closest_marker, ("slow", "download", "gpu")))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
        sys.addaudithook(_refuse_python_subprocesses)


def _refuse_python_subprocesses(event, arguments):
    if event == "subprocess.Popen" and arguments[0] == sys.executable:
        pytest.fail("this test starts a process, so mark it with pytest.mark.slow")
