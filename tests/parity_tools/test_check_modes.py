"""What `dualutils check` adds on an accelerator, and in a job."""

import re

import numpy as np
import pytest
import torch

import dualutils as du
from dualutils._cli.check import job, modes
from dualutils._cli.check.case import Step
from dualutils._cli.check.catalogue import all_steps
from dualutils._cli.main import main
from dualutils.torch._stateful import StatefulModule
from support.graphs import pretend_graphs
from support.processes import start_ranks

ADAPTERS = ["ModelEMA", "CurriculumLoss", "FDSLayer"]


@pytest.fixture
def captured(gpu):
    """Run steps, and then the adapters, in pretend graphs; return each one's name and problem."""
    like = torch.zeros((), device=gpu)

    def run(steps):
        cases = modes.cases_by_mode("torch", like, steps)[modes.CUDA_GRAPH]
        with pretend_graphs():
            return [(case.utility, case.run("torch", like).problem) for case in cases]

    return run


@pytest.mark.slow
def test_every_step_and_adapter_replays(captured):
    results = captured(all_steps())
    assert [result for result in results if result[1]] == []
    expected = {step.utility for step in all_steps() if step.capturable}
    assert {name for name, _ in results} == expected | {f"torch.{name}" for name in ADAPTERS}


def test_only_steps_that_refuse_are_left_out(captured, gpu):
    like = torch.zeros((), device=gpu)
    for step in (step for step in all_steps() if not step.capturable):
        forced = Step(step.utility, step.function, step.arguments, init=step.init)
        case = modes.cases_by_mode("torch", like, [forced])[modes.CUDA_GRAPH][0]
        with pretend_graphs():
            assert "CUDA graph" in case.run("torch", like).problem


def test_a_wait_or_an_upload_fails_the_capture(captured):
    x = (np.ones(3, np.float32),)
    waits = Step("waits", lambda x: x * float(x[0]), x)
    uploads = Step("uploads", lambda x: x * du.asarray([1.0, 2.0, 3.0], like=x), x)
    problems = dict(captured([waits, uploads]))
    assert "not permitted" in problems["waits"]
    assert "not permitted" in problems["uploads"]


def test_a_state_that_the_graph_does_not_update_fails(captured, monkeypatch):
    def replace_buffers(module, state):
        for name, value in state._asdict().items():
            setattr(module, name, value)

    def copy_state(module):
        state = read(module)
        return state._make(x.clone() for x in state)

    read = StatefulModule.state.fget
    monkeypatch.setattr(StatefulModule, "state", property(copy_state))
    monkeypatch.setattr(StatefulModule, "_store", replace_buffers)
    failed = {name for name, problem in captured([]) if problem and "values differ" in problem}
    assert failed == {"torch.CurriculumLoss", "torch.FDSLayer"}


@pytest.mark.slow
def test_the_flag_compiles_on_the_cpu_and_finds_a_graph_break(monkeypatch, capsys):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    mean = next(step for step in all_steps() if step.utility == "metrics.Mean")
    branch = Step("branch", lambda x: x if x[0] > 0 else -x, (np.ones(3, np.float32),))
    monkeypatch.setattr("dualutils._cli.check.command.all_cases", lambda: [mean, branch])
    assert main(["check", "--compile"]) == 1
    lines = capsys.readouterr().out.split("\n\n")[1].splitlines()[1:]
    table = {(x[0], x[1]): x[4] for x in (re.split(r" {2,}", line) for line in lines)}
    failed = {key for key, result in table.items() if result != "pass"}
    assert failed == {("branch", "torch.compile"), ("branch", "jax.jit")}
    for package, ways in (("torch", ("torch", "torch.compile")), ("flax", ("jax", "jax.jit"))):
        assert {(f"{package}.{name}", way) for name in ADAPTERS for way in ways} <= table.keys()


# Rank 1's torch gathers the ranks' rows in the wrong order.
JOB = """
import os, sys
import dualutils_torch
from dualutils._cli.check import command
if os.environ["RANK"] == "1":
    right = dualutils_torch.all_stack
    dualutils_torch.all_stack = lambda *arguments: [x.flip(0) for x in right(*arguments)]
cases = [case for case in command.all_cases() if case.utility.startswith(("checkpoint", "dist"))]
command.all_cases = lambda: cases
sys.exit(command.main())
"""


@pytest.mark.slow
def test_in_a_job_rank_0_prints_and_one_ranks_fault_fails_all():
    (first, output), (second, silence) = start_ranks(2, ["-c", JOB], imported="torch jax")
    assert (first, second) == (1, 1), output + silence
    assert "a job of 2 processes" in output
    assert "passed" not in silence
    rows = [re.split(r" {2,}", line) for line in output.splitlines() if line.startswith("job: ")]
    table = {(row[0], row[1]): row[4] for row in rows}
    assert len(table) == 18
    assert table.pop(("job: all_gather", "torch")).startswith("FAIL on rank 1: result")
    assert set(table.values()) == {"pass"}
    assert re.search(r"^\d+ passed, 1 failed$", output, re.MULTILINE)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "0", "LOCAL_RANK": "0"}, True),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8"}, True),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, False),
        ({"RANK": "0", "WORLD_SIZE": "2"}, False),
    ],
)
def test_only_a_launcher_makes_it_wait_for_other_ranks(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert job.was_launched() is expected
