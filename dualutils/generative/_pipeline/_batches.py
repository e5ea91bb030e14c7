"""Dealing numbered samples to processes, and running any extractor on a batch of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core.backends import backend_for, backend_of
from dualutils._core.images import Layout, channels_last, fitting_layouts
from dualutils._core.types import Array
from dualutils.generative._inception_score import read_probabilities
from dualutils.generative._networks._extractors import Extractor
from dualutils.generative._statistics import host_floats

AnyExtractor: TypeAlias = Callable[[Array], Any]


class Batch(NamedTuple):
    number: int
    indices: NDArray[np.int64]  # Always a full batch: the padding starts again from sample 0.
    counted: NDArray[np.int64]  # The leading indices that are not padding.


class Outputs(NamedTuple):
    """An extractor's results on the host, in float32 unless they need float64."""

    features: NDArray[Any]
    probabilities: NDArray[Any] | None


def deal(total: int, batch_size: int, collective: bool) -> Iterator[Batch]:
    """This process's batches. A batch holds the same samples however many processes there are."""
    rank, size = (du.distributed.rank(), du.distributed.world_size()) if collective else (0, 1)
    rounds = -(-total // (batch_size * size))
    for number in range(rank, rounds * size, size):
        positions = np.arange(number * batch_size, (number + 1) * batch_size, dtype=np.int64)
        yield Batch(number, positions % total, positions[positions < total])


def extract(
    extractor: AnyExtractor, images: Array, layout: Layout | None, like: Array = None
) -> Outputs:
    """The outputs for a batch of uint8 images, or without a layout for samples of any kind."""
    if isinstance(extractor, Extractor):
        assert layout is not None
        batch = channels_last(backend_of(images), images, layout)
        return _read_outputs(extractor._extract([batch], like), len(images))
    return _read_outputs(extractor(images), len(images))


def extract_stored(
    extractor: AnyExtractor,
    batch: NDArray[Any],
    stored: Layout | None,
    wanted: Layout | None,
    like: Array,
    sampled: bool = False,
) -> Outputs:
    """The outputs for a host batch. A callable gets it in the `wanted` layout, placed as `like`.

    If `like` is a `sampled` batch, it also gets that one's channels.
    """
    if isinstance(extractor, Extractor):
        return extract(extractor, batch, stored, like)
    if sampled:
        batch = _in_form_of(like, wanted, batch, stored)
    if stored and wanted and stored != wanted and batch.ndim == 4:
        axes = (0, 3, 1, 2) if wanted == "NCHW" else (0, 2, 3, 1)
        batch = np.ascontiguousarray(batch.transpose(axes))
    placed = du.asarray(batch, backend=(backend := backend_for(like).name), like=like)
    try:
        return extract(extractor, placed, None)
    except Exception as error:
        if not sampled:
            error.add_note(
                f"The extractor was given a {backend} array of {batch.dtype}, shape {batch.shape}. "
                "statistics takes like= for another framework or device, such as "
                'like=torch.empty(0), and layout="NCHW" or "NHWC".'
            )
        raise


def _in_form_of(
    samples: Array, layout: Layout | None, batch: NDArray[Any], stored: Layout | None
) -> NDArray[Any]:
    """A reference's batch with the samples' channels. Another form gives other features."""
    kinds = {
        "uint8" if str(x.dtype).endswith("uint8") else backend_of(x).kind(x)
        for x in (samples, batch)
    }
    if kinds == {"uint8", "float"}:
        raise ValueError(
            f"the samples are {samples.dtype} but the reference is {batch.dtype}. For pixels, pass "
            "the samples' value_range and a uint8 reference; otherwise give both one dtype"
        )
    are_images = bool(fitting_layouts(samples))
    if stored is None and not are_images:
        return batch
    if stored is None or not (are_images or samples.ndim == 3):
        raise ValueError(
            f"the samples have shape {tuple(samples.shape)} but the reference {batch.shape}, and "
            "only one of those is images with 1 or 3 channels; give both the same form"
        )
    axis = stored.index("C")
    channels = samples.shape[layout.index("C")] if are_images and layout else 1
    if batch.shape[axis] != channels:
        grey = batch.take([0], axis)
        if (batch != grey).any():
            raise ValueError(
                "the samples are grey but the reference has colour; convert the reference to "
                "grey, or repeat the samples' channel 3 times"
            )
        batch = grey.repeat(channels, axis)
    return batch if are_images else batch.squeeze(axis)


def extract_decoded(
    extractor: AnyExtractor,
    groups: Iterable[list[NDArray[np.uint8]]],
    layout: Layout,
    like: Array,
    sampled: bool,
) -> Outputs:
    """The outputs for host HWC images of any sizes. A callable gets them as in `extract_stored`."""
    positions: list[int] = []

    def batches() -> Iterator[NDArray[np.uint8]]:
        for images in groups:
            by_size, start = defaultdict(list), len(positions)
            for i in range(len(images)):
                by_size[images[i].shape].append(i)
            for alike in by_size.values():
                positions.extend(start + i for i in alike)
                yield np.stack([images[i] for i in alike])
            images.clear()  # Before the next group is decoded.

    if isinstance(extractor, Extractor):
        parts = [_read_outputs(extractor._extract(batches(), like), len(positions))]
    else:
        parts = [
            extract_stored(extractor, batch, "NHWC", layout, like, sampled) for batch in batches()
        ]
    if len(widths := {part.features.shape[1] for part in parts}) > 1:
        raise ValueError(
            f"extractor gave {sorted(widths)} features for images of different sizes; "
            "it must resize them"
        )
    order = np.argsort(positions)
    features = np.concatenate([part.features for part in parts])[order]
    probabilities = [part.probabilities for part in parts if part.probabilities is not None]
    return Outputs(features, np.concatenate(probabilities)[order] if probabilities else None)


def _read_outputs(result: Any, count: int) -> Outputs:
    results = result if isinstance(result, (tuple, list)) else (result,)
    if len(results) not in (1, 2):
        raise TypeError(
            f"extractor must return features or (features, probabilities), got {len(results)} items"
        )
    arrays = [host_floats("the extractor's result", x) for x in results if x is not None]
    if not arrays or any(x.ndim != 2 or len(x) != count for x in arrays):
        raise ValueError(
            f"extractor must return a row for each of {count} images, shape ({count}, features), "
            f"got {', '.join(str(x.shape) for x in arrays) or None}"
        )
    return Outputs(arrays[0], arrays[1] if len(arrays) == 2 else None)


def without_padding(outputs: Outputs, names: Sequence[Any] | NDArray[Any]) -> Outputs:
    """The leading rows, checked. `names` has one entry for each, for errors."""
    features, probabilities = outputs.features[: len(names)], outputs.probabilities
    finite = np.isfinite(features).all(axis=1)
    if not finite.all():
        raise ValueError(
            f"extractor gave NaN or infinite features for sample {names[int(finite.argmin())]}"
        )
    if probabilities is not None:
        probabilities = read_probabilities(
            "the extractor's probabilities", probabilities[: len(names)]
        )
    return Outputs(features, probabilities)
