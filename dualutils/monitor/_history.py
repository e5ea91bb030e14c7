"""A run's scalars, as lines of JSON in `scalars.jsonl`."""

import contextlib
import functools
import json
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core.arrays import read_step
from dualutils._core.files import StrPath, as_path
from dualutils._core.types import Array
from dualutils.monitor._logger import as_directory
from dualutils.monitor._scalars import Scalar, finish_reading, has_arrived, start_reading_all

_FILE_NAME = "scalars.jsonl"
_HEADER = b'{"dualutils.scalars": 1}'
_FLUSH_SECONDS = 1.0
_COLLECT_SECONDS = 0.1  # The lines of very short steps cost less in a batch.

_quoted = functools.lru_cache(1024)(json.dumps)

_Row = tuple[int, dict[str, float]]


class ScalarLog:
    """Appends scalars to `directory/scalars.jsonl` on the main process, without waiting for them.

    Args:
        directory: The run's folder, which is made if it is missing.
        resume_from: The step that the run continues from. Lines of later steps are removed, and
            a value that this step already has is not written again.
        on_arrival: Called on every process with each step and its values, once they are floats.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with ScalarLog(folder) as log:
    ...         log.write(1, loss=0.5)
    ...     read_scalars(folder)
    {'loss': (array([1]), array([0.5]))}
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        resume_from: int | None = None,
        on_arrival: Callable[[int, dict[str, float]], None] | None = None,
    ) -> None:
        self._pending: deque[tuple[int, float, dict[str, Scalar]]] = deque()
        self._on_arrival, self._collected_at, self._flushed_at = on_arrival, 0.0, 0.0
        self._resumed = None if resume_from is None else read_step("resume_from", resume_from)
        self._known: dict[str, str] = {}
        self._file: BinaryIO | None = None
        # Not a buffered file, which a forked worker would write out a second time.
        self._lines = bytearray()
        path = as_directory(directory) / _FILE_NAME
        if du.distributed.is_main():
            path.parent.mkdir(parents=True, exist_ok=True)
            size = self._size_to_keep(path) if path.exists() else 0
            self._file = path.open("ab", buffering=0)
            self._file.truncate(size)
            self._lines += b"\n" if size else _HEADER + b"\n"

    def write(self, step: int, /, **values: float | Array) -> None:
        """Record some numbers. If one is bad, none is recorded.

        Args:
            step: Their step.
            **values: Numbers, or any backend's arrays of one element.
        """
        step = step if type(step) is int else read_step("step", step)
        self._pending.append((step, now := time.time(), start_reading_all(values)))
        if abs(now - self._collected_at) > _COLLECT_SECONDS:
            self._collected_at = now
            self._collect(wait=False)
        if abs(now - self._flushed_at) > _FLUSH_SECONDS:
            # On a full disk the lines wait for `flush`, where a job can fail as one.
            with contextlib.suppress(OSError):
                self._write_lines()

    def flush(self, *, sync: bool = False) -> None:
        """Wait for the values that are still on their device, and write them.

        Args:
            sync: Also wait until the file is on the disk itself.
        """
        self._collect(wait=True)
        self._write_lines()
        if sync and self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Flush and close the file."""
        try:
            self.flush()
        finally:
            if self._file is not None:
                self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _size_to_keep(self, path: Path) -> int:
        size = 0
        for _, end, row in _read_rows(path):
            if row is not None and (self._resumed is None or row[0] <= self._resumed):
                size = end
                if row[0] == self._resumed:
                    self._known |= {name: repr(x) for name, x in row[1].items()}
        return size

    def _collect(self, *, wait: bool) -> None:
        while self._pending and (wait or all(map(has_arrived, self._pending[0][2].values()))):
            step, moment, scalars = self._pending.popleft()
            values = {name: finish_reading(x) for name, x in scalars.items()}
            if step == self._resumed:
                values = {k: x for k, x in values.items() if self._known.pop(k, "") != repr(x)}
            if values and self._file is not None:
                self._lines += _line(step, moment, values)
            if self._on_arrival is not None:
                self._on_arrival(step, values)

    def _write_lines(self) -> None:
        self._flushed_at = time.time()
        while self._lines and self._file is not None:
            del self._lines[: self._file.write(self._lines)]


def read_scalars(path: StrPath) -> dict[str, tuple[NDArray[np.int64], NDArray[np.float64]]]:
    """Read the curves of a run, which may still be going.

    Args:
        path: The run's folder, or its `scalars.jsonl`.

    Returns:
        For each name its steps, in rising order, and the last value that each was given.

    Raises:
        ValueError: If a line is damaged. Half a last line, as a kill leaves, is passed over.
    """
    file = as_path("path", path)
    file = file / _FILE_NAME if file.is_dir() else file
    curves: dict[str, dict[int, float]] = {}
    for number, _, row in _read_rows(file):
        if row is None:
            raise ValueError(f"{file}, line {number}: expected JSON with a step and its values")
        for name, value in row[1].items():
            curves.setdefault(name, {})[row[0]] = value
    return {
        name: (np.array(steps := sorted(curve), np.int64), np.array([curve[s] for s in steps]))
        for name, curve in curves.items()
    }


def _line(step: int, moment: float, values: dict[str, float]) -> bytes:
    """`json.dumps` would take a quarter of all that a run adds to a step."""
    pairs = [
        f"{_quoted(name)}: {x!r}" if math.isfinite(x) else f'{_quoted(name)}: "{x!r}"'
        for name, x in values.items()
    ]
    return f'{{"step": {step}, "time": {moment:.3f}, "values": {{{", ".join(pairs)}}}}}\n'.encode()


def _read_rows(path: Path) -> Iterator[tuple[int, int, _Row | None]]:
    """Each line's number, where its text ends, and what it holds; None if it is damaged."""
    with path.open("rb") as file:
        header = file.readline().removeprefix(b"\xef\xbb\xbf").strip()
        if not _HEADER.startswith(header):
            raise ValueError(
                f"{path} must begin with {_HEADER.decode()}, in UTF-8. It is another program's "
                "file, or a later release's"
            )
        for number, line in enumerate(iter(file.readline, b""), 2):
            end = file.tell() - len(line) + len(line.rstrip())
            try:
                fields = json.loads(line)
                row = int(fields["step"]), {k: float(x) for k, x in fields["values"].items()}
            except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
                if line.strip() and line.endswith(b"\n"):
                    yield number, end, None
            else:
                yield number, end, row
