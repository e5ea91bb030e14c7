"""One object that resumes, saves and logs a training loop, which stays the user's own."""

import contextlib
import itertools
import logging
import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import dualutils as du
from dualutils._core import validation
from dualutils._core.files import StrPath, as_path
from dualutils._core.processes import failing_together
from dualutils._core.types import Array
from dualutils.run import _resuming, _switching
from dualutils.run._directory import locked, replace_config
from dualutils.run._loop import Loop
from dualutils.run._parts import as_part, objects, watch_for_change
from dualutils.run._preemption import Preemption
from dualutils.run._resuming import RECORD
from dualutils.run._seeding import rng_state, seed_everything, set_rng_state
from dualutils.run._updates import Updates
from dualutils.run._votes import Votes

if TYPE_CHECKING:
    from dualutils.checkpoint import Manager
    from dualutils.monitor import Progress, TensorBoard
    from dualutils.port import Link

_Item = TypeVar("_Item")


class Run:
    """A context that resumes from its folder, and saves, logs and stops in time for your loop.

    Entering it restores the parts from the newest checkpoint, if there is one. On SIGTERM or
    SIGUSR1 it saves at a step's end, and exits with 128 plus the signal's number. An exception
    saves nothing. In a job, every process makes the same calls, after `distributed.init`.

    Args:
        directory: The run's folder, which is made if it is missing. One live job may use it.
        parts: All that training changes, by name. Objects with a `state_dict`, NNX objects and
            random generators are restored in place. Read and assign a tree as `run[name]`.
        save_every: Steps between checkpoints, or a `timedelta`.
        keep: How many of the newest checkpoints to keep. None keeps all.
        keep_every: Also save every step that is a multiple of this, and keep it for good.
        best: A metric of `save` and its better end, such as `("loss", "min")`. The best checkpoint
            is kept as well.
        config: The settings, for `config.json`. Those that differ from the stored ones are logged.
        link: A `port.Link`, with which a checkpoint of the other framework resumes.
        report_every: Steps between lines of progress, of which there is at most one a second.
            A line waits for no value, so all but the last may lag by a few steps.
            TensorBoard gets a value that is logged at every step only this often.

    Attributes:
        directory: The run's folder.
        checkpoints: Its `checkpoint.Manager`, for `latest()` and `best()`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for last in (3, 5):
    ...         with Run(folder, {"total": 0}) as run:
    ...             for number in run.steps(range(run.step, last)):
    ...                 run["total"] += number
    >>> run.step, run["total"]
    (5, 10)
    """

    def __init__(
        self,
        directory: StrPath,
        parts: Mapping[str, Any],
        *,
        save_every: int | timedelta = timedelta(minutes=5),
        keep: int | None = 3,
        keep_every: int | None = None,
        best: tuple[str, Literal["min", "max"]] | None = None,
        config: Any = None,
        link: "Link | None" = None,
        report_every: int = 50,
    ) -> None:
        self.directory = as_path("directory", directory).absolute()
        self.checkpoints: Manager = du.checkpoint.Manager(
            self.directory, keep=keep, keep_every=keep_every, best=best
        )
        if not isinstance(parts, Mapping) or not all(type(k) is str and k != RECORD for k in parts):
            raise TypeError('parts must map names to what is saved, such as {"model": model}')
        self._parts = {name: as_part(name, value) for name, value in parts.items()}
        self._periods, self._seconds = [keep_every] if keep_every else [], float("inf")
        if isinstance(save_every, timedelta):
            self._seconds = validation.number("save_every", save_every.total_seconds(), 0)
        else:
            self._periods.append(validation.integer("save_every", save_every))
        if link is not None:
            validation.require_type("link", link, du.port.Link)
        self._config, self._link = config, link
        self._report_every = validation.integer("report_every", report_every)

        self._stack: contextlib.ExitStack | None = None
        self._was_entered = self._in_step = self._has_worked = self._is_due = False
        self._step = self._saved_step = self._signal = 0
        self._metrics: dict[str, Any] | None = None  # Of a `save` that waits for its step's end.
        self._loop = Loop()
        self._wants_metrics, self._has_best, self._is_end_put_off = False, best is not None, False
        self._random: Any = None  # A checkpoint's random state, until the loop begins.
        self._was_read = self._was_assigned = self._scored_before_update = False
        self._meters: Progress = du.monitor.Progress()
        self._board: TensorBoard | None = None
        self._replaced: dict[str, Callable[[], bool]] = {}
        self._last_logged: dict[str, int] = {}
        self._updates, self._preemption = Updates(self._parts), Preemption()

    @property
    def step(self) -> int:
        """How many steps have finished, which is the place in the data."""
        if not self._was_entered:
            self._require_open()
        self._was_read = True
        return self._step

    @property
    def meters(self) -> "Progress":
        """This process's meter for each name that `log` was given. It waits for the device."""
        if self._stack is not None:
            self._scalars.flush()
        return self._meters

    def __getitem__(self, name: str) -> Any:
        if not self._was_entered:
            self._require_open()
        if name not in self._parts:
            raise KeyError(f"no part is named {name!r}; there are {list(self._parts)}")
        self._was_read = True
        return self._parts[name].value

    def __setitem__(self, name: str, tree: Any) -> None:
        if self[name] is not tree and self._parts[name].kind != "tree":
            raise TypeError(f"run[{name!r}] is an object that changes in place, and not a tree")
        self._parts[name].value, self._has_worked, self._was_assigned = tree, True, True

    def steps(self, batches: Iterable[_Item], *, total: int | None = None) -> Iterator[_Item]:
        """Yield the batches; count, report and save between them, and save after the last.

        A step that `break` leaves counts if it has logged, saved, assigned a part or stepped an
        optimiser. If the loop has not stepped a scheduler, or given `best` its metric, the code
        after it is taken to do so, and the last save waits for the next loop or the block's end.

        Args:
            batches: The items from `run.step` on, such as `train_batches(..., start=run.step)`.
            total: The step at which to end, if `batches` do not end by then.

        Returns:
            An iterator of the same items.

        Raises:
            ValueError: If the run was resumed, and `batches` begin anew or have another order.
        """
        self._require_open()
        if self._in_step:
            raise RuntimeError("run.steps was called inside a step; loop over other data directly")
        length = None
        with contextlib.suppress(TypeError):  # Endless batches have `__len__` too.
            length = len(batches)  # type: ignore[arg-type]
        ends = [] if length is None else [self._step + length]
        ends += [] if total is None else [validation.integer("total", total, minimum=0)]
        end = max(min(ends), self._step) if ends else None
        if self._loop.is_resuming and end != self._step and self._begin_anew(batches, length):
            raise ValueError(
                f"the run has resumed at step {self._step}, but batches begin anew. Give "
                "train_batches, TrainSampler or range the start run.step, or skip what is done "
                "with itertools.islice(batches, run.step, None)"
            )
        return self._steps(batches, length, end)

    def log(self, /, **values: float | Array) -> None:
        """Record scalars for the step under way, or else for the last. It never waits for them.

        Args:
            **values: Numbers, or any backend's arrays of one element.
        """
        self._require_open()
        self._scalars.write(self._step + self._in_step, **values)
        self._has_worked = True

    def save(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Save in the background: at the end of the step under way, or else now.

        Args:
            metrics: Scalars to store with the checkpoint, among them the one in `best`. They must
                be of the weights that are saved, so give them after the step's update.
        """
        self._require_open()
        if metrics is not None:
            validation.require_type("metrics", metrics, Mapping)
        self._metrics, self._has_worked = {**(self._metrics or {}), **(metrics or {})}, True
        if not self._in_step:
            self._save()
            return
        self._wants_metrics = False  # Also on a process that has none to give.
        if metrics:
            self._scored_before_update = not self._updates.seen()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("this Run has already been entered; make a new one")
        with contextlib.ExitStack() as stack:
            with failing_together("Run") as meeting:
                _resuming.require_storable(self._parts)
                if du.distributed.is_main():
                    stack.enter_context(locked(self.directory))
                    latest = self.checkpoints.latest()
                    meeting.note = latest and latest.name
            news = self._resume(self.directory / meeting.notes[0]) if meeting.notes[0] else []
            with failing_together("Run"):
                self._open_files(stack, news)
                stack.enter_context(self._preemption)
            for remove in self._updates.watch():
                stack.callback(remove)
            self._votes, self._saved_at = Votes(), time.monotonic()
            self._has_changed = watch_for_change(self._parts)
            self._saved_schedules = self._schedules()
            self._stack, self._was_entered = stack.pop_all(), True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> None:
        assert self._stack is not None
        self._leave_step()
        try:
            with self._stack:
                if kind is None:
                    self._loop.require_same_order()
                    self._finish()
                    self.checkpoints.wait(collective=True)
                    self._stop_if_asked()
                else:  # The others may be anywhere, so nothing communicates.
                    self.checkpoints.wait()
        finally:
            self._stack = None

    def _require_open(self) -> None:
        if self._stack is None:
            raise RuntimeError("use a Run inside its block: `with du.run.Run(...) as run:`")

    def _resume(self, path: Path) -> list[str]:
        with failing_together("Run"):
            record = _resuming.read_record(path)
            states = _resuming.read(path, record, self._parts, self._link)
            rank, count = du.distributed.rank(), record["processes"]
            own = du.checkpoint.load_per_process(path, rank=min(rank, count - 1))[RECORD]
        given = {name: part.value for name, part in self._parts.items()}
        with failing_together("Run"):
            _resuming.write(path, self._parts, states)
        self._replaced = _resuming.watch_replaced(given, self._parts)
        if _switching.is_needed(record, self._parts):
            for part in self._parts.values():
                if part.kind == "schedule":
                    objects().advance(part.value, record["updates"])
        if rank < count:
            self._meters.load_state_dict(own["meters"])
        self._step = self._saved_step = record["step"]
        self._loop.resume(record)
        self._updates.load_state_dict(record)
        if count == du.distributed.world_size():
            self._random = own["random"]
            return [f"Resumed from {path.name}"]
        # Processes that the script seeded alike stay alike, and the others stay apart.
        seed_everything((random.getrandbits(32) + self._step) % 2**32)
        return [f"Resumed from {path.name}, of {count} processes, with new random states"]

    def _open_files(self, stack: contextlib.ExitStack, news: list[str]) -> None:
        if self._config is not None and du.distributed.is_main():
            news = news + replace_config(self.directory, self._config)
        self._logger: logging.Logger = du.monitor.get_logger(self.directory)
        for line in news:
            self._logger.info(line)
        with contextlib.suppress(ModuleNotFoundError):
            board = du.monitor.TensorBoard(self.directory, resume_from=self._step)
            self._board = stack.enter_context(board)
        self._scalars = stack.enter_context(
            du.monitor.ScalarLog(self.directory, resume_from=self._step, on_arrival=self._show)
        )

    def _show(self, step: int, values: dict[str, float]) -> None:
        meters = self._meters.meters
        for name, value in values.items():
            if name not in meters:
                meters[name] = du.monitor.Meter()
            meters[name].update(value)
            # An event costs more than all else in a step.
            is_shown = step % self._report_every == 0 or self._last_logged.get(name, -2) < step - 1
            if is_shown and self._board is not None:
                self._board.scalar(name, value, step)
            self._last_logged[name] = step

    def _begin_anew(self, batches: Any, length: int | None) -> bool:
        if any(part.kind == "object" and part.value is batches for part in self._parts.values()):
            return False  # A loader that keeps its own place.
        could_know = self._was_read or any(part.may_hold_place for part in self._parts.values())
        return self._loop.is_repeated(batches, length, self._step, could_know)

    def _steps(
        self, batches: Iterable[_Item], length: int | None, end: int | None
    ) -> Iterator[_Item]:
        if self._is_end_put_off:
            self._finish()
            self._stop_if_asked()
        self._loop.take_order(batches, self._step, end)
        schedules, self._wants_metrics = self._schedules(), self._has_best
        # A DataLoader draws a number as it starts, which a loop that goes on has done already.
        if self._loop.has_ended(self._step):
            self._restore_random()
        items = itertools.islice(batches, None if end is None else end - self._step)
        self._restore_random()
        self._loop.begin(self._step, length)
        try:
            for item in self._meters.track(
                self._then_flush(items),
                every=self._report_every,
                total=end,
                start=self._step,
                min_seconds=1,
            ):
                self._in_step, self._has_worked = True, False
                self._updates.begin_step()
                yield item
                self._require_open()
                self._end_step()
                if self._step != end or not self._has_work_left(schedules):
                    self._act()
                elif self._metrics is not None:
                    self._save()
        finally:  # After a break or an exception, which look the same here.
            self._leave_step()
        self._loop.end(self._step)
        self._is_end_put_off = self._has_work_left(schedules)
        if not self._is_end_put_off:
            self._finish()
            self._stop_if_asked()

    def _schedules(self) -> list[str]:
        return [repr(x.state()) for x in self._parts.values() if x.kind == "schedule"]

    def _has_work_left(self, schedules: list[str]) -> bool:
        """Whether the loop has left a scheduler or `best`'s metric to the code that follows it.

        A script that loops over epochs would skip that code, if it resumed from before it.
        """
        return self._wants_metrics or any(map(str.__eq__, schedules, self._schedules()))

    def _then_flush(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """So that the last report has the last values."""
        yield from items
        with contextlib.suppress(OSError):  # The save that follows raises it on every process.
            self._scalars.flush()

    def _restore_random(self) -> None:
        if self._random is not None:
            set_rng_state(self._random)
        self._random = None

    def _end_step(self) -> None:
        self._step, self._in_step = self._step + 1, False
        self._updates.end_step()

    def _leave_step(self) -> None:
        if self._in_step and (self._has_worked or self._updates.seen()):
            self._end_step()
        self._in_step = False

    def _act(self) -> None:
        is_late = time.monotonic() - self._saved_at >= self._seconds
        number, is_late = self._votes.poll(self._preemption._number, is_late)
        self._signal = self._signal or number
        self._is_due |= is_late or 0 in map(self._step.__mod__, self._periods)
        # Only a save that was asked for cannot wait for the optimiser to use its gradients.
        is_ready = (self._is_due or self._signal) and not self._updates.are_accumulating()
        if is_ready or self._metrics is not None:
            self._save()
        if is_ready and self._signal:
            self._exit()

    def _finish(self) -> None:
        has_moved = self._step != self._saved_step or self._schedules() != self._saved_schedules
        if has_moved or self._metrics is not None:
            self._save()

    def _save(self) -> None:
        metrics, self._metrics = self._metrics, None
        self._require_current_parts()
        self._signal = self._votes.settle()[0] or self._signal  # Its wish to save is met here.
        with failing_together("Run.save"):
            self._scalars.flush(sync=True)  # A resumed run will not log these steps again.
        notes = {"step": self._step, **self._loop.notes(self._step), **self._updates.state_dict()}
        tree, own = _resuming.collect(self._parts, notes)
        own[RECORD] = {"random": self._random or rng_state(), "meters": self._meters.state_dict()}
        self.checkpoints.save(
            self._step, tree, metrics or None, collective=True, per_process=own, wait=False
        )
        self._saved_step, self._saved_at, self._is_due = self._step, time.monotonic(), False
        self._saved_schedules = self._schedules()

    def _require_current_parts(self) -> None:
        is_stale, self._scored_before_update = self._scored_before_update, False
        if is_stale and self._updates.seen():
            raise RuntimeError(
                "the optimiser stepped after run.save(metrics), so other weights would be saved "
                "than were scored. Evaluate and save at the end of the loop's body"
            )
        for name, has_moved in self._replaced.items():
            if has_moved():
                raise RuntimeError(
                    f"the script changes the array that it gave as parts[{name!r}], but the "
                    f"resumed values are in another. Use run[{name!r}]"
                )
        if self._step > self._saved_step and not (self._was_assigned or self._has_changed()):
            raise RuntimeError(
                "no part has changed since the run began. JAX's arrays never change in place, "
                f"so assign each new tree, as run[{next(iter(self._parts))!r}] = ..."
            )

    def _stop_if_asked(self) -> None:
        self._votes.settle()
        with failing_together("Run") as meeting:
            meeting.note = self._preemption._number
        if number := max(meeting.notes):
            self._signal = number
            self._exit()

    def _exit(self) -> None:
        self.checkpoints.wait(collective=True)
        name = signal.Signals(self._signal).name
        self._logger.info("Saved step %d, and stopped on %s", self._step, name)
        raise SystemExit(128 + self._signal)
