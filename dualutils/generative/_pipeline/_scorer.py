"""Bringing samples from files, arrays and iterables through an extractor."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core import validation
from dualutils._core.backends import framework_of, is_array
from dualutils._core.dispatch import dispatch
from dualutils._core.images import (
    CHANNELS,
    LAYOUTS,
    Layout,
    ValueRange,
    fitting_layouts,
    read_layout,
    read_value_range,
)
from dualutils._core.processes import failing_together
from dualutils._core.terminal import progress_bar
from dualutils._core.types import Array
from dualutils.generative import _statistics
from dualutils.generative._networks import _vision
from dualutils.generative._networks._extractors import Extractor
from dualutils.generative._networks._inception import Inception
from dualutils.generative._pipeline import _batches, _decoding, _modes
from dualutils.generative._pipeline._batches import AnyExtractor, Outputs
from dualutils.generative._pipeline._sources import Reference, Rows, Samples
from dualutils.generative._pipeline._summary import Summariser, Summary
from dualutils.generative._pixels import PixelCheck
from dualutils.generative._statistics import Statistics

# The files behind statistics whose layout nobody chose, to read again if a sampler has the other.
_unchosen: weakref.WeakKeyDictionary[Statistics, Samples] = weakref.WeakKeyDictionary()


class Scorer:
    """An extractor, and the settings by which samples reach it.

    Samples that are not images have the layout None. Only a user's own extractor takes them.
    """

    def __init__(
        self,
        extractor: AnyExtractor | None,
        *,
        batch_size: int,
        progress: bool,
        value_range: ValueRange | None = None,
        clip: bool = False,
        layout: Layout | None = None,
        collective: bool = False,
        keep_features: bool = False,
    ) -> None:
        if extractor is not None and (isinstance(extractor, type) or not callable(extractor)):
            raise TypeError(
                f"extractor must be an instance such as DINOv2(), or a function, got {extractor!r}"
            )
        if layout is not None:
            validation.choice("layout", layout, LAYOUTS)
        self._extractor, self._layout, self._keep_features = extractor, layout, keep_features
        self._built_in = extractor is None or isinstance(extractor, Extractor)
        self._value_range = None if value_range is None else read_value_range(value_range)
        self._pixels = PixelCheck(self._value_range, validation.flag("clip", clip))
        self._batch_size = validation.integer("batch_size", batch_size)
        self._progress = validation.flag("progress", progress)
        self._collective = validation.flag("collective", collective)
        self._own = (
            None if extractor is None or self._built_in else _modes.in_evaluation_mode(extractor)
        )

    @property
    def extractor(self) -> AnyExtractor:
        # Made on first use, so that a mistaken argument is reported before any download.
        if self._extractor is None:
            self._extractor = Inception()
        return self._own or self._extractor

    @property
    def protocol(self) -> str | None:
        protocol = getattr(self._extractor if self._own else self.extractor, "protocol", None)
        if protocol is not None:
            validation.require_type("extractor.protocol", protocol, str)
        return protocol

    def require_comparable(self, side: Reference) -> None:
        if isinstance(side.samples, Rows):
            self._stored_layout(side.samples)
        theirs = side.statistics.protocol if side.statistics else None
        _statistics.require_same_protocol(side.name, theirs, "the extractor", self.protocol)

    def in_layout(self, side: Reference, images: Array, layout: Layout | None) -> Reference:
        """`side`, as the extractor sees it in the layout of these `images`.

        Many extractors run on either layout, and give other features.
        """
        made = side.statistics
        if self._built_in or made is None:
            return side
        is_grey = images.shape[layout.index("C")] == 1 if layout else _is_grey(images)
        if is_grey and made in _unchosen and not isinstance(_unchosen[made], Rows):
            return Reference(side.name, None, _unchosen[made])  # Image files were read as RGB.
        if {layout, made.layout} != set(LAYOUTS):
            return side
        pixels = du.to_numpy(images)
        try:
            turned = _batches.extract_stored(self.extractor, pixels, layout, made.layout, images)[0]
        except Exception:  # So another extractor made them, such as this one's port.
            return side
        plain = _batches.extract(self.extractor, images, layout).features
        if (
            plain.shape == turned.shape
            and np.abs(plain - turned).max() <= 1e-3 * np.abs(plain).max()
        ):
            return side
        if made in _unchosen:
            return Reference(side.name, None, _unchosen[made])
        if turned.shape[1] != made.mu.size:
            return side
        raise ValueError(_statistics.other_layout(side.name, made.layout, "the samples", layout))

    def summariser(self, total: int | None = None) -> Summariser:
        return Summariser(self.protocol, total, keep_features=self._keep_features)

    def bar(self, description: str, total: int | None) -> Any:
        shown = self._progress and (not self._collective or du.distributed.is_main())
        return progress_bar(description, total, unit="image", shown=shown)

    def samples_per_round(self, batch_size: int) -> int:
        return batch_size * (du.distributed.world_size() if self._collective else 1)

    def read_batch(
        self, name: str, batch: Any, numbers: NDArray[Any]
    ) -> tuple[Array, Layout | None]:
        """A batch as the extractor takes it, with its layout."""
        if batch is None:
            raise TypeError(f"{name} must be a batch of images, got None")
        # Our own extractors take host data to an accelerator, so for them it stays on the host.
        with du.use_backend("numpy" if self._built_in else du.get_backend()):
            backend, (batch,) = dispatch(**{name: batch})
        if self._built_in and _is_grey(batch):
            batch, layout = batch[..., None], cast(Layout | None, "NHWC")
        else:
            layout = self._find_layout(name, batch, self._layout)
        if layout is None and self._value_range is None:
            return batch, None
        return self._pixels.to_uint8(backend, name, batch, numbers), layout

    def extract(self, batch: Array, layout: Layout | None, numbers: NDArray[Any]) -> Outputs:
        return _batches.without_padding(_batches.extract(self.extractor, batch, layout), numbers)

    def place(self, summary: Summary, like: Array) -> Array:
        """Kept features, where the extractor ran. Not every device has float64, so that stays."""
        features = summary.features
        assert features is not None
        if features.dtype == np.float64 or not (self._built_in or framework_of(like)):
            return features
        return _vision.onto_framework(features, like)[1]

    def summarise_side(
        self,
        side: Reference,
        like: Array = None,
        layout: Layout | None = None,
        *,
        match: Mapping[str, Statistics] | None = None,
    ) -> Summary:
        """Stored statistics stand, even if samples are stored with them and must be read."""
        sampled = like is not None
        if side.statistics is None:
            assert side.samples is not None
            return self.summarise(side.samples, like, layout, match=match, sampled=sampled)
        if side.samples is None:
            return Summary(side.statistics)
        match = {**(match or {}), side.name: side.statistics}
        summary = self.summarise(side.samples, like, layout, match=match, sampled=sampled)
        return summary._replace(statistics=side.statistics)

    def summarise(
        self,
        samples: Samples,
        like: Array = None,
        layout: Layout | None = None,
        *,
        match: Mapping[str, Statistics] | None = None,
        sampled: bool = False,
    ) -> Summary:
        """Stops at the first batch unless it has the dimension of the statistics in `match`."""
        layout, total = layout or self._layout, len(samples)
        stored: Layout | None = "NHWC"
        batch_size = self._batch_size
        if isinstance(samples, Rows):
            stored = self._stored_layout(samples, layout)
            row_bytes = math.prod(samples.shape[1:]) * samples.dtype.itemsize
            batch_size = min(batch_size, max(_decoding.GROUP_BYTES // row_bytes, 1))

        def extract(read: Any) -> Outputs:
            if not isinstance(samples, Rows):
                return _batches.extract_decoded(
                    self.extractor, read, layout or "NHWC", like, sampled
                )
            rows = read[..., None] if stored and read.ndim == 3 else read
            return _batches.extract_stored(self.extractor, rows, stored, layout, like, sampled)

        summariser = self.summariser(total)
        # Equal batches, so that JAX compiles once, and few enough rows of padding.
        batch_size = -(-total // -(-total // batch_size))
        batches = list(_batches.deal(total, batch_size, self._collective))
        reader = samples.read(batch.indices for batch in batches)
        with self.bar("Reading images", total) as bar, contextlib.closing(reader):
            for batch in batches:
                with failing_together("evaluate", self._collective):
                    names = [samples.name(i) for i in batch.counted]
                    outputs = _batches.without_padding(extract(next(reader)), names)
                    for name, other in (match or {}).items():
                        require_dim(name, other, outputs)
                    summariser.add(outputs, batch.counted)
                bar.update(min(self.samples_per_round(batch_size), total - bar.n))
        given = None if self._built_in or stored is None else layout or stored
        summary = summariser.finish(self._collective, given)
        if given and not (layout or sampled):
            _unchosen[summary.statistics] = samples
        return summary

    def summarise_batches(self, source: Any) -> Summary:
        if is_array(source) and not (_is_grey(source) and len(source) not in CHANNELS):
            self._find_layout("images", source, self._layout)
        summariser, seen, layout = self.summariser(), 0, None
        with self.bar("Reading images", len(source) if is_array(source) else None) as bar:
            for batch in self._batches_of(source):
                numbers = np.arange(seen, seen + len(batch))
                if len(numbers):
                    images, layout = self.read_batch("images", batch, numbers)
                    summariser.add(self.extract(images, layout, numbers), numbers)
                    seen += len(numbers)
                    bar.update(len(numbers))
        if seen < 2:
            raise ValueError(f"images must hold at least 2 images, got {seen}")
        return summariser.finish(layout=None if self._built_in else layout)

    def _find_layout(self, name: str, batch: Any, layout: Layout | None) -> Layout | None:
        if self._built_in or fitting_layouts(batch):
            return read_layout(batch, layout, name)
        if not batch.shape or 0 in batch.shape[1:]:
            raise ValueError(f"{name} must be a batch of samples, got shape {tuple(batch.shape)}")
        return None

    def _stored_layout(self, rows: Rows, wanted: Layout | None = None) -> Layout | None:
        layout: Layout | None = "NHWC"
        if not ((self._built_in or wanted) and _is_grey(rows) and len(rows) not in CHANNELS):
            # The `layout` setting describes other images, so here it only settles a doubt.
            doubtful = len(fitting_layouts(rows)) > 1
            layout = self._find_layout(rows.label, rows, self._layout if doubtful else None)
        # A sampler's range need not be that of stored floats, so they are never rounded.
        if rows.dtype != np.uint8 and (layout or self._value_range):
            raise ValueError(
                f"{rows.label} has dtype {rows.dtype}, but stored images must be uint8; "
                "convert floats with dualutils.generative.to_uint8"
            )
        return layout

    def _batches_of(self, source: Any) -> Iterator[Array]:
        if is_array(source):
            for start in range(0, len(source), self._batch_size):
                yield source[start : start + self._batch_size]
            return
        for number, item in enumerate(source):
            batch = item[0] if isinstance(item, (tuple, list)) and item else item
            # A later batch of 1 or 3 samples could look like one image.
            if not is_array(batch) or not batch.ndim or (not number and self._is_unbatched(batch)):
                got = f"shape {tuple(batch.shape)}" if is_array(batch) else type(batch).__name__
                raise ValueError(
                    f"images must yield batches with 4 axes, or (batch, labels) pairs, got {got}"
                )
            yield batch

    def _is_unbatched(self, item: Array) -> bool:
        """Whether this is one image, as from a dataset that was passed in place of its loader."""
        is_pixels = self._built_in or self._value_range or str(item.dtype).endswith("uint8")
        has_channels = item.shape[0] in CHANNELS or item.shape[-1] in CHANNELS
        return bool(is_pixels) and item.ndim == 3 and has_channels


def _is_grey(batch: Any) -> bool:
    """Whether the shape is `(N, H, W)`, and not that of one image with its channels last."""
    return len(batch.shape) == 3 and batch.shape[2] > 4 and batch.shape[1] > 0


def require_dim(name: str, statistics: Statistics, outputs: Outputs) -> None:
    dim = outputs.features.shape[1]
    _statistics.require_same_dim(name, statistics.mu.size, "the extractor", dim)
