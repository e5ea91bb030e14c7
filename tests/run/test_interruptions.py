"""A `Run` in real processes, which are signalled, killed, crowded out and denied the disk."""

import json
import types
from pathlib import Path

import numpy as np
import pytest

import dualutils as du
from dualutils.checkpoint import Manager, load, load_per_process
from support.processes import run_python
from support.runner import assert_identical
from support.versions import needs

pytestmark = pytest.mark.slow

STEPS = 84
MESH = pytest.param("mesh", marks=needs("flax", "0.11", "Optimizer.update(model, gradients)"))


@pytest.fixture(scope="module", params=["alone", "ddp", "fsdp", MESH])
def runs(request, tmp_path_factory):
    root, script = (
        tmp_path_factory.mktemp(request.param),
        Path(__file__).with_name("stopped_runs.py"),
    )
    options = {"imported": "jax" if request.param == "mesh" else "torch", "timeout": 900}
    output = run_python(script, request.param, root, JAX_NUM_CPU_DEVICES=2, **options)
    report = json.loads(output.splitlines()[-1])
    size = len(report["straight"]["codes"])
    for name in {"straight", "last", "resized", "stages"} & report.keys():
        assert set(report[name]["codes"]) == {0}, "\n".join(report[name]["errors"])
    return types.SimpleNamespace(root=root, report=report, size=size)


def final(folder, size):
    path = Manager(folder).latest()
    tree = load(path, backend="numpy")
    assert tree.pop("dualutils.run")["step"] == STEPS
    own = [load_per_process(path, rank=rank, backend="numpy") for rank in range(size)]
    return tree | {"noise": None}, [each["dualutils.run"]["meters"] for each in own]


def rows(folder):
    lines = (folder / "scalars.jsonl").read_text().splitlines()[1:]
    return [(row["step"], row["values"]) for row in map(json.loads, lines)]


def test_it_ends_bit_for_bit_as_if_it_had_never_stopped(runs):
    assert_identical(*[final(runs.root / name, runs.size) for name in ("stopped", "straight")])
    assert {code for kill in runs.report["SIGKILL"] for code in kill["codes"]} == {-9}


def test_every_step_is_logged_once(runs):
    assert rows(runs.root / "stopped") == rows(runs.root / "straight")
    assert [step for step, _ in rows(runs.root / "stopped")] == list(range(1, STEPS + 1))


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGUSR1", 138)])
def test_a_signal_to_one_process_makes_all_save_their_last_step_and_fail(runs, name, code):
    attempt = runs.report[name]
    assert attempt["codes"] == [code] * runs.size, attempt["errors"]
    assert attempt["saved"] == attempt["reached"] < STEPS
    assert f"Saved step {attempt['saved']}, and stopped on {name}" in attempt["errors"][0]


@pytest.mark.parametrize(
    ("name", "cause"), [("second job", "is in use by process"), ("full disk", "File too large")]
)
def test_a_second_job_and_a_full_disk_fail_on_every_process(runs, name, cause):
    attempt = runs.report[name]
    assert attempt["codes"] == [1] * runs.size
    assert all(cause in text for text in attempt["errors"]), attempt["errors"]
    assert runs.report["full disk"]["saved"] == runs.report["SIGTERM"]["saved"]


def test_another_number_of_processes_goes_on_at_the_same_place_in_the_data(runs):
    resized, straight = (du.monitor.read_scalars(runs.root / x) for x in ("resized", "straight"))
    assert_identical(resized["first_row"], straight["first_row"])
    assert (
        f"Resumed from step_{runs.report['SIGUSR1']['saved']:08d}"
        in runs.report["resized"]["errors"][0]
    )
    # Its noise differs, but it has kept what was learned.
    start, losses = runs.report["SIGUSR1"]["saved"], resized["loss"][1]
    assert np.mean(losses[start:][:20]) < np.mean(losses[:20])


def test_a_part_that_does_not_fit_on_one_process_is_named_on_all(runs):
    assert runs.report["misfit"]["codes"] == [1] * runs.size
    assert all("parts['extra'] is missing" in text for text in runs.report["misfit"]["errors"])
