"""LF-ViT's `SmoothedValue` and `MetricLogger`, over `monitor.Meter`."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from dualutils._core import validation
from dualutils._core.types import Array
from dualutils.monitor import Meter
from dualutils.monitor._meter import join_by_name
from dualutils.monitor._pace import Pace, clock, length, peak_mebibytes

_Item = TypeVar("_Item")


class SmoothedValue(Meter):
    """A `monitor.Meter` under DeiT's names.

    Args:
        window_size: How many of the latest updates `median`, `avg` and `max` cover.
        fmt: The format of its `str`. It may name `median`, `avg`, `global_avg`, `max` and `value`.

    >>> loss = SmoothedValue(window_size=1)
    >>> loss.update(3.0)
    >>> loss.update(1.0)
    >>> print(loss)
    1.0000 (2.0000)
    """

    def __init__(self, window_size: int = 20, fmt: str | None = None) -> None:
        super().__init__(validation.integer("window_size", window_size))
        self.fmt = "{median:.4f} ({global_avg:.4f})" if fmt is None else fmt

    @property
    def deque(self) -> collections.deque[float]:
        """The values in the window, oldest first."""
        return self._window()

    @property
    def avg(self) -> float:
        """The mean of the window."""
        return self.window_mean

    @property
    def global_avg(self) -> float:
        """The mean of all values, each weighted by its `n`."""
        return self.mean

    def synchronize_between_processes(self) -> None:
        """Make `count` and `total` cover all processes. Calling again counts nothing twice."""
        join_by_name({"": self}, SmoothedValue)

    def __str__(self) -> str:
        fields = ("median", "avg", "global_avg", "max", "value")
        return self.fmt.format(**{field: getattr(self, field) for field in fields})


class MetricLogger:
    """A `SmoothedValue` for each name, in `meters` and as attributes.

    Args:
        delimiter: What separates the parts of a printed line.

    >>> logger = MetricLogger(delimiter="  ")
    >>> logger.update(loss=0.5, lr=0.1)
    >>> print(logger)
    loss: 0.5000 (0.5000)  lr: 0.1000 (0.1000)
    """

    def __init__(self, delimiter: str = "\t") -> None:
        self.meters: dict[str, SmoothedValue] = collections.defaultdict(SmoothedValue)
        self.delimiter = delimiter

    def update(self, /, **kwargs: float | Array) -> None:
        """Add each of `kwargs`, a number or any backend's scalar, to the meter of its name."""
        for name, value in kwargs.items():
            self.meters[name].update(value)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Keep the values called `name` in `meter`, which has a window and a format of its own."""
        validation.require_type("meter", meter, SmoothedValue)
        self.meters[name] = meter

    def synchronize_between_processes(self) -> None:
        """Synchronise every meter, matching those of other processes by name."""
        join_by_name(self.meters, SmoothedValue)

    def log_every(
        self, iterable: Iterable[_Item], print_freq: int, header: str | None = None
    ) -> Iterator[_Item]:
        """Yield the items, printing the meters as it goes and the total time at the end.

        Args:
            iterable: The batches.
            print_freq: A line is printed at every so many items, and at the last.
            header: The start of each line.
        """
        print_freq, header = validation.integer("print_freq", print_freq), header or ""
        pace, printed = Pace(length(iterable), window=20), True
        for index, item in enumerate(iterable):
            pace.loaded()
            yield item
            pace.stepped()
            if printed := index % print_freq == 0:
                print(self._line(header, pace))
        if not printed:
            print(self._line(header, pace))
        elapsed = pace.elapsed()
        print(f"{header} Total time: {clock(elapsed)} ({elapsed / (pace.done or 1):.4f} s / it)")

    def __getattr__(self, name: str) -> Any:
        # Through `vars`, since copy and pickle look for attributes before `meters` exists.
        if name in vars(self).get("meters", ()):
            return self.meters[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def _line(self, header: str, pace: Pace) -> str:
        total = "?" if pace.total is None else str(pace.total)
        parts = [
            header,
            f"[{pace.done - 1:{len(total)}d}/{total}]",
            f"eta: {pace.eta()}",
            str(self),
            f"time: {pace.step_time.window_mean:.4f}",
            f"data: {pace.data_time.window_mean:.4f}",
        ]
        if (peak := peak_mebibytes()) is not None:
            parts.append(f"max mem: {peak:.0f}")
        return self.delimiter.join(parts)
