"""What a `Run` adds to a step that does not save, alone and in two processes on loopback."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import dualutils as du
from harness import Call, Row, measure, place

STEPS = 2000  # In each timed call, so that it includes the writing, which is done in batches.
BUDGET = 50e-6


def small_job(backend: str, device: str) -> tuple[dict[str, Any], Call]:
    """A run's parts, and a step so small that the run's own cost stands out."""
    x = place(np.ones((16, 16), np.float32), backend, device)
    if backend == "jax":
        import jax

        compiled = jax.jit(lambda x: (x @ x).mean())
        return {"x": x}, lambda: compiled(x)
    import torch

    model = torch.nn.Linear(16, 16, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> Any:
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    return {"model": model, "optimizer": optimizer}, step


def seconds_per_step(backend: str, device: str, folder: str) -> dict[str, float]:
    (parts, step), bare_step = small_job(backend, device), small_job(backend, device)[1]
    with (
        Path(os.devnull).open("w") as sink,
        contextlib.redirect_stderr(sink),
        du.run.Preemption() as preemption,
        du.run.Run(folder, parts, save_every=10**9) as run,
    ):
        steps = run.steps(itertools.count())

        def in_run() -> Any:
            for _ in itertools.islice(steps, STEPS):
                run.log(loss=(loss := step()))
                if backend == "jax":
                    run["x"] = parts["x"]
            return loss

        def bare(asks: bool) -> Any:
            for _ in range(STEPS):
                loss = bare_step()
                if asks:
                    preemption.requested(collective=True)
            return loss

        calls = {"run": in_run, "bare": lambda: bare(False), "asking": lambda: bare(True)}
        # Every rank must make the same calls, so the repeats are fixed, not timed.
        return {name: x / STEPS for name, x in measure(calls, seconds=0, rounds=5).items()}


def time_one_rank(backend: str, device: str, folder: str) -> None:
    du.distributed.init(backend)
    times = seconds_per_step(backend, device, folder)
    if du.distributed.is_main():
        Path(folder, "times.json").write_text(json.dumps(times))
    du.distributed.shutdown()


def rows(device: str) -> Iterator[Row]:
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    for backend in ("torch", "jax"):
        with tempfile.TemporaryDirectory() as folder:
            t = seconds_per_step(backend, device, folder)
        name, allowed = "A small step in a Run, with log", 1 + BUDGET / t["bare"]
        yield Row(name, backend, t["run"], "bare loop", t["bare"], at_most=allowed)
        with tempfile.TemporaryDirectory() as folder:
            script = ["--nproc-per-node", "2", __file__, backend, device, folder]
            subprocess.run([*launch, *script], check=True, stdout=sys.stderr)
            t = json.loads(Path(folder, "times.json").read_text())
        name = "The same in 2 processes"
        yield Row(name, backend, t["run"], "agreeing at each step", t["asking"], at_least=1)


if __name__ == "__main__":
    time_one_rank(*sys.argv[1:])
