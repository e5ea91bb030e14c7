"""A running summary of one scalar, in one process or over all of them."""

import json
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

import dualutils as du
from dualutils._core import validation
from dualutils._core.types import Array
from dualutils.monitor._scalars import Scalar, finish_reading, has_arrived, readers, start_reading

_Meter = TypeVar("_Meter", bound="Meter")


class Meter:
    """The mean of all values so far, and statistics of the last `window` updates, in float64.

    An update keeps no graph and does not wait for an accelerator; reading any attribute does.
    A value that its device has not computed yet is copied, so the next step may donate it.
    Over no values every statistic is NaN, and so is one over a NaN. A meter prints as
    `window_mean (mean)`.

    Args:
        window: How many of the latest updates `window_mean`, `median` and `max` cover.

    >>> meter = Meter(window=2)
    >>> for loss, batch_size in [(4.0, 6), (2.0, 2), (1.0, 2)]:
    ...     meter.update(loss, batch_size)
    >>> meter.value, meter.mean, meter.window_mean, meter.median, meter.max
    (1.0, 3.0, 1.5, 1.0, 2.0)
    """

    def __init__(self, window: int = 20) -> None:
        self._recent: deque[float] = deque(maxlen=validation.integer("window", window))
        self._pending: deque[tuple[Scalar, Scalar]] = deque()
        self.reset()

    def reset(self) -> None:
        """Forget every value."""
        self._recent.clear()
        self._pending.clear()
        self._total = self._count = 0.0
        # The (total, count) at the last sync. This process's part is kept apart from that of
        # all processes, so that another sync counts nothing twice.
        self._own_at_sync = self._all_at_sync = (0.0, 0.0)

    def update(self, value: float | Array, n: float | Array = 1) -> None:
        """Add one batch's mean.

        Args:
            value: A number, or any backend's array of one element.
            n: How many samples `value` is the mean of, as a number or such an array. With 0 the
                value is ignored, so the NaN mean of a fully masked batch does no harm.
        """
        try:
            scalar = readers[type(value)](value)  # One more call here would cost a tenth.
        except Exception:
            scalar = None  # A new type, or bad input: `start_reading` sees to both.
        if type(scalar) is float and type(n) is int and n > 0 and not self._pending:
            self._recent.append(scalar)
            self._total += scalar * n
            self._count += n
        else:
            self._enqueue(
                start_reading("value", value) if scalar is None else scalar, read_weight(n)
            )

    @property
    def value(self) -> float:
        """The latest value."""
        return self._window()[-1] if self._window() else math.nan

    @property
    def mean(self) -> float:
        """The mean of all values, each weighted by its `n`."""
        return self.total / self.count if self.count else math.nan

    @property
    def total(self) -> float:
        """The sum of `value * n`."""
        self._collect(wait=True)
        return self._all_at_sync[0] + self._total

    @property
    def count(self) -> float:
        """The sum of `n`; an int if it is whole."""
        self._collect(wait=True)
        count = self._all_at_sync[1] + self._count
        return int(count) if count.is_integer() else count

    @property
    def window_mean(self) -> float:
        """The mean of the window, in which each update counts once."""
        return self._of_window(sum) / (len(self._recent) or 1)

    @property
    def median(self) -> float:
        """The median of the window; the lower one for an even number of values."""
        return self._of_window(statistics.median_low)

    @property
    def max(self) -> float:
        """The highest value in the window."""
        return self._of_window(max)

    def __str__(self) -> str:
        return f"{self.window_mean:.4g} ({self.mean:.4g})"

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: mean {self.mean:.6g} of {self.count}>"

    def __getstate__(self) -> dict[str, Any]:
        self._collect(wait=True)  # A transfer in flight can be neither copied nor pickled.
        return self.__dict__

    def _enqueue(self, value: Scalar, n: Scalar) -> None:
        self._pending.append((value, n))
        self._collect(wait=False)

    def _collect(self, *, wait: bool) -> None:
        while self._pending and (wait or all(map(has_arrived, self._pending[0]))):
            value, n = map(finish_reading, self._pending[0])
            self._pending.popleft()
            if validation.number("n", n, 0) > 0:
                self._recent.append(value)
                self._total += value * n
                self._count += n

    def _window(self) -> deque[float]:
        self._collect(wait=True)
        return self._recent

    def _of_window(self, statistic: Callable[[Iterable[float]], float]) -> float:
        window = self._window()
        return math.nan if not window or any(map(math.isnan, window)) else statistic(window)

    def _own_sums(self) -> tuple[float, float]:
        self._collect(wait=True)
        return self._own_at_sync[0] + self._total, self._own_at_sync[1] + self._count

    def _join(self, everyone: list[tuple[float, float]]) -> None:
        """Take the sum of every process's `_own_sums` as the total and the count."""
        self._own_at_sync = self._own_sums()
        self._all_at_sync = sum(t for t, _ in everyone), sum(c for _, c in everyone)
        self._total = self._count = 0.0


def read_weight(n: float | Array) -> Scalar:
    weight = start_reading("n", n)
    return validation.number("n", weight, 0) if isinstance(weight, float) else weight


def join_by_name(meters: dict[str, _Meter], new_meter: Callable[[], _Meter]) -> None:
    """Give each meter the total and count of all processes, adding those that only others have."""
    # One line of JSON from each process carries the names too, and every bit of a float64.
    line = json.dumps({name: meter._own_sums() for name, meter in meters.items()}) + "\n"
    lines = du.distributed.gather(np.frombuffer(line.encode(), np.uint8)).tobytes().splitlines()
    processes = [json.loads(each) for each in lines]
    for name in dict.fromkeys(name for sums in processes for name in sums):
        if name not in meters:
            meters[name] = new_meter()
        meters[name]._join([sums[name] for sums in processes if name in sums])
