"""A folder of numbered checkpoints that keeps the newest few and the best."""

import functools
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
from dualutils.checkpoint._folder import Folder, Memory, Record, read_criterion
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
    A folder must have one writer at a time. After a run goes back to an earlier step, its new
    files are the newest; the abandoned ones are pruned only once it has passed them.

    What one manager kept for good, by `keep=None` or `keep_every`, no later one prunes. If a save
    would put a worse file in the place of the best, that is first copied to `replaced/` in the
    folder, where `best()` finds it and nothing is pruned.

    Args:
        directory: The folder. The first save makes it.
        keep: How many of the newest to keep. None keeps all.
        keep_every: Also keep every step that is a multiple of this.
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
        keep_every: int | None = None,
        best: tuple[str, Literal["min", "max"]] | None = None,
    ) -> None:
        self._directory = as_path("directory", directory)
        self._keep = None if keep is None else validation.integer("keep", keep)
        self._criterion = None if best is None else read_criterion(best)
        self._keep_every = keep_every
        if keep_every is not None:
            self._keep_every = validation.integer("keep_every", keep_every)
        if keep is None:
            self._keep_every = 1
        self._memory = Memory(set(), {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # What was read of the files is stale, and a pickle of 0.2.0 has no `keep_every`.
        every = state.get("_keep_every", 1 if state["_keep"] is None else None)
        vars(self).update(state, _keep_every=every, _memory=Memory(set(), {}))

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

        Args:
            step: The checkpoint's number, an integer or any backend's scalar. Saving a step again
                replaces its file.
            tree: What to save.
            metrics: Scalars by name, which must include the one in `best`. With None, the newest
                step keeps those it had if it is saved again. A file without the metric, or with
                NaN, is never the best.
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
            folder = Folder(self._directory.absolute(), self._memory)
            record = self._new_record(folder, number, values)
            for replaced in folder.records([number]):
                folder.spare_best(replaced, record)
            prune = functools.partial(folder.prune, record, self._keep)
            return Destination(path, record.as_metadata(), prune)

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
        """The sound file that was saved last; None if there is no file. It reads that whole file.

        It warns at each damaged file that it passes, and raises `ValueError` if all are damaged.
        """
        folder = self._folder()
        return folder.first_sound(map(folder.path_of, folder.newest_first()))

    def best(self) -> Path | None:
        """The sound file with the best metric, the earliest on a tie; None if no file has one."""
        if self._criterion is None:
            raise ValueError('best() needs a criterion, such as Manager(..., best=("loss", "min"))')
        folder = self._folder()
        for place in (folder, folder.aside()):
            place.records(warn=True)  # Ranking passes over a damaged header in silence.
        return folder.first_sound(folder.ranked(self._criterion))

    def entries(self) -> list[Entry]:
        """Each checkpoint's step, path and metrics, from the lowest step up.

        It reads only the headers, so it warns of a truncated file but not of an altered array.
        """
        folder = self._folder()
        records = sorted(folder.records(warn=True), key=lambda record: record.step)
        return [Entry(r.step, folder.path_of(r.step), dict(r.metrics)) for r in records]

    def _folder(self) -> Folder:
        _background.wait_for(self._directory)
        return Folder(self._directory, self._memory)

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
        newest, criterion, every = folder.newest_record(), self._criterion, self._keep_every
        if newest is None:
            return Record(0, step, metrics, criterion, every)
        for replaced in folder.records([step]):
            if replaced.keep_every and step % replaced.keep_every == 0:
                every = replaced.keep_every
            if step != newest.step:  # Its metrics are those of another attempt's weights.
                continue
            # Without its metric, the best file would be pruned.
            ranked_by = replaced.best and replaced.best[0]
            kept = {k: v for k, v in replaced.metrics.items() if not metrics or k == ranked_by}
            metrics, criterion = kept | metrics, criterion or replaced.best
        return Record(newest.branch + (step < newest.step), step, metrics, criterion, every)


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
