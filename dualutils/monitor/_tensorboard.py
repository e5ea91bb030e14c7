"""TensorBoard event files, written by tensorboardX, from any backend's arrays."""

import math
import os
import time
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core import validation
from dualutils._core.backends import missing_extra
from dualutils._core.dispatch import dispatch
from dualutils._core.files import StrPath
from dualutils._core.images import Layout, read_layout
from dualutils._core.types import Array
from dualutils.monitor._logger import as_directory
from dualutils.monitor._scalars import finish_reading, start_reading

_BINS = 64


class TensorBoard:
    """Writes events to `directory` on the main process, and does nothing on the others.

    Each call waits for its values. Events reach the disk within seconds, and at `close`, at the
    end of a `with` block or at exit. It needs the `tensorboard` extra.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, TensorBoard(folder) as board:
    ...     board.scalar("train/loss", 0.25, step=1)
    ...     board.stats("temperature", [0.5, 1.0, 4.0], step=1)
    """

    def __init__(self, directory: StrPath) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ModuleNotFoundError as error:
            raise missing_extra("dualutils.monitor.TensorBoard", "tensorboard", error) from error
        self._writer_type = SummaryWriter
        self._directory = as_directory(directory)
        self._was_main = du.distributed.is_main()
        self._writer: Any = None

    def scalar(self, name: str, value: float | Array, step: int | Array) -> None:
        """Record one number."""
        if self._accepts(name):
            value = finish_reading(start_reading("value", value))
            self._open().add_scalar(name, value, _read_step(step))

    def histogram(self, name: str, array: Array, step: int | Array) -> None:
        """Record the distribution of the finite elements, if there are any."""
        if self._accepts(name):
            values, step = _read_values(array), _read_step(step)
            finite = values[np.isfinite(values)]
            if finite.size:
                self._open().add_histogram(name, finite, step, bins=_bin_edges(finite))

    def images(
        self,
        name: str,
        images: Array,
        step: int | Array,
        *,
        columns: int | None = None,
        value_range: tuple[float, float] = (-1, 1),
        layout: Layout | None = None,
    ) -> None:
        """Record a batch as one grid. It is uint8, or floats in `value_range`."""
        if self._accepts(name):
            pixels = du.generative.to_uint8(images, value_range=value_range)
            layout = read_layout(pixels, layout)
            grid = du.to_numpy(du.generative.image_grid(pixels, columns, layout=layout))
            self._open().add_image(name, grid, _read_step(step), dataformats=layout[1:])

    def stats(self, name: str, array: Array, step: int | Array) -> None:
        """Record `name/highest`, `/lowest`, `/mean` and `/std` (over n - 1), and a histogram."""
        if self._accepts(name):
            values, step = _read_values(array), _read_step(step)
            summary = dict.fromkeys(["highest", "lowest", "mean", "std"], math.nan)
            with np.errstate(all="ignore"):
                if values.size > 0:
                    summary.update(highest=values.max(), lowest=values.min(), mean=values.mean())
                if values.size > 1:
                    summary.update(std=values.std(ddof=1))
            for statistic, value in summary.items():
                self.scalar(f"{name}/{statistic}", value, step)
            self.histogram(name, values, step)

    def close(self) -> None:
        """Write everything out. A later event starts another file in the same directory."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _accepts(self, name: str) -> bool:
        validation.require_type("name", name, str)
        return self._was_main and du.distributed.is_main()

    def _open(self) -> Any:
        if self._writer is None:
            # Files are named by the second, so without a suffix one could overwrite another.
            suffix = f".{time.time_ns()}.{os.getpid()}"
            self._writer = self._writer_type(
                str(self._directory), flush_secs=5, filename_suffix=suffix
            )
        return self._writer


def _read_step(step: int | Array) -> int:
    number = finish_reading(start_reading("step", step))
    if not number.is_integer():
        raise ValueError(f"step must be a whole number, got {number}")
    return int(number)


def _read_values(array: Array) -> NDArray[np.float64]:
    with du.use_backend("numpy"):
        backend, (array,) = dispatch(array=array)
    validation.require_real(backend, "array", array)
    return backend.to_numpy(array).astype(np.float64).ravel()


def _bin_edges(values: NDArray[np.float64]) -> NDArray[np.float64]:
    # NumPy refuses a range too narrow for its bins, as that of a large constant is.
    low, high = values.min(), values.max()
    margin = 0.0 if low < high else max(0.5, abs(low) * 1e-6)
    return np.unique(np.linspace(low - margin, high + margin, _BINS + 1))
