"""Bringing images from folders, arrays and iterables through an extractor."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core import validation
from dualutils._core.backends import is_array
from dualutils._core.dispatch import dispatch
from dualutils._core.images import (
    LAYOUTS,
    Layout,
    ValueRange,
    read_layout,
    read_value_range,
)
from dualutils._core.processes import failing_together
from dualutils._core.terminal import progress_bar
from dualutils._core.types import Array
from dualutils.generative import _statistics
from dualutils.generative._networks._extractors import Extractor
from dualutils.generative._networks._inception import Inception
from dualutils.generative._pipeline import _batches, _folders
from dualutils.generative._pipeline._batches import AnyExtractor, Outputs
from dualutils.generative._pipeline._summary import Summariser, Summary
from dualutils.generative._pixels import checked_uint8
from dualutils.generative._statistics import Statistics


class Scorer:
    """An extractor, and the settings by which images reach it."""

    def __init__(
        self,
        extractor: AnyExtractor | None,
        *,
        batch_size: int,
        progress: bool,
        value_range: ValueRange | None = None,
        layout: Layout | None = None,
        collective: bool = False,
    ) -> None:
        if extractor is not None and (isinstance(extractor, type) or not callable(extractor)):
            raise TypeError(
                f"extractor must be an instance such as DINOv2(), or a function, got {extractor!r}"
            )
        if layout is not None:
            validation.choice("layout", layout, LAYOUTS)
        self._extractor, self._layout = extractor, layout
        self._value_range = None if value_range is None else read_value_range(value_range)
        self._batch_size = validation.integer("batch_size", batch_size)
        self._progress = validation.flag("progress", progress)
        self._collective = validation.flag("collective", collective)

    @property
    def extractor(self) -> AnyExtractor:
        # Made on first use, so that a mistaken argument is reported before any download.
        if self._extractor is None:
            self._extractor = Inception()
        return self._extractor

    @property
    def protocol(self) -> str | None:
        protocol = getattr(self.extractor, "protocol", None)
        if protocol is not None:
            validation.require_type("extractor.protocol", protocol, str)
        return protocol

    def require_protocol(self, name: str, reference: Statistics | list[Path]) -> None:
        theirs = reference.protocol if isinstance(reference, Statistics) else None
        _statistics.require_same_protocol(name, theirs, "the extractor", self.protocol)

    def bar(self, description: str, total: int | None) -> Any:
        shown = self._progress and (not self._collective or du.distributed.is_main())
        return progress_bar(description, total, unit="image", shown=shown)

    def samples_per_round(self, batch_size: int) -> int:
        return batch_size * (du.distributed.world_size() if self._collective else 1)

    def read_images(self, name: str, images: Any, numbers: NDArray[Any]) -> tuple[Array, Layout]:
        """A batch as uint8, with its layout."""
        if images is None:
            raise TypeError(f"{name} must be a batch of images, got None")
        # Our own extractors take host data to an accelerator, so for them it stays on the host.
        default = "numpy" if isinstance(self.extractor, Extractor) else du.get_backend()
        with du.use_backend(default):
            backend, (images,) = dispatch(**{name: images})
        layout = read_layout(images, self._layout, name)
        return checked_uint8(backend, name, images, self._value_range, numbers), layout

    def extract(self, images: Array, layout: Layout, numbers: NDArray[Any]) -> Outputs:
        return _batches.without_padding(_batches.extract(self.extractor, images, layout), numbers)

    def summarise_folder(
        self,
        files: Sequence[Path],
        like: Array = None,
        layout: Layout | None = None,
        *,
        match: Mapping[str, Statistics] | None = None,
    ) -> Summary:
        """Stops at the first batch unless it has the dimension of the statistics in `match`."""
        layout = layout or self._layout or "NHWC"
        summariser = Summariser(self.protocol, len(files))
        # Equal batches, so that JAX compiles once, and few enough rows of padding.
        batch_size = -(-len(files) // -(-len(files) // self._batch_size))
        with self.bar("Reading images", len(files)) as bar:
            for batch in _batches.deal(len(files), batch_size, self._collective):
                paths = [files[i] for i in batch.indices]
                with failing_together("evaluate", self._collective):
                    images = _folders.read_images(paths)
                    outputs = _batches.extract_decoded(self.extractor, images, layout, like)
                    outputs = _batches.without_padding(outputs, paths[: len(batch.counted)])
                    for name, other in (match or {}).items():
                        require_dim(name, other, outputs)
                    summariser.add(outputs, batch.counted)
                bar.update(min(self.samples_per_round(batch_size), len(files) - bar.n))
        return summariser.finish(self._collective)

    def summarise_batches(self, source: Any) -> Summary:
        summariser, seen = Summariser(self.protocol), 0
        with self.bar("Reading images", len(source) if is_array(source) else None) as bar:
            for batch in self._batches_of(source):
                numbers = np.arange(seen, seen + len(batch))
                if len(numbers):
                    images, layout = self.read_images("images", batch, numbers)
                    summariser.add(self.extract(images, layout, numbers), numbers)
                    seen += len(numbers)
                    bar.update(len(numbers))
        if seen < 2:
            raise ValueError(f"images must hold at least 2 images, got {seen}")
        return summariser.finish()

    def _batches_of(self, source: Any) -> Iterator[Array]:
        if is_array(source):
            for start in range(0, len(source), self._batch_size):
                yield source[start : start + self._batch_size]
            return
        for item in source:
            batch = item[0] if isinstance(item, (tuple, list)) and item else item
            if not is_array(batch) or batch.ndim != 4:
                got = f"shape {tuple(batch.shape)}" if is_array(batch) else type(batch).__name__
                raise ValueError(
                    f"images must yield batches with 4 axes, or (batch, labels) pairs, got {got}"
                )
            yield batch


def require_dim(name: str, statistics: Statistics, outputs: Outputs) -> None:
    dim = outputs.features.shape[1]
    _statistics.require_same_dim(name, statistics.mu.size, "the extractor", dim)
