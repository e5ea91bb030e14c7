"""TensorBoard event files, encoded by tensorboardX, from any backend's arrays."""

import math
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
from dualutils.monitor._events import EventFile
from dualutils.monitor._logger import as_directory
from dualutils.monitor._scalars import finish_reading, start_reading

_BINS = 64


class TensorBoard:
    """Writes events to `directory` on the main process, and does nothing on the others.

    Each call waits for its values and writes its event at once, so a killed process loses none.
    If the disk is full, events are dropped with a warning. It needs the `tensorboard` extra.

    Args:
        directory: The run's folder, which is made at the first event.
        resume_from: The step of the checkpoint that the run continues from. Once there is a new
            event, TensorBoard hides the older ones of any later step.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, TensorBoard(folder) as board:
    ...     board.scalar("train/loss", 0.25, step=1)
    ...     board.stats("temperature", [0.5, 1.0, 4.0], step=1)
    """

    # There is no file before the first event or after `close`, so a board can then be pickled.
    _events: EventFile | None = None
    _first_new_step: int | None = None

    def __init__(self, directory: StrPath, *, resume_from: int | None = None) -> None:
        _encoders()
        self._directory = as_directory(directory)
        self._was_main = du.distributed.is_main()
        if resume_from is not None:
            self._first_new_step = _read_step(resume_from, "resume_from") + 1

    def scalar(self, name: str, value: float | Array, step: int | Array) -> None:
        """Record one number.

        Args:
            name: The curve's tag, which is kept as it is. Slashes group tags.
            value: A number, or any backend's array of one element.
            step: The position on the x axis, a whole number or such an array.
        """
        if self._accepts(name):
            value = finish_reading(start_reading("value", value))
            self._write(name, _encoders().scalar("_", value), _read_step(step))

    def histogram(self, name: str, array: Array, step: int | Array) -> None:
        """Record the distribution of the finite elements, if there are any.

        Args:
            name: The tag.
            array: Real numbers, of any shape.
            step: The step.
        """
        if self._accepts(name):
            values, step = _read_values(array), _read_step(step)
            finite = values[np.isfinite(values)]
            if finite.size:
                self._write(name, _encoders().histogram("_", finite, _bin_edges(finite)), step)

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
        """Record a batch of images as one grid.

        Args:
            name: The tag.
            images: `(N, C, H, W)` or `(N, H, W, C)`; uint8, or floats in `value_range`.
            step: The step.
            columns: Images in a row of the grid, as in `generative.image_grid`.
            value_range: The floats that stand for black and white.
            layout: "NCHW" or "NHWC", where the shape does not tell.
        """
        if self._accepts(name):
            pixels = du.generative.to_uint8(images, value_range=value_range)
            layout = read_layout(pixels, layout)
            grid = du.to_numpy(du.generative.image_grid(pixels, columns, layout=layout))
            self._write(
                name, _encoders().image("_", grid, dataformats=layout[1:]), _read_step(step)
            )

    def stats(self, name: str, array: Array, step: int | Array) -> None:
        """Record `name/highest`, `/lowest`, `/mean` and `/std` (over n - 1), and a histogram.

        Args:
            name: The histogram's tag, and the start of the others.
            array: Real numbers, of any shape.
            step: The step.
        """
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

    def flush(self) -> None:
        """Wait until every event is on the disk itself, as it otherwise is within seconds."""
        if self._events is not None:
            self._events.flush()

    def close(self) -> None:
        """Flush and close the file. A later event starts another in the same directory."""
        if self._events is not None:
            self._events.close()
            self._events = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _accepts(self, name: str) -> bool:
        validation.require_type("name", name, str)
        return self._was_main and du.distributed.is_main()

    def _write(self, name: str, summary: Any, step: int) -> None:
        # The encoders would turn "acc@1" into "acc_1", and so join two curves.
        summary.value[0].tag = name.encode(errors="backslashreplace").decode()
        if self._events is None:
            self._events = EventFile(self._directory)
        if self._events.write(step, summary, self._first_new_step):
            self._first_new_step = None


def _encoders() -> Any:
    try:
        from tensorboardX import summary
    except ModuleNotFoundError as error:
        raise missing_extra("dualutils.monitor.TensorBoard", "tensorboard", error) from error
    return summary


def _read_step(step: int | Array, name: str = "step") -> int:
    number = finish_reading(start_reading(name, step))
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number, got {number}")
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
