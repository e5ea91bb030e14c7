"""Running every case on every device, and printing the table."""

import importlib.metadata
import math
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import dualutils
from dualutils._cli.check import job, modes
from dualutils._cli.check.case import Case, Outcome, failure
from dualutils._cli.check.catalogue import all_cases
from dualutils._core.backends import (
    FRAMEWORKS,
    PACKAGES,
    BackendName,
    chosen_backend,
    installed_backends,
)
from dualutils._core.probes import probes_for, self_check_for
from dualutils._core.processes import failing_together
from dualutils._core.terminal import format_table, progress_bar
from dualutils._core.types import Array
from dualutils.distributed._launch import read_launch


class Row(NamedTuple):
    utility: str
    backend: str
    device: str
    outcome: Outcome

    def cells(self) -> list[str]:
        error, problem = self.outcome
        result = "pass" if problem is None else f"FAIL {problem}"
        return [self.utility, self.backend, self.device, f"{error:.1e}", result]


def main(compiled: bool = False) -> int:
    """Print the versions and the table, on rank 0. Return 1 if anything failed anywhere, else 0.

    With `compiled`, the CPU also gets the compilers and the adapters, as an accelerator does.
    """
    # JAX would otherwise claim most of a GPU that torch has to share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    launch = read_launch() if job.was_launched() else None
    backends, prints = installed_backends(), launch is None or launch.rank == 0
    if prints:
        size = "" if launch is None else f"; a job of {launch.size} processes"
        print(_versions(backends) + size, end="\n\n", flush=True)
    # The groups come first: JAX cannot join one once it has made an array.
    together = [] if launch is None else list(_run_job(backends))
    cases = all_cases()
    rows = []
    with progress_bar("Checking", None, unit=" checks", shown=prints) as bar:
        for row in (row for backend in backends for row in _run(backend, cases, compiled)):
            rows.append(row)
            bar.update()
    rows = _worst_over_ranks(rows + together)
    failed = sum(row.outcome.problem is not None for row in rows)
    if prints:
        order = list(dict.fromkeys(row.utility for row in rows))
        rows.sort(key=lambda row: order.index(row.utility))
        header = ["utility", "backend", "device", "worst error", "result"]
        print(format_table(header, [row.cells() for row in rows]))
        print(f"\n{len(rows) - failed} passed, {failed} failed", flush=True)
    if launch is not None:
        # The launcher ends every rank once one has failed, so the table must be out by then.
        dualutils.distributed.barrier()
        dualutils.distributed.shutdown()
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


def _run(backend: str, cases: Sequence[Case], compiled: bool) -> Iterator[Row]:
    try:
        devices = probes_for(backend).devices()
    except Exception as error:  # A framework that is installed but broken is a finding too.
        yield Row("start-up", backend, "", failure(error))
        return
    runnable = [case for case in cases if case.runs_on(backend)]
    for device, like in devices.items():
        yield from _rows(runnable, backend, backend, device, like)
        if backend not in FRAMEWORKS:
            continue
        for mode, forcing in self_check_for(backend).paths(like).items():
            with forcing():
                of_logits = [case for case in runnable if case.utility.startswith("logits.")]
                rows = list(_rows(of_logits, backend, mode, device, like))
            yield from rows
        if compiled or self_check_for(backend).is_accelerator(like):
            for mode, variants in modes.cases_by_mode(backend, like, runnable).items():
                yield from _rows(variants, backend, mode, device, like)


def _run_job(backends: Sequence[BackendName]) -> Iterator[Row]:
    frameworks = [name for name in FRAMEWORKS if name in backends]
    if (chosen := chosen_backend()) in frameworks:
        frameworks = [chosen]
    if not frameworks:
        yield Row("job: start-up", "", "", Outcome(math.inf, "a job needs torch or JAX"))
    # Calls between steps use the first of the running groups, so each is first in its turn.
    for backend in reversed(frameworks):
        try:
            dualutils.distributed.init(backend)
            device, like = self_check_for(backend).own_device()
        except Exception as error:
            yield Row("job: start-up", backend, "", failure(error))
        else:
            yield from _rows(list(job.cases(backend)), backend, backend, device, like)


def _rows(
    cases: Sequence[Case], backend: str, mode: str, device: str, like: Array
) -> Iterator[Row]:
    for utility in dict.fromkeys(case.utility for case in cases):
        outcomes = [case.run(backend, like) for case in cases if case.utility == utility]
        yield Row(utility, mode, device, _worst(outcomes))


def _worst(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=lambda each: (each.problem is not None, each.error))


def _worst_over_ranks(rows: list[Row]) -> list[Row]:
    with failing_together("dualutils check") as meeting:
        meeting.note = rows
    found: dict[tuple[str, str, str], list[Outcome]] = {}
    for rank, theirs in enumerate(meeting.notes):
        where = f"on rank {rank}: " if len(meeting.notes) > 1 else ""
        for utility, mode, device, (error, problem) in theirs:
            outcome = Outcome(error, problem and where + problem)
            found.setdefault((utility, mode, device), []).append(outcome)
    return [Row(*key, _worst(outcomes)) for key, outcomes in found.items()]
