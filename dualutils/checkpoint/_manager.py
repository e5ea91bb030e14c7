"""A folder of numbered checkpoints that keeps the newest few and the best."""

import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from dualutils._core import validation
from dualutils._core.arrays import read_step, to_numpy
from dualutils._core.files import StrPath, as_path
from dualutils._core.processes import failing_together
from dualutils._core.types import Tree
from dualutils.checkpoint import _background
from dualutils.checkpoint._folder import Folder, Record, Stamp, ranked, read_criterion
from dualutils.checkpoint._saving import Destination, save_to


class Entry(NamedTuple):
    """One checkpoint in a manager's folder.

    Attributes:
        step: The step that it was saved as.
        path: Its file.
        metrics: The metrics that were saved with it; empty if there were none.
    """

    step: int
    path: Path
    metrics: dict[str, float]


class Manager:
    """Saves `step_00000100.safetensors` and so on, and keeps the newest few and the best.

    All that it knows is in the files, so a new manager continues where a killed one stopped.
    A folder must have one writer at a time.

    Args:
        directory: The folder. The first save makes it.
        keep: How many of the highest steps to keep. None keeps all.
        best: A metric's name and which end is better, such as `("loss", "min")` or
            `("top1", "max")`. The best file is kept as well.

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
        self._criterion = None if best is None else read_criterion(best)
        self._known_sound: set[Stamp] = set()

    @overload
    def save(
        self,
        step: int,
        tree: Tree,
        metrics: Mapping[str, Any] | None = None,
        *,
        collective: bool = False,
        per_process: Tree = None,
        wait: Literal[True] = True,
    ) -> Path: ...

    @overload
    def save(
        self,
        step: int,
        tree: Tree,
        metrics: Mapping[str, Any] | None = None,
        *,
        collective: bool = False,
        per_process: Tree = None,
        wait: Literal[False],
    ) -> Future[Path]: ...

    @overload
    def save(
        self,
        step: int,
        tree: Tree,
        metrics: Mapping[str, Any] | None = None,
        *,
        collective: bool = False,
        per_process: Tree = None,
        wait: bool,
    ) -> Path | Future[Path]: ...

    def save(
        self,
        step: int,
        tree: Tree,
        metrics: Mapping[str, Any] | None = None,
        *,
        collective: bool = False,
        per_process: Tree = None,
        wait: bool = True,
    ) -> Path | Future[Path]:
        """Save as `checkpoint.save` does, and prune earlier steps once the new file is safe.

        It warns if the folder holds a higher step, which `latest` would go on choosing.

        Args:
            step: The checkpoint's number, an integer or any backend's scalar. Saving a step again
                replaces its file.
            tree: What to save.
            metrics: Scalars by name, which must include the one in `best`. With None, a step that
                is saved again keeps those it had. A file without the metric, or with NaN, is
                never the best.
            collective: As in `checkpoint.save`.
            per_process: As in `checkpoint.save`.
            wait: With False, return once the tree is copied, and write and prune in a thread.

        Returns:
            The new file's path; with `wait=False`, a future of it.
        """

        def find_destination(writes: bool) -> Destination:
            number = read_step("step", step)
            path, values = self._folder().path_of(number), self._read_metrics(metrics)
            if not writes:
                return Destination(path)
            # The working folder may change while a thread writes.
            folder = Folder(self._directory.absolute(), self._known_sound)
            metadata = self._new_record(folder, number, values).as_metadata()
            return Destination(path, metadata, lambda: folder.prune(number, self._keep))

        return save_to(find_destination, tree, collective, per_process, wait)

    def wait(self, *, collective: bool = False) -> None:
        """Wait for this process's background save, if there is one, and raise its failure.

        Args:
            collective: Whether every process calls this. Each then returns only when the main
                process's file is in place, or raises what that process did.
        """
        with failing_together("Manager.wait", validation.flag("collective", collective)):
            _background.finish()

    def latest(self) -> Path | None:
        """The sound file of the highest step, or None. It reads and checks that whole file.

        It warns at each damaged file that it passes, and if a lower step was saved more recently.
        """
        folder = self._folder()
        path = folder.first_sound(map(folder.path_of, folder.steps()))
        records = folder.records()
        for found in (record for record in records if record.path == path):
            if newer := [r for r in records if r.step < found.step and r.rewinds > found.rewinds]:
                step = max(newer, key=lambda record: record.rewinds).step
                warnings.warn(_explain_rewind(folder, step, found.path), stacklevel=2)
        return path

    def best(self) -> Path | None:
        """The sound file with the best metric, the earliest on a tie; None if no file has one."""
        if self._criterion is None:
            raise ValueError('best() needs a criterion, such as Manager(..., best=("loss", "min"))')
        folder = self._folder()
        return folder.first_sound(ranked(folder.records(warn=True), self._criterion))

    def entries(self) -> list[Entry]:
        """Each checkpoint's step, path and metrics, from the lowest step up.

        It reads only the headers, so it warns of a truncated file but not of an altered array.
        """
        records = self._folder().records(warn=True)
        return [Entry(record.step, record.path, record.metrics) for record in reversed(records)]

    def _folder(self) -> Folder:
        _background.wait_for(self._directory)
        return Folder(self._directory, self._known_sound)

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

    def _new_record(self, folder: Folder, step: int, metrics: dict[str, float]) -> Record:
        steps = folder.steps()
        later = folder.records([s for s in steps if s > step])
        previous = next(filter(None, (folder.record(s) for s in steps if s < step)), None)
        replaced = folder.record(step) if step in steps else None
        counts = [record.rewinds for record in (previous, replaced) if record is not None]
        rewinds = max([0, *counts, *[record.rewinds + 1 for record in later]])
        # A damaged later file is why the run fell back, and `latest` passes over it.
        if ahead := folder.first_sound([r.path for r in later], trust_memory=True, warn=False):
            validation.warn_once(("rewind", ahead), _explain_rewind(folder, step, ahead))
        criterion = self._criterion
        if replaced is not None:
            # Without its metric, the best file would be pruned.
            ranked_by = replaced.best and replaced.best[0]
            kept = {k: v for k, v in replaced.metrics.items() if not metrics or k == ranked_by}
            metrics, criterion = kept | metrics, criterion or replaced.best
        return Record(folder.path_of(step), step, metrics, criterion, rewinds)


def _explain_rewind(folder: Folder, step: int, ahead: Path) -> str:
    return (
        f"step {step} was saved after {ahead.name}, but latest() gives the highest step. If the "
        f"run was rewound, delete the steps above {step} or move them out of {folder.path}"
    )


def _scalar(name: str, value: Any) -> Any:
    try:
        return to_numpy(value).item()
    except (TypeError, ValueError):
        if shape := tuple(getattr(value, "shape", ())):
            raise TypeError(
                f"{name} must be one number, got shape {shape}. {validation.KEEP_THE_SCALARS}; "
                "to keep them, save the result in the tree"
            ) from None
        raise TypeError(f"{name} must be one number, got {value!r}") from None
