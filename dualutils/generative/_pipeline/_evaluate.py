"""The calls that go all the way from images to statistics or scores."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.backends import backend_for, is_array, use_backend
from dualutils._core.files import StrPath
from dualutils._core.images import Layout, ValueRange
from dualutils._core.processes import failing_together
from dualutils._core.types import Array
from dualutils.generative import _prdc
from dualutils.generative._frechet import frechet_distance
from dualutils.generative._kernel_distance import KernelDistance, kernel_distance
from dualutils.generative._pipeline import _batches, _sources
from dualutils.generative._pipeline._batches import AnyExtractor
from dualutils.generative._pipeline._scorer import Scorer, require_dim
from dualutils.generative._pipeline._summary import Summary
from dualutils.generative._prdc import PRDC
from dualutils.generative._statistics import Statistics, StatisticsLike


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        fid: The Fréchet distance to the reference.
        inception_score: The mean over ten splits. None if the extractor gives no probabilities.
        inception_score_std: The splits' standard deviation, over n, or None likewise.
        protocol: The extractor's label, if it has one. Only equal protocols are comparable.
    """

    fid: float
    inception_score: float | None
    inception_score_std: float | None
    protocol: str | None

    @property
    def kid(self) -> KernelDistance | None:
        """The result of `kernel_distance`, or None without `kid=True`."""
        return None

    @property
    def prdc(self) -> PRDC | None:
        """The result of `prdc`, or None without `prdc=True`."""
        return None


# A class of its own, so that `asdict` and `astuple` of a plain result keep their four items.
@dataclass(frozen=True)
class FullEvaluation(Evaluation):
    """The result of `evaluate` when KID or PRDC is asked for."""

    kid: KernelDistance | None = None
    prdc: PRDC | None = None


@dataclass(frozen=True)
class PairScores:
    """Which scores over pairs of features are wanted. It is true if any is."""

    kid: bool
    prdc: bool
    k: int

    def __bool__(self) -> bool:
        return self.kid or self.prdc

    def require_enough(self, name: str, count: int) -> None:
        if self.prdc and count <= self.k:
            raise ValueError(f"PRDC needs more than k={self.k} samples, but {name} has {count}")


def statistics(
    images: StrPath | Iterable[Array],
    *,
    extractor: AnyExtractor | None = None,
    value_range: ValueRange | None = None,
    layout: Layout | None = None,
    batch_size: int = 50,
    like: Array = None,
    progress: bool = True,
    clip: bool = False,
) -> Statistics:
    """The mean and covariance of a set of images' features, in bounded memory.

    Args:
        images: A folder or a zip of image files; a `.npy` or `.npz` file of uint8 images; an
            `(N, C, H, W)` or `(N, H, W, C)` array; or an iterable of such batches, or of
            `(batch, labels)` pairs. With an `extractor` of your own, samples may also have any
            other shape `(N, ...)`, and then reach it as they are.
        extractor: Maps a uint8 batch to `(N, dim)` features. By default `Inception()`. Any
            torch or NNX network that it uses is in evaluation mode during its calls.
        value_range: The `(low, high)` of float pixels, which are rounded to uint8.
        layout: "NCHW" or "NHWC". For batches it is needed only where both fit. Images from a path
            reach your own extractor in this layout; without it, as NHWC or as an array was saved,
            and `evaluate` reads them again if its samples have the other. Image files come as RGB.
        batch_size: How many images of a path or an array to run at a time.
        like: An array on the backend and device where images from a path are to run.
        progress: Whether to show a progress bar.
        clip: Clip pixels that lie far outside `value_range`, which is otherwise an error.

    Returns:
        The statistics, with the sample count and the extractor's protocol.

    Raises:
        ValueError: If there are fewer than 2 images, a file cannot be read, an archive expands
            past its limits, or pixels or features are not finite.

    Examples:
        >>> batches = (np.full((2, 3, 8, 8), level, np.uint8) for level in (10, 20))
        >>> statistics(batches, extractor=lambda x: x[:, :1, 0, 0], progress=False).mu
        array([15.])
    """
    if like is not None:
        backend_for(like)
    scorer = Scorer(
        extractor,
        batch_size=batch_size,
        progress=progress,
        value_range=value_range,
        clip=clip,
        layout=layout,
    )
    if isinstance(images, (str, os.PathLike)):
        samples = _sources.open_samples("images", images)
        return scorer.summarise(samples, like).statistics
    if not (is_array(images) or isinstance(images, Iterable)):
        raise TypeError(
            f"images must be a folder, an array or batches, got {type(images).__name__}"
        )
    return scorer.summarise_batches(images).statistics


