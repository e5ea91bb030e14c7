"""What a manager's folder holds, as the files' own headers tell it."""

import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from dualutils._core import validation
from dualutils._core.files import remove_leftovers
from dualutils.checkpoint._container import DamagedFileError, from_json, to_json
from dualutils.checkpoint._sources import open_checkpoint

Criterion: TypeAlias = tuple[str, str]
Stamp: TypeAlias = tuple[str, int, int]

_KEY = "dualutils.manager"
_FILE_NAME = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,})\.safetensors")


class Record(NamedTuple):
    """What a manager wrote into a file's header."""

    path: Path
    step: int
    metrics: dict[str, float]
    best: Criterion | None
    rewinds: int
    """How often the run had gone back to an earlier step. It tells which of two is newer."""

    def as_metadata(self) -> dict[str, str]:
        metrics = {name: repr(value) for name, value in self.metrics.items()}
        fields = {"step": self.step, "metrics": metrics, "best": self.best}
        return {_KEY: to_json(fields | ({"rewinds": self.rewinds} if self.rewinds else {}))}


class Folder:
    """`known_sound` remembers the files that need not be read again before others are pruned."""

    def __init__(self, path: Path, known_sound: set[Stamp]) -> None:
        self.path, self._known_sound = path, known_sound

    def path_of(self, step: int) -> Path:
        return self.path / f"step_{step:08d}.safetensors"

    def steps(self) -> list[int]:
        """Those of the files that are named as a manager's are, highest first."""
        if not self.path.exists():
            return []
        matches = [(_FILE_NAME.fullmatch(path.name), path) for path in self.path.iterdir()]
        return sorted([int(match[1]) for match, path in matches if match and path.is_file()])[::-1]

    def record(self, step: int) -> Record | None:
        """None unless that step's file has a sound header, which a manager wrote for that step."""
        return next(iter(self.records([step])), None)

    def records(self, steps: Iterable[int] | None = None, *, warn: bool = False) -> list[Record]:
        records = []
        for step in self.steps() if steps is None else steps:
            try:
                record = _read_record(self.path_of(step))
            except (FileNotFoundError, ValueError) as error:
                if warn and isinstance(error, ValueError):
                    warnings.warn(f"skipping a checkpoint: {error}", stacklevel=3)
                continue
            if record is not None and record.step == step:
                records.append(record)
        return records

    def first_sound(
        self, paths: Iterable[Path], *, trust_memory: bool = False, warn: bool = True
    ) -> Path | None:
        for path in paths:
            try:
                stamp = _stamp(path)
                if not (trust_memory and stamp in self._known_sound):
                    with open_checkpoint(path) as file:
                        file.outline()
                        file.check_unread()
            except DamagedFileError as error:
                self._known_sound.discard(stamp)
                if warn:
                    warnings.warn(f"skipping a checkpoint: {error}", stacklevel=3)
            except FileNotFoundError:  # The writer pruned it while this process was looking.
                pass
            else:
                self._known_sound.add(stamp)
                return path
        return None

    def prune(self, saved_step: int, keep: int | None) -> None:
        try:
            self._known_sound.add(_stamp(self.path_of(saved_step)))
            remove_leftovers(self.path, _FILE_NAME)
            for path in [] if keep is None else self._surplus(saved_step, keep):
                path.unlink(missing_ok=True)
        except OSError as error:  # The new file is safe, which is no reason to end the run.
            warnings.warn(f"could not prune {self.path}: {error}", stacklevel=2)

    def _surplus(self, saved_step: int, keep: int) -> list[Path]:
        records = self.records()
        # After a fall back or a rewind, later steps must not push out the one just saved.
        old = [record.path for record in records if record.step <= saved_step][keep:]
        if not old:
            return []
        # The files' own criteria count too, in case this manager was made without one.
        criteria = {record.best for record in records if record.best is not None}
        best = {self.first_sound(ranked(records, c), trust_memory=True) for c in criteria}
        return [path for path in old if path not in best]


def read_criterion(best: Any) -> Criterion:
    if not isinstance(best, (tuple, list)) or len(best) != 2 or not isinstance(best[0], str):
        raise TypeError(f'best must be a pair such as ("loss", "min"), got {best!r}')
    return best[0], validation.choice("best[1]", best[1], ("min", "max"))


def ranked(records: Iterable[Record], criterion: Criterion) -> list[Path]:
    """Best first, and without those that lack the metric."""
    name, sign = criterion[0], 1 if criterion[1] == "min" else -1
    scores = [(sign * r.metrics.get(name, math.nan), r.step, r.path) for r in records]
    return [path for *_, path in sorted(row for row in scores if not math.isnan(row[0]))]


def _read_record(path: Path) -> Record | None:
    with open_checkpoint(path) as file, file.parsing():
        if _KEY not in file.metadata:
            return None
        fields = from_json(file.metadata[_KEY])
        metrics = {name: float(value) for name, value in fields["metrics"].items()}
        best = None if fields["best"] is None else read_criterion(fields["best"])
        return Record(path, fields["step"], metrics, best, int(fields.get("rewinds", 0)))


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return path.name, status.st_mtime_ns, status.st_size
