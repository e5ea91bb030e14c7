"""Running every case on every device, and printing the table."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tqdm import tqdm

import dualutils
from dualutils._cli.check.case import Case, Outcome, failure
from dualutils._cli.check.catalogue import all_cases
from dualutils._core.backends import PACKAGES, installed_backends
from dualutils._core.probes import probes_for
from dualutils._core.terminal import format_table


class Row(NamedTuple):
    utility: str
    backend: str
    device: str
    outcome: Outcome

    def cells(self) -> list[str]:
        error, problem = self.outcome
        result = "pass" if problem is None else f"FAIL {problem}"
        return [self.utility, self.backend, self.device, f"{error:.1e}", result]


def main() -> int:
    """Print the versions and the table. Return 1 if anything failed, else 0."""
    # JAX would otherwise claim most of a GPU that torch has to share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    backends, cases = installed_backends(), all_cases()
    print(_versions(backends), end="\n\n", flush=True)
    running = (row for backend in backends for row in _run(backend, cases))
    rows = list(tqdm(running, "Checking", unit=" checks", leave=False, disable=None))
    order = list(dict.fromkeys(row.utility for row in rows))
    rows.sort(key=lambda row: order.index(row.utility))
    header = ["utility", "backend", "device", "worst error", "result"]
    print(format_table(header, [row.cells() for row in rows]))
    failed = sum(row.outcome.problem is not None for row in rows)
    print(f"\n{len(rows) - failed} passed, {failed} failed")
    return int(failed > 0)


def _versions(backends: Sequence[str]) -> str:
    parts = [f"dualutils {dualutils.__version__}", f"Python {platform.python_version()}"]
    for backend, packages in PACKAGES.items():
        if backend in backends:
            parts += [f"{package} {_version(package)}" for package in packages]
        else:
            parts.append(f"{backend} not installed")
    return ", ".join(parts)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(version unknown)"


def _run(backend: str, cases: Sequence[Case]) -> Iterator[Row]:
    try:
        devices = probes_for(backend).devices()
    except Exception as error:  # A framework that is installed but broken is a finding too.
        yield Row("start-up", backend, "", failure(error))
        return
    runnable = [case for case in cases if case.runs_on(backend)]
    for device, like in devices.items():
        for utility in dict.fromkeys(case.utility for case in runnable):
            outcomes = [case.run(backend, like) for case in runnable if case.utility == utility]
            worst = max(outcomes, key=lambda each: (each.problem is not None, each.error))
            yield Row(utility, backend, device, worst)
