"""`dualutils check`: whole once, then on single utilities with a fault planted in a backend."""

import dataclasses
import inspect
import json
import re
import sys
from importlib.metadata import version
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dualutils as du
import dualutils_jax
import dualutils_torch
from dualutils._cli.check import catalogue, command
from dualutils._core import numerics, trees
from dualutils.curriculum import _review
from support.processes import run_python


def read_table(output):
    """Each row's result by (utility, backend)."""
    rows = [re.split(r" {2,}", line) for line in output.split("\n\n")[1].splitlines()[1:]]
    return {(row[0], row[1]): row[-1] for row in rows}


@pytest.fixture
def check(monkeypatch, capsys):
    """Run the command on the named utilities; return its status and the rows that failed."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def run(*utilities):
        cases = [case for case in catalogue.all_cases() if case.utility in utilities]
        monkeypatch.setattr(command, "all_cases", lambda: cases)
        status = command.main()
        table = read_table(capsys.readouterr().out)
        assert {utility for utility, _ in table} >= set(utilities)
        return status, {key: result for key, result in table.items() if result != "pass"}

    return run


def run_without(frameworks, tmp_path, only="", **variables):
    script = f"""
import socket, sys, warnings
sys.modules.update(dict.fromkeys({frameworks!r}))
def refuse(*arguments, **options):
    raise SystemExit("check must not use the network")