def evaluate(
    sample: Callable[[NDArray[np.int64], int], Array],
    reference: StatisticsLike | StrPath | Array,
    *,
    num_samples: int = 50_000,
    batch_size: int = 50,
    extractor: AnyExtractor | None = None,
    value_range: ValueRange | None = None,
    seed: int = 0,
    collective: bool = False,
    layout: Layout | None = None,
    progress: bool = True,
    clip: bool = False,
    kid: bool = False,
    prdc: bool = False,
    prdc_k: int = 5,
) -> Evaluation:
    """The FID and Inception Score of a generator, and if asked its KID and PRDC, in one pass.

    Args:
        sample: `sample(indices, seed)` returns an image for each of `batch_size` sample numbers,
            as `(N, C, H, W)` or `(N, H, W, C)`: uint8, or floats in `value_range`. Each batch has
            its own seed. The last is padded with numbers that start again from 0, and those
            images are dropped. With an `extractor` of your own, samples may also have any other
            shape `(N, ...)`, and then reach it as they are.
        reference: `Statistics`, a `(mu, sigma)` pair or their file; or the real samples, as a
            folder, a zip of images, a `.npy` or `.npz` file, or an array. Images in an array
            must be uint8. Your own extractor gets them with the samples' layout and channels.
        num_samples: How many samples to score.
        batch_size: How many to ask for, and to run, at a time.
        extractor: Maps a uint8 batch to `(N, dim)` features, or to those and `(N, classes)`
            probabilities. By default `Inception()`. Any torch or NNX network that it uses is in
            evaluation mode during its calls.
        value_range: The `(low, high)` of float samples, which are rounded to uint8.
        seed: Decides the batches' seeds.
        collective: If true, every process must call this. The batches are dealt among them, each
            calls `sample` equally often, and all get the result that one process would.
        layout: "NCHW" or "NHWC", needed only where both fit the samples' shape.
        progress: Whether to show progress bars.
        clip: Clip pixels that lie far outside `value_range`, which is otherwise an error.
        kid: Also compute `kernel_distance`, with its defaults. Like `prdc`, it needs the real
            samples as `reference`, and keeps the features of both sets in memory.
        prdc: Also compute precision, recall, density and coverage.
        prdc_k: The neighbour that sets the radius of PRDC's balls.

    Returns:
        The scores. Their `kid` and `prdc` are None unless asked for.

    Raises:
        ValueError: If the reference cannot be read or does not suit the extractor or the scores,
            or if samples or features are not finite.

    Examples:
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
    flags = validation.flag("kid", kid), validation.flag("prdc", prdc)
    wanted = PairScores(*flags, validation.integer("prdc_k", prdc_k))
    wanted.require_enough("num_samples", num_samples)
    scorer = Scorer(
        extractor,
        batch_size=batch_size,
        progress=progress,
        value_range=value_range,
        clip=clip,
        layout=layout,
        collective=collective,
        keep_features=bool(wanted),
    )
    with failing_together("evaluate", collective) as meeting:
        meeting.layout["the choice of KID and PRDC"] = str(wanted)
        target = open_side(reference, wanted)
        scorer.require_comparable(target)

    summariser, real = scorer.summariser(num_samples), None
    with scorer.bar("Sampling", num_samples) as bar:
        for batch in _batches.deal(num_samples, batch_size, collective):
            with failing_together("evaluate", collective) as meeting:
                result = sample(batch.indices, _batch_seed(seed, batch.number))
                images, found = scorer.read_batch("the result of sample", result, batch.counted)
                if len(images) != batch_size:
                    raise ValueError(
                        f"sample must return one image per index, {batch_size}, got {len(images)}: "
                        f"shape {tuple(images.shape)}"
                    )
                outputs = scorer.extract(images, found, batch.counted)
                summariser.add(outputs, batch.counted)
                meeting.layout["the number of features"] = str(outputs.features.shape[1])
                if real is None:
                    target = scorer.in_layout(target, images, found)
                    meeting.layout["reading the reference"] = str(target.statistics is None)
            # Only now is it known where, and in what layout, the extractor takes its images.
            real = real or scorer.summarise_side(target, images, found)
            require_dim(target.name, real.statistics, outputs)
            bar.update(min(scorer.samples_per_round(batch_size), num_samples - bar.n))
    assert real is not None
    return compare(summariser.finish(collective), real, wanted, scorer, images)


def _batch_seed(seed: int, number: int) -> int:
    """Distinct for the batches of a run, unrelated between runs, and small enough for any RNG."""
    return (int(np.random.SeedSequence(seed).generate_state(1)[0]) + number) % 2**31


def open_side(side: Any, wanted: PairScores) -> _sources.Reference:
    opened = _sources.open_reference(side, need_samples=bool(wanted))
    if opened.samples is not None:
        wanted.require_enough(opened.name, len(opened.samples))
    return opened


def compare(
    fake: Summary, real: Summary, wanted: PairScores, scorer: Scorer | None, like: Array = None
) -> Evaluation:
    """Only the scores over pairs need the `scorer` that made the summaries."""
    mean, std = fake.score or (None, None)
    # The reference goes first: it is the likelier to have a Cholesky factor.
    scores = frechet_distance(real.statistics, fake.statistics), mean, std, fake.statistics.protocol
    if not wanted:
        return Evaluation(*scores)
    assert scorer is not None
    sets = scorer.place(real, like), scorer.place(fake, like)
    # Features that stay on the host must not follow the default backend into float32.
    with use_backend("numpy"):
        kid = kernel_distance(*sets) if wanted.kid else None
        return FullEvaluation(*scores, kid, _prdc.prdc(*sets, wanted.k) if wanted.prdc else None)
