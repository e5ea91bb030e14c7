"""What a manager's folder holds, as the files' own headers tell it.

File times are lost in a copy, so the order of saving is in the headers: a save below the newest
step starts a new branch, and within a branch a higher step is newer.
"""

import math
import os
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from dualutils._core import validation
from dualutils._core.files import atomic_write, remove_leftovers
from dualutils.checkpoint._container import DamagedFileError, from_json, to_json
from dualutils.checkpoint._sources import STEP_FILE, open_checkpoint

Criterion: TypeAlias = tuple[str, str]
Stamp: TypeAlias = tuple[str, int, int, int]

_KEY = "dualutils.manager"


class Record(NamedTuple):
    """What a manager wrote into a file's header. Records sort from the oldest to the newest."""

    branch: int
    step: int
    metrics: dict[str, float]
    best: Criterion | None
    keep_every: int | None
    """Its multiples, up to this step, are kept for good."""
    is_unsure: bool = False
    """Release 0.2 counted branches as `rewinds`, which could fall again."""

    def as_metadata(self) -> dict[str, str]:
        metrics = {name: repr(value) for name, value in self.metrics.items()}
        fields = {"step": self.step, "metrics": metrics, "best": self.best}
        optional = {"branch": self.branch, "keep_every": self.keep_every}
        return {_KEY: to_json(fields | {key: x for key, x in optional.items() if x})}

    def score(self, criterion: Criterion) -> float:
        """Lower is better. NaN if it lacks the metric."""
        return self.metrics.get(criterion[0], math.nan) * (1 if criterion[1] == "min" else -1)


# Each folder's newest record, and its time of change after that save. It spares a listing.
_last_saves: dict[Path, tuple[int, Record]] = {}


class Memory(NamedTuple):
    """What need not be read again at the next save."""

    sound: set[Stamp]
    records: dict[Stamp, Record | None]