socket.socket.connect = socket.getaddrinfo = refuse
from dualutils._cli.check import command
cases = [case for case in command.all_cases() if case.utility.startswith({only!r})]
command.all_cases = lambda: cases
warnings.filterwarnings("error", category=UserWarning)
sys.exit(command.main())
"""
    output = run_python("-c", script, cwd=tmp_path, DUALUTILS_CACHE=tmp_path / "cache", **variables)
    assert list(tmp_path.iterdir()) == []
    return output


@pytest.mark.slow
def test_everything_passes_here(tmp_path):
    output = run_without([], tmp_path, XLA_FLAGS="")  # With the code that users get.
    table, utilities = read_table(output), {case.utility for case in catalogue.all_cases()}
    everything = {(name, backend) for name in utilities for backend in ("numpy", "torch", "jax")}
    assert everything - table.keys() == {("generative.Inception", "numpy")}
    assert set(table.values()) == {"pass"}
    assert f"torch {version('torch')}, jax {version('jax')}" in output
    assert output.endswith(f"{len(table)} passed, 0 failed\n")


@pytest.mark.parametrize(
    ("absent", "only"), [(["torch", "jax"], ""), (["jax"], "checkpoint"), (["torch"], "checkpoint")]
)
@pytest.mark.slow
def test_absent_frameworks_are_named_and_left_out(absent, only, tmp_path):
    output = run_without(absent, tmp_path, only)
    assert {backend for _, backend in read_table(output)} == {"numpy", "torch", "jax"} - {*absent}
    assert all(f"{name} not installed" in output for name in absent)


def test_every_array_utility_has_a_case():
    # These compute nothing on a device, or need weights that are not generated.
    exempt = {"kernel_window", "regions", "load_statistics", "save_statistics", "save_image_grid"}
    exempt |= {"DINOv2", "GanMetricsInception", "Evaluation", "Statistics", "statistics"}
    # Protocols, what DataParameters.for_run returns, and a call that reads snapshots.
    exempt |= {"Average", "Curriculum", "Metric", "RunParameters", "reconstruct"}
    exempt |= {"uses_kernel"}
    covered = {case.utility for case in catalogue.all_cases()}
    for topic in ("ema", "metrics", "curriculum", "imbalance", "tokens", "generative", "logits"):
        module = getattr(du, topic)
        for name in set(module.__all__) - exempt:
            member = getattr(module, name)
            is_result = inspect.isclass(member) and issubclass(member, tuple)
            assert is_result or f"{topic}.{name}" in covered


def test_every_utility_has_an_answer_that_is_not_its_own():
    cases = catalogue.all_cases()
    answered = {case.utility for case in cases if case.reference is not None}
    # Two hold other metrics or a user's terms, and three are methods of classes that have one.
    rest = {"metrics.Collection", "metrics.Summed"}
    rest |= {"generative.Moments.update", "imbalance.FDS.observe", "imbalance.FDS.apply"}
    assert {case.utility for case in cases} - answered == rest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_wrong_sign_that_every_backend_shares_fails_in_each_topic():
    found = json.loads(run_python(Path(__file__).with_name("wrong_signs.py")))
    assert found.pop("checkpoint")["crashed"]
    assert len(found) >= 10
    assert [topic for topic, signs in found.items() if not signs["wrong"]] == []


def test_each_case_fails_on_a_wrong_sign_in_its_result():
    def turn(_, x):
        if isinstance(x, str):
            return x
        return ~x if np.asarray(x).dtype == bool else -x

    for case in catalogue.all_cases():
        if case.runs_on("numpy"):
            right = case.reference or case.call
            wrong = dataclasses.replace(
                case, reference=lambda *x, right=right: trees.map_leaves(turn, right(*x))
            )
            assert case.run("numpy", np.zeros(1)).problem is None
            error, problem = wrong.run("numpy", np.zeros(1))
            assert problem.startswith("result"), (case.utility, problem)
            assert error > 0


def test_a_planted_value(check, monkeypatch):
    assert check("metrics.Mean") == (0, {})
    monkeypatch.setattr(dualutils_torch, "widen", lambda x: x.float() + 1e-4)
    status, failed = check("metrics.Mean", "tokens.fine_indices")
    assert (status, list(failed)) == (1, [("metrics.Mean", "torch")])


@pytest.mark.slow
def test_planted_ties(check, monkeypatch):
    monkeypatch.setattr(dualutils_torch, "top_indices", lambda x, k: x.topk(k).indices)
    status, failed = check("metrics.topk")
    assert (status, list(failed)) == (1, [("metrics.topk", "torch")])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("_EXTRA", -1200.0), ("_LEAD", 30.0)])
def test_a_fault_that_every_backend_shares_in_the_curriculum(check, monkeypatch, name, value):
    monkeypatch.setattr(command, "installed_backends", lambda: ["numpy", "torch"])
    monkeypatch.setattr(_review, name, value)
    monkeypatch.setattr(_review, "_MOST_IF_LATE", 0.0)
    status, failed = check("curriculum.DataParameters")
    assert (status, {backend for _, backend in failed}) == (1, {"numpy", "torch"})


def test_a_planted_dtype(check, monkeypatch):
    monkeypatch.setattr(dualutils_torch, "widen", torch.Tensor.double)
    assert check("tokens.class_attention") == (
        1,
        {("tokens.class_attention", "torch"): "FAIL result: dtype float64 against float32"},
    )


def test_a_planted_gradient(check, monkeypatch):
    monkeypatch.setattr(dualutils_jax, "scale_gradient", lambda x, rate: jnp.copy(x))
    status, failed = check("scale_gradient")
    assert (status, list(failed)) == (1, [("scale_gradient", "jax")])
    assert failed["scale_gradient", "jax"].startswith("FAIL gradient")


def test_a_gradient_that_is_wrong_in_the_shared_formula(check, monkeypatch):
    def absolute(backend, x):
        return du.scale_gradient(backend.xp.abs(x), 1.01)

    monkeypatch.setattr(command, "installed_backends", lambda: ["numpy", "torch"])
    monkeypatch.setattr(numerics, "absolute", absolute)
    status, failed = check("tokens.smoothness_loss")
    assert (status, list(failed)) == (1, [("tokens.smoothness_loss", "torch")])


def test_a_crash_or_a_broken_framework_is_a_failed_row(check, monkeypatch):
    def crash(*arguments):
        raise RuntimeError("no driver\nwas found")

    monkeypatch.setattr(dualutils_torch, "scale_gradient", crash)
    monkeypatch.setattr("dualutils_jax.probes.devices", crash)
    message = "FAIL RuntimeError: no driver was found"
    assert check("scale_gradient", "tokens.take") == (
        1,
        {("scale_gradient", "torch"): message, ("start-up", "jax"): message},
    )


@pytest.mark.gpu
def test_the_gpu_is_among_the_devices(capsys):
    assert command.main() == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out
