"""The `AverageMeter` of three of the projects, over `monitor.Meter`."""

from dualutils._core.types import Array
from dualutils.monitor import Meter


class RunningAverage:
    """What the projects' meters agree on. Before any update, everything reads 0."""

    def __init__(self) -> None:
        self._meter = Meter(window=1)

    def reset(self) -> None:
        """Forget every value."""
        self._meter.reset()

    def update(self, val: float | Array, n: float | Array = 1) -> None:
        """Add `val`, the mean of `n` samples. Each is a number or any backend's scalar."""
        self._meter.update(val, n)

    @property
    def sum(self) -> float:
        """The sum of `val * n`."""
        return self._meter.total

    @property
    def count(self) -> float:
        """The sum of `n`."""
        return self._meter.count

    def _latest(self) -> float:
        return self._meter.value if self.count else 0.0

    def _mean(self) -> float:
        return self._meter.mean if self.count else 0.0


class AverageMeter(RunningAverage):
    """The latest value, `val`, and the weighted mean, `avg`.

    Args:
        name: The start of its `str`.
        fmt: The format of both numbers there, with its colon.

    >>> losses = AverageMeter("Loss", ":.2f")
    >>> losses.update(3.0, n=3)
    >>> losses.update(1.0)
    >>> print(losses)
    Loss 1.00 (2.50)
    """

    def __init__(self, name: str, fmt: str = ":f") -> None:
        super().__init__()
        self.name, self.fmt = name, fmt

    @property
    def val(self) -> float:
        """The latest value."""
        return self._latest()

    @property
    def avg(self) -> float:
        """The mean of all values, each weighted by its `n`."""
        return self._mean()

    def __str__(self) -> str:
        spell = f"{{{self.fmt}}}".format
        return f"{self.name} {spell(self.val)} ({spell(self.avg)})"