class Folder:
    def __init__(self, path: Path, memory: Memory) -> None:
        self.path, self._memory = path, memory

    def path_of(self, step: int) -> Path:
        return self.path / f"step_{step:08d}.safetensors"

    def steps(self) -> list[int]:
        """Those of the files that are named as a manager's are."""
        if not self.path.exists():
            return []
        with os.scandir(self.path) as entries:
            names = [entry.name for entry in entries if entry.is_file()]
        return sorted(int(match[1]) for match in map(STEP_FILE.fullmatch, names) if match)

    def records(self, steps: Iterable[int] | None = None, *, warn: bool = False) -> list[Record]:
        """Newest first, of the files with a sound header that a manager wrote for that step."""
        records, known = [], self._memory.records
        for step in self.steps() if steps is None else steps:
            try:
                if (stamp := _stamp(path := self.path_of(step))) not in known or warn:
                    known[stamp] = _read_record(path)
            except (FileNotFoundError, IsADirectoryError, ValueError) as error:
                if warn and isinstance(error, ValueError):
                    warnings.warn(f"skipping a checkpoint: {error}", stacklevel=3)
                continue
            if (record := known[stamp]) is not None and record.step == step:
                records.append(record)
        return sorted(records, reverse=True)

    def newest_record(self) -> Record | None:
        changed, record = _last_saves.get(self.path, (None, None))
        if self.path.exists() and changed == self.path.stat().st_mtime_ns:
            return record
        return next(iter(self.records()), None)

    def newest_first(self) -> list[int]:
        """Every step. A file whose header does not tell its branch counts as on the last."""
        steps = self.steps()
        records = self.records(steps)
        if records and records[0].is_unsure:
            rewound, highest = self.path_of(records[0].step), self.path_of(steps[-1])
            if highest.stat().st_mtime_ns > rewound.stat().st_mtime_ns:
                raise ValueError(
                    f"an earlier release went back to a lower step in {self.path}, and did not "
                    f"record whether {rewound.name} or {highest.name} was saved last. Move the "
                    "checkpoints of the abandoned attempt out of the folder"
                )
        branches = {record.step: record.branch for record in records}
        last = max(branches.values(), default=0)
        return sorted(steps, key=lambda step: (branches.get(step, last), step), reverse=True)

    def ranked(self, criterion: Criterion) -> list[Path]:
        """The files that have the metric, best first, with those that were set aside."""
        rows = [
            (record.score(criterion), record.step, folder.path_of(record.step))
            for folder in (self, self.aside())
            for record in folder.records()
        ]
        rows = [row for row in rows if not math.isnan(row[0])]
        return [row[2] for row in sorted(rows, key=lambda row: row[:2])]

    def aside(self) -> "Folder":
        return Folder(self.path / "replaced", self._memory)

    def spare_best(self, old: Record, new: Record) -> None:
        """Copy `old` aside if it is the best, and `new`, which is to replace it, is not as good."""
        path = self.path_of(old.step)
        if any(
            not new.score(c) <= old.score(c)
            and self.first_sound(self.ranked(c), pruning=True) == path
            for c in (old.best, new.best)
            if c is not None
        ):
            with path.open("rb") as file, atomic_write(self.aside().path_of(old.step)) as copy:
                shutil.copyfileobj(file, copy)

    def first_sound(self, paths: Iterable[Path], *, pruning: bool = False) -> Path | None:
        """Raises if all are damaged, as None would let a run start again from nothing."""
        damage = []
        for path in paths:
            try:
                stamp = _stamp(path)
                if not (pruning and stamp in self._memory.sound):
                    with open_checkpoint(path) as file:
                        file.outline()
                        file.check_unread()
            except DamagedFileError as error:
                self._memory.sound.discard(stamp)
                damage.append(error)
            except FileNotFoundError:  # The writer pruned it while this process was looking.
                pass
            else:
                for cause in damage:
                    warnings.warn(f"skipping a checkpoint: {cause}", stacklevel=3)
                self._memory.sound.add(stamp)
                return path
        if damage and not pruning:
            raise ValueError(
                f"{damage[0]}. No sound checkpoint is left to take its place: restore the file, "
                "or delete it to go on without"
            )
        return None

    def prune(self, saved: Record, keep: int | None) -> None:
        try:
            self._memory.sound.add(_stamp(self.path_of(saved.step)))
            if keep is not None or self.path not in _last_saves:
                remove_leftovers(self.path, STEP_FILE)
            for step in [] if keep is None else self._surplus(saved.step, keep):
                stamp = _stamp(self.path_of(step))
                self.path_of(step).unlink(missing_ok=True)
                self._memory.records.pop(stamp, None)
            _last_saves[self.path] = self.path.stat().st_mtime_ns, saved
        except OSError as error:  # The new file is safe, which is no reason to end the run.
            _last_saves.pop(self.path, None)
            warnings.warn(f"could not prune {self.path}: {error}", stacklevel=2)

    def _surplus(self, saved_step: int, keep: int) -> list[int]:
        records = self.records()
        # An abandoned step stays until the run has passed it.
        old = [record.step for record in records if record.step <= saved_step][keep:]
        # The files' own settings count, in case this manager was made without them.
        ends = dict(sorted((r.keep_every, r.step) for r in records if r.keep_every))
        old = [step for step in old if all(step % n or step > end for n, end in ends.items())]
        criteria = {record.best for record in records if record.best is not None and old}
        best = {self.first_sound(self.ranked(c), pruning=True) for c in criteria}
        return [step for step in old if self.path_of(step) not in best]


def read_criterion(best: Any) -> Criterion:
    if not isinstance(best, (tuple, list)) or len(best) != 2 or not isinstance(best[0], str):
        raise TypeError(f'best must be a pair such as ("loss", "min"), got {best!r}')
    return best[0], validation.choice("best[1]", best[1], ("min", "max"))


def _read_record(path: Path) -> Record | None:
    with open_checkpoint(path) as file, file.parsing():
        if _KEY not in file.metadata:
            return None
        fields = from_json(file.metadata[_KEY])
        metrics = {name: float(value) for name, value in fields["metrics"].items()}
        best = None if fields["best"] is None else read_criterion(fields["best"])
        branch = int(fields.get("branch", fields.get("rewinds", 0)))
        keep_every = int(fields.get("keep_every", 0)) or None
        return Record(branch, fields["step"], metrics, best, keep_every, "rewinds" in fields)


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return str(path), status.st_ino, status.st_mtime_ns, status.st_size
