"""What the library costs before any arithmetic: dispatch, and its import."""

import os
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from dualutils._core.dispatch import dispatch
from harness import Row, compare, measure, place

BUDGET = 2e-6


def fresh_import(module: str) -> None:
    # An installed package has its bytecode cached, as NumPy's is.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True, env=environment)


def time_dispatch(logits: object, labels: object) -> float:
    return measure({"ours": lambda: dispatch(logits=logits, labels=labels, mask=None)})["ours"]


def rows(device: str) -> Iterator[Row]:
    for backend in ("torch", "jax"):
        logits, labels = place((np.eye(2, dtype=np.float32), np.arange(2)), backend, device)
        seconds = time_dispatch(logits, labels)
        yield Row(
            "Dispatch of two arrays and a None", backend, seconds, "budget", BUDGET, at_most=1
        )
    yield compare(
        "import dualutils, in a new interpreter",
        "none",
        lambda: fresh_import("dualutils"),
        {"import numpy": lambda: fresh_import("numpy")},
        at_most=1.5,
    )
