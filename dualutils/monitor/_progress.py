"""Named meters, and the progress of the loop that feeds them."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np

import dualutils as du
from dualutils._core import validation
from dualutils._core.terminal import is_live, progress_bar
from dualutils._core.types import Array
from dualutils.monitor._logger import FILE_ONLY, get_logger
from dualutils.monitor._meter import Meter, join_by_name, read_weight
from dualutils.monitor._pace import Pace, clock, length, peak_mebibytes
from dualutils.monitor._scalars import start_reading_all

_Item = TypeVar("_Item")


class Progress:
    """A `Meter` for each name, in `meters` and as `progress[name]`.

    Args:
        window: The `window` of each meter.

    Attributes:
        meters: The meters by name, in the order of their first update.

    >>> progress = Progress()
    >>> for loss in progress.track([3.0, 1.0], "epoch 0"):
    ...     progress.update(32, loss=loss)
    >>> progress["loss"].mean
    2.0
    """

    def __init__(self, *, window: int = 20) -> None:
        self._window = validation.integer("window", window)
        self.meters: dict[str, Meter] = {}

    def update(self, count: float | Array | None = None, /, **values: float | Array) -> None:
        """Add each value to the meter of its name. If one is bad, none is added.

        Args:
            count: How many samples each value is the mean of. By default 1, or the value named
                `n`, if that stands beside others.
            **values: Numbers, or any backend's arrays of one element, by any name.
        """
        by_n = count is None and "n" in values and len(values) > 1
        weight = read_weight(values["n"] if by_n else 1 if count is None else count)
        for name, scalar in start_reading_all(values).items():
            if name not in self.meters:
                self.meters[name] = Meter(self._window)
            self.meters[name]._enqueue(scalar, 1.0 if by_n and name == "n" else weight)

    def track(
        self,
        iterable: Iterable[_Item],
        description: str = "",
        *,
        every: int = 50,
        total: int | None = None,
        start: int = 0,
        min_seconds: float = 0.0,
    ) -> Iterator[_Item]:
        """Yield the items, and report after the first, every `every`th and the last.

        A report is a line for `get_logger()`; a terminal shows a bar in its place. Only reports
        wait for an accelerator. They show the main process's own meters, which carry over from
        one loop to the next. The ETA and the times are of the last `every` items, and in the last
        report of all. The peak memory is shown for CUDA, and for JAX's accelerators.

        Args:
            iterable: The loop's items, such as a DataLoader.
            description: The text that starts each report.
            every: The number of items between reports, over which the pace is averaged.
            total: The number of items, which gives an ETA to an iterable that has no length.
            start: How many of the `total` were done before, as in a run that has resumed.
            min_seconds: Leave out a report that would come this soon after another.

        Returns:
            An iterator of the same items.
        """
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"iterable must be iterable, got {type(iterable).__name__}")
        validation.require_type("description", description, str)
        start = validation.integer("start", start, minimum=0)
        if total is not None:
            total = validation.integer("total", total, minimum=0)
        elif (left := length(iterable)) is not None:
            total = start + left
        every, pause = (
            validation.integer("every", every),
            validation.number("min_seconds", min_seconds, 0),
        )
        return self._track(iterable, description, every, total, start, pause)

    def state_dict(self) -> dict[str, Any]:
        """The meters, for a checkpoint."""
        return {
            name: {"window": np.array(meter._window()), "sums": meter._own_sums()}
            for name, meter in self.meters.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the meters.

        Args:
            state: What `state_dict` returned.
        """
        meters = {name: Meter(self._window) for name in state}
        for name, meter in meters.items():
            meter._recent.extend(state[name]["window"].tolist())
            meter._total, meter._count = state[name]["sums"]
        self.meters = meters

    def synced(self) -> Self:
        """A copy whose `mean`, `total` and `count` cover all processes, which must all call this.

        Meters are matched by name, and each keeps this process's window.
        """
        joined = copy.deepcopy(self)
        join_by_name(joined.meters, lambda: Meter(self._window))
        return joined

    def __getitem__(self, name: str) -> Meter:
        if name not in self.meters:
            raise KeyError(f"no meter is named {name!r}; there are {list(self.meters)}")
        return self.meters[name]

    def __contains__(self, name: object) -> bool:
        return name in self.meters

    def __iter__(self) -> Iterator[str]:
        return iter(self.meters)

    def __str__(self) -> str:
        return _spaced(*[f"{name} {meter}" for name, meter in self.meters.items()])

    def _track(
        self,
        iterable: Iterable[_Item],
        description: str,
        every: int,
        total: int | None,
        start: int,
        pause: float,
    ) -> Iterator[_Item]:
        if not du.distributed.is_main():
            yield from iterable
            return
        logger = get_logger()
        bar = progress_bar(description, total, unit="it", start=start) if is_live() else None
        pace, quiet_until = Pace(total, every, start), 0.0

        def report(meters: str, time: str, step: float, data: float, last: bool = False) -> None:
            details = _spaced(meters, _costs(step, data) if pace.done > start else "")
            position = str(pace.done) if total is None else f"{pace.done}/{total}"
            line = _spaced(description, f"[{position}]", time, details)
            logger.info(line, extra={FILE_ONLY: bar is not None and not last})
            if bar is not None:
                bar.set_postfix_str(details, refresh=pace.done == start + 1)

        try:
            for item in iterable:
                pace.loaded()
                yield item
                done = pace.done + 1
                due = (done == start + 1 or done % every == 0) and done != total
                due = due and (not pause or pace.elapsed() >= quiet_until)
                # Reading the meters waits for the device, and that wait belongs to the step.
                meters = str(self) if due else ""
                pace.stepped()
                if bar is not None:
                    bar.update()
                if due:
                    eta = "" if total is None else f"eta {pace.eta()}"
                    report(meters, eta, pace.step_time.window_mean, pace.data_time.window_mean)
                    quiet_until = pause and pace.elapsed() + pause
            meters, elapsed = str(self), pace.elapsed()
            step = elapsed / (pace.done - start or 1)
            report(meters, f"took {clock(elapsed)}", step, pace.data_time.mean, last=True)
        finally:
            if bar is not None:
                bar.close()


def _costs(step: float, data: float) -> str:
    peak = peak_mebibytes()
    memory = "" if peak is None else f"peak {peak:.0f} MiB"
    return _spaced(f"step {_duration(step)}", f"data {_duration(data)}", memory)


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _spaced(*parts: str) -> str:
    return "  ".join(filter(None, parts))
