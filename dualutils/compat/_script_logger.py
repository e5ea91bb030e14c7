"""One event file for `data_parameters` and for a script's own calls to `tensorboard_logger`.

TensorBoard follows only the newest file of a folder, so it would lose the curves of a second one.
"""

import math
import re
import sys
from typing import Any

import numpy as np

from dualutils._core import validation
from dualutils._core.files import StrPath
from dualutils._core.types import Array
from dualutils.monitor import TensorBoard
from dualutils.monitor._tensorboard import _read_step, _read_values


class ScriptLogger(TensorBoard):
    """A board with the methods of `tensorboard_logger.Logger`, and its spelling of tags."""

    def __init__(self, directory: StrPath) -> None:
        super().__init__(directory)
        self._tags: dict[str, str] = {}

    def log_value(self, name: str, value: float | Array, step: int | None = None) -> None:
        self.scalar(self._tag(name), value, 0 if step is None else step)

    def log_histogram(self, name: str, value: Any, step: int | None = None) -> None:
        tag, step = self._tag(name), 0 if step is None else step
        if isinstance(value, tuple):
            self._counted_histogram(tag, value, step)
        else:
            self.histogram(tag, value, step)

    def _counted_histogram(self, tag: str, pair: tuple[Array, ...], step: int) -> None:
        from tensorboardX.summary import histogram_raw

        parts = [_read_values(part) for part in pair]
        if len(parts) != 2 or len(parts[0]) != len(parts[1]) + 1:
            raise ValueError(
                "a tuple must be (edges, counts), with one more edge than counts, got lengths "
                f"{[len(part) for part in parts]}. Pass plain values as a list"
            )
        edges, counts = parts
        middles = (edges[:-1] + edges[1:]) / 2
        totals = counts.sum(), counts @ middles, counts @ middles**2
        if self._accepts(tag):
            summary = histogram_raw("_", edges.min(), edges.max(), *totals, edges[1:], counts)
            self._write(tag, summary, _read_step(step))

    def _tag(self, name: str) -> str:
        """Runs of other characters become "_", and a number keeps apart names that then agree."""
        validation.require_type("name", name, str)
        if name not in self._tags:
            dotted = name if re.match(r"[A-Za-z0-9.]", name) else f".{name}"
            tag = stem = re.sub(r"[^\w./-]+", " ", dotted, flags=re.ASCII).strip().replace(" ", "_")
            repeats = 0
            while tag in self._tags.values():
                repeats += 1
                tag = f"{stem}/{repeats}"
            self._tags[name] = tag
        return self._tags[name]


def log_stats(logger: Any, name: str, array: Array, step: int) -> None:
    """`TensorBoard.stats`, with only the methods that the package's own logger has too."""
    values = _read_values(array)
    some = values if values.size else np.array([math.nan])
    with np.errstate(all="ignore"):
        spread = some.std(ddof=1) if some.size > 1 else math.nan
        summary = {"highest": some.max(), "lowest": some.min(), "mean": some.mean(), "std": spread}
    for statistic, value in summary.items():
        logger.log_value(f"{name}/{statistic}", value, step)
    logger.log_histogram(name, values, step)


def _package() -> Any:
    """The module that holds `tensorboard_logger`'s default logger, if the script imported it."""
    return sys.modules.get("tensorboard_logger.tensorboard_logger")


def of_the_script() -> Any:
    """The logger that `tensorboard_logger.log_value` writes to, or None."""
    return getattr(_package(), "_default_logger", None)


def share(logger: ScriptLogger) -> None:
    """Send the script's own calls to `logger`. The package has no public way to change its own."""
    if (package := _package()) is not None:
        package._default_logger = logger
