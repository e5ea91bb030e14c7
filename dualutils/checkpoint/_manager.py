"""A folder of numbered checkpoints that keeps the newest few and the best."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dualutils._core import validation
from dualutils._core.arrays import to_numpy
from dualutils._core.files import StrPath, as_path, remove_leftovers
from dualutils._core.types import Tree
from dualutils.checkpoint._container import DamagedFileError, from_json, to_json
from dualutils.checkpoint._decoding import read_outline
from dualutils.checkpoint._saving import Destination, save_to
from dualutils.checkpoint._sources import open_checkpoint

_RECORD = "dualutils.manager"
_FILE_NAME = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,})\.safetensors")

_Criterion = tuple[str, str]


class _Entry(NamedTuple):
    """What a manager wrote into a file's header."""

    path: Path
    step: int
    metrics: dict[str, float]
    best: _Criterion | None


class Manager:
    """Saves `step_00000100.safetensors` and so on, and keeps the `keep` newest, or all with None.

    With `best`, such as `("loss", "min")` or `("top1", "max")`, the best file is kept as well.
    All that it knows is in the files, so a new manager continues where a killed one stopped.
    A folder must have one writer at a time.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     manager = Manager(folder, keep=1, best=("loss", "min"))
    ...     for step, loss in enumerate([0.9, 0.2, 0.5, 0.4]):
    ...         _ = manager.save(step, {"step": step}, {"loss": loss})
    ...     manager.latest().name, manager.best().name
    ('step_00000003.safetensors', 'step_00000001.safetensors')
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        keep: int | None = 3,
        best: tuple[str, Literal["min", "max"]] | None = None,
    ) -> None:
        self._directory = as_path("directory", directory)
        self._keep = None if keep is None else validation.integer("keep", keep)
        self._criterion = None if best is None else _read_criterion(best)
        self._known_sound: set[tuple[Path, int, int]] = set()

    def save(
        self,
        step: int,
        tree: Tree,
        metrics: Mapping[str, Any] | None = None,
        *,
        collective: bool = False,
        per_process: Tree = None,
    ) -> Path:
        """Save as `checkpoint.save` does, then prune earlier steps. Returns the new file's path.

        `metrics` maps names to scalars. A file without them, or with NaN, is never the best.
        """

        def find_destination() -> Destination:
            number = _read_step(step)
            path = self._directory / f"step_{number:08d}.safetensors"
            values = {name: repr(value) for name, value in self._read_metrics(metrics).items()}
            record = to_json({"step": number, "metrics": values, "best": self._criterion})
            return Destination(path, {_RECORD: record}, lambda: self._tidy(path, number))

        return save_to(find_destination, tree, collective, per_process)

    def latest(self) -> Path | None:
        """The file of the highest step that is sound. Damaged ones are passed with a warning."""
        return self._first_sound(path for _, path in self._files())

    def best(self) -> Path | None:
        """The sound file with the best metric, the earliest on a tie; None if no file has one."""
        if self._criterion is None:
            raise ValueError('best() needs a criterion, such as Manager(..., best=("loss", "min"))')
        return self._first_sound(_ranked(self._entries(warn=True), self._criterion))

    def _read_metrics(self, metrics: Mapping[str, Any] | None) -> dict[str, float]:
        if metrics is None:
            return {}
        if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
            raise TypeError(f"metrics must map names to scalars, got {metrics!r}")
        if self._criterion is not None and self._criterion[0] not in metrics:
            raise ValueError(
                f"metrics must be None or hold {self._criterion[0]!r}, got {list(metrics)}"
            )
        return {name: float(_scalar(f"metrics[{name!r}]", x)) for name, x in metrics.items()}

    def _files(self) -> list[tuple[int, Path]]:
        """Steps and paths, newest first."""
        if not self._directory.exists():
            return []
        matches = [(_FILE_NAME.fullmatch(path.name), path) for path in self._directory.iterdir()]
        return sorted([(int(m[1]), path) for m, path in matches if m and path.is_file()])[::-1]

    def _entries(self, warn: bool) -> list[_Entry]:
        """The files that a manager wrote under their present names, newest first."""
        entries = []
        for step, path in self._files():
            try:
                entry = _read_entry(path)
            except (FileNotFoundError, ValueError) as error:
                if warn and isinstance(error, ValueError):
                    warnings.warn(f"skipping a checkpoint: {error}", stacklevel=3)
                continue
            if entry is not None and entry.step == step:
                entries.append(entry)
        return entries

    def _first_sound(self, paths: Iterable[Path], *, trust_memory: bool = False) -> Path | None:
        for path in paths:
            try:
                stamp = _stamp(path)
                if not (trust_memory and stamp in self._known_sound):
                    with open_checkpoint(path) as reader:
                        read_outline(reader)
                        reader.check_unread()
            except DamagedFileError as error:
                self._known_sound.discard(stamp)
                warnings.warn(f"skipping a checkpoint: {error}", stacklevel=3)
            except FileNotFoundError:  # The writer pruned it while this process was looking.
                pass
            else:
                self._known_sound.add(stamp)
                return path
        return None

    def _tidy(self, saved: Path, step: int) -> None:
        try:
            self._known_sound.add(_stamp(saved))
            remove_leftovers(self._directory, _FILE_NAME)
            for path in self._surplus(step):
                path.unlink(missing_ok=True)
        except OSError as error:  # The new file is safe, which is no reason to end the run.
            warnings.warn(f"could not prune {self._directory}: {error}", stacklevel=2)

    def _surplus(self, step: int) -> list[Path]:
        if self._keep is None:
            return []
        entries = self._entries(warn=False)
        # After a fall back or a rewind, later steps must not push out the one just saved.
        old = [entry.path for entry in entries if entry.step <= step][self._keep :]
        if not old:
            return []
        # The files' own criteria count too, in case this manager was made without one.
        criteria = {entry.best for entry in entries if entry.best is not None}
        best = {self._first_sound(_ranked(entries, c), trust_memory=True) for c in criteria}
        return [path for path in old if path not in best]


def _read_criterion(best: Any) -> _Criterion:
    if not isinstance(best, (tuple, list)) or len(best) != 2 or not isinstance(best[0], str):
        raise TypeError(f'best must be a pair such as ("loss", "min"), got {best!r}')
    return best[0], validation.choice("best[1]", best[1], ("min", "max"))


def _read_step(step: Any) -> int:
    return validation.integer("step", _scalar("step", step), minimum=0)


def _scalar(name: str, value: Any) -> Any:
    try:
        return to_numpy(value).item()
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be one number, got {value!r}") from None


def _read_entry(path: Path) -> _Entry | None:
    with open_checkpoint(path) as reader, reader.parsing():
        if _RECORD not in reader.metadata:
            return None
        record = from_json(reader.metadata[_RECORD])
        metrics = {name: float(value) for name, value in record["metrics"].items()}
        best = None if record["best"] is None else _read_criterion(record["best"])
        return _Entry(path, record["step"], metrics, best)


def _ranked(entries: Iterable[_Entry], criterion: _Criterion) -> list[Path]:
    name, sign = criterion[0], 1 if criterion[1] == "min" else -1
    scores = [(sign * e.metrics.get(name, math.nan), e.step, e.path) for e in entries]
    return [path for *_, path in sorted(row for row in scores if not math.isnan(row[0]))]


def _stamp(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path, status.st_mtime_ns, status.st_size
