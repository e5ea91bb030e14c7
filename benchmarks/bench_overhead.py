"""What the library costs before any arithmetic: dispatch, and its import."""

import functools
import operator
import os
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from dualutils._core.dispatch import dispatch
from harness import Row, compare, place


def fresh_import(module: str) -> None:
    # An installed package has its bytecode cached, as NumPy's is.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True, env=environment)


def rows(device: str) -> Iterator[Row]:
    for backend in ("torch", "jax"):
        logits, labels = place((np.eye(2, dtype=np.float32), np.arange(2)), backend, device)
        yield compare(
            "Dispatch of two arrays and a None",
            backend,
            functools.partial(dispatch, logits=logits, labels=labels, mask=None),
            {"one small addition": functools.partial(operator.add, logits, logits)},
            at_most=1.5,
        )
    yield compare(
        "import dualutils, in a new interpreter",
        "none",
        lambda: fresh_import("dualutils"),
        {"import numpy": lambda: fresh_import("numpy")},
        at_most=1.5,
    )
