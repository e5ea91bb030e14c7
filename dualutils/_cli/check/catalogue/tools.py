"""The cases for gathering, checkpoints, meters and schedules."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step
from dualutils._core.types import Array, Tree


def cases(data: Inputs) -> Iterator[Case]:
    def gather(rows: Array, indices: Array, mask: Array) -> Array:
        return du.distributed.gather(rows, indices=indices, mask=mask)

    def save_and_load(tree: Tree) -> Tree:
        with tempfile.TemporaryDirectory() as folder:
            du.checkpoint.save(Path(folder, "state.safetensors"), tree)
            return du.checkpoint.load(Path(folder, "state.safetensors"), like=tree)

    def meter(*values: Array) -> Tree:
        meter = du.monitor.Meter(window=4)
        for n, value in enumerate(values):
            meter.update(value * value, n)
        return meter.mean, meter.window_mean, meter.median

    yield Case("distributed.gather", gather, (data.normal(8, 2), data.below(6, 8), data.mask(8)))
    tree = {"weight": data.tied(4, 5), "steps": data.below(9, 2)}
    yield Case(
        "checkpoint.save, load", save_and_load, (tree,), reference=lambda x: x, rtol=0, atol=0
    )
    yield Case("monitor.Meter", meter, tuple(data.normal(6)))
    yield Step("run.step_schedule", du.run.step_schedule(0.5, [2, 4]), (np.arange(6),))
    cosine = du.run.warmup_cosine(0.5, 2, 5, final=0.1)
    yield Step("run.warmup_cosine", cosine, (np.arange(7),))
