"""How fast a loop runs, and how much device memory it has needed."""

from collections.abc import Iterable
from datetime import timedelta
from time import perf_counter
from typing import Any

from dualutils._core.backends import imported_frameworks
from dualutils._core.probes import probes_for
from dualutils.monitor._meter import Meter


class Pace:
    """A loop's clock. Call `loaded` when an item arrives, and `stepped` when it is done with."""

    def __init__(self, total: int | None, window: int, start: int = 0) -> None:
        self.total, self.done = total, start
        self.step_time, self.data_time = Meter(window), Meter(window)
        self._start = self._last = perf_counter()

    def loaded(self) -> None:
        self.data_time.update(perf_counter() - self._last)

    def stepped(self) -> None:
        previous, self._last = self._last, perf_counter()
        self.step_time.update(self._last - previous)
        self.done += 1

    def elapsed(self) -> float:
        return perf_counter() - self._start

    def eta(self) -> str:
        """At the recent pace, which in time forgets that the first step had to compile."""
        if self.total is None:
            return "?"
        return clock(max(self.total - self.done, 0) * self.step_time.window_mean)


def length(iterable: Iterable[Any]) -> int | None:
    try:
        return len(iterable)  # type: ignore[arg-type]
    except TypeError:  # A DataLoader has `__len__` even when its dataset does not.
        return None


def clock(seconds: float) -> str:
    """Spell a duration.

    >>> clock(3725.8)
    '1:02:05'
    """
    return str(timedelta(seconds=int(seconds)))


def peak_mebibytes() -> float | None:
    """The peak of the frameworks that are already using an accelerator, if any is."""
    peaks = [probes_for(name).peak_memory() for name in imported_frameworks()]
    return sum(filter(None, peaks)) / 2**20 or None
