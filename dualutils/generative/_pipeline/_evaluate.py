"""The calls that go all the way from images to statistics or scores."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.backends import backend_for, is_array
from dualutils._core.files import StrPath, as_path
from dualutils._core.images import (
    Layout,
    ValueRange,
    read_layout,
)
from dualutils._core.processes import failing_together
from dualutils._core.types import Array
from dualutils.generative import _statistics
from dualutils.generative._frechet import frechet_distance
from dualutils.generative._pipeline import _batches, _folders
from dualutils.generative._pipeline._batches import AnyExtractor
from dualutils.generative._pipeline._scorer import Scorer, require_dim
from dualutils.generative._pipeline._summary import Summariser, Summary
from dualutils.generative._statistics import Statistics, StatisticsLike


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. The scores are None if the extractor gives no probabilities."""

    fid: float
    inception_score: float | None
    inception_score_std: float | None
    protocol: str | None


def statistics(
    images: StrPath | Iterable[Array],
    *,
    extractor: AnyExtractor | None = None,
    value_range: ValueRange | None = None,
    layout: Layout | None = None,
    batch_size: int = 50,
    like: Array = None,
    progress: bool = True,
) -> Statistics:
    """The feature statistics of a folder, an array of images, or an iterable of batches.

    Batches are uint8, or floats in `value_range`; of `(images, labels)` pairs the images are used.
    A folder or array is read `batch_size` at a time, and a folder's images are run beside `like`.
    `extractor` is by default `Inception()`.

    >>> batches = (np.full((2, 3, 8, 8), level, np.uint8) for level in (10, 20))
    >>> statistics(batches, extractor=lambda x: x[:, :1, 0, 0], progress=False).mu
    array([15.])
    """
    if like is not None:
        backend_for(like)
    scorer = Scorer(
        extractor, batch_size=batch_size, progress=progress, value_range=value_range, layout=layout
    )
    if isinstance(images, (str, os.PathLike)):
        return scorer.summarise_folder(_folders.list_images(images), like).statistics
    if is_array(images):
        read_layout(images, layout)
    elif not isinstance(images, Iterable):
        raise TypeError(
            f"images must be a folder, an array or batches, got {type(images).__name__}"
        )
    return scorer.summarise_batches(images).statistics


def evaluate(
    sample: Callable[[NDArray[np.int64], int], Array],
    reference: StatisticsLike | StrPath,
    *,
    num_samples: int = 50_000,
    batch_size: int = 50,
    extractor: AnyExtractor | None = None,
    value_range: ValueRange | None = None,
    seed: int = 0,
    collective: bool = False,
    layout: Layout | None = None,
    progress: bool = True,
) -> Evaluation:
    """The FID and Inception Score of a generator, a batch at a time.

    `sample(indices, seed)` returns an image for each of `batch_size` sample numbers: uint8, or
    floats in `value_range`. Each batch has its own seed. The last one is padded with numbers that
    start again from 0, and those images are dropped. `reference` is statistics, their file, or a
    folder of images. `extractor` is by default `Inception()`.

    With `collective=True` every process must call this. The batches are dealt among them, each
    calls `sample` equally often, and all get the result that one process would.

    >>> def sample(indices, seed):
    ...     return np.full((len(indices), 3, 8, 8), 13, np.uint8)
    >>> settings = dict(num_samples=7, extractor=lambda x: x[:, :1, 0, 0], progress=False)
    >>> evaluate(sample, ([10.0], [[0.0]]), **settings).fid
    9.0
    """
    if not callable(sample):
        raise TypeError(
            f"sample must be a function of (indices, seed), got {type(sample).__name__}"
        )
    num_samples = validation.integer("num_samples", num_samples, 2)
    seed = validation.integer("seed", seed, 0)
    scorer = Scorer(
        extractor,
        batch_size=batch_size,
        progress=progress,
        value_range=value_range,
        layout=layout,
        collective=collective,
    )
    name = str(reference) if isinstance(reference, (str, os.PathLike)) else "reference"
    with failing_together("evaluate", collective):
        target = open_reference(reference)
        scorer.require_protocol(name, target)

    summariser = Summariser(scorer.protocol, num_samples)
    with scorer.bar("Sampling", num_samples) as bar:
        for batch in _batches.deal(num_samples, batch_size, collective):
            with failing_together("evaluate", collective) as meeting:
                result = sample(batch.indices, _batch_seed(seed, batch.number))
                images, found = scorer.read_images("the result of sample", result, batch.counted)
                if len(images) != batch_size:
                    raise ValueError(
                        f"sample must return one image per index, {batch_size}, got {len(images)}"
                    )
                outputs = scorer.extract(images, found, batch.counted)
                summariser.add(outputs, batch.counted)
                meeting.layout["the number of features"] = str(outputs.features.shape[1])
            if not isinstance(target, Statistics):
                # Only now is it known where, and in what layout, the extractor takes its images.
                target = scorer.summarise_folder(target, images, found).statistics
            require_dim(name, target, outputs)
            bar.update(min(scorer.samples_per_round(batch_size), num_samples - bar.n))
    assert isinstance(target, Statistics)
    return compare(summariser.finish(collective), target)


def _batch_seed(seed: int, number: int) -> int:
    """Distinct for the batches of a run, unrelated between runs, and small enough for any RNG."""
    return (int(np.random.SeedSequence(seed).generate_state(1)[0]) + number) % 2**31


def open_reference(reference: StatisticsLike | StrPath) -> Statistics | list[Path]:
    """Statistics, or the files of a folder that has yet to be read."""
    if not isinstance(reference, (str, os.PathLike)):
        return _statistics.read_statistics("reference", reference)
    path = as_path("reference", reference)
    if path.is_dir():
        return _folders.list_images(path)
    if not path.exists():
        raise FileNotFoundError(f"there is no statistics file or folder {reference}")
    return _statistics.load_statistics(reference)


def compare(summary: Summary, reference: Statistics) -> Evaluation:
    mean, std = summary.score or (None, None)
    # The reference goes first: it is the likelier to have a Cholesky factor.
    fid = frechet_distance(reference, summary.statistics)
    return Evaluation(fid, mean, std, summary.statistics.protocol)
