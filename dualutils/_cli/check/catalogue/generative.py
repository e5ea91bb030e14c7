"""The cases for `du.generative`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import dualutils as du
from dualutils._cli.check import inception
from dualutils._cli.check.case import Case, Inputs, Step, as_precise_as
from dualutils._core.types import Array, Tree


def cases(data: Inputs) -> Iterator[Case]:
    generative = du.generative

    def statistics(features: Array) -> Any:
        moments = generative.Moments(features.shape[1])
        state = as_precise_as(features, moments.init(like=features))
        return moments.compute(moments.update(moments.update(state, features), features))

    def moments(features: Array) -> Tree:
        found = statistics(features)
        return found.mu.tolist(), found.sigma.tolist()

    def frechet_distance(real: Array, fake: Array) -> float:
        return generative.frechet_distance(statistics(real), statistics(fake))

    def evaluate(images: Array) -> float:
        settings: dict[str, Any] = {"extractor": lambda x: x[:, :, 0, 0], "progress": False}
        real = generative.statistics([images], value_range=(-1, 1), **settings)
        settings |= {"num_samples": 12, "batch_size": len(images), "value_range": (-1, 1)}
        return generative.evaluate(lambda _indices, _seed: -images, real, **settings).fid

    # Each pixel lies well within its level, so that no rounding can move it to the next.
    images = ((data.below(280, 8, 3, 4, 4) - 139.5) / 127.5).astype(np.float32)
    real, fake = data.normal(64, 16), 0.25 + data.normal(64, 16)
    probabilities = data.between(0, 1, 40, 5)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    yield Step("generative.to_uint8", generative.to_uint8, (images,))
    yield Case("generative.image_grid", generative.image_grid, (images,))
    yield Case("generative.Moments", moments, (100 + real,))
    streaming = generative.Moments(real.shape[1])

    def update(state: Any, features: Array, mask: Array) -> Tree:
        return streaming.update(streaming.update(state, features, mask=mask), features)

    yield Step("generative.Moments.update", update, (real, data.mask(64)), init=streaming.init)
    yield Case("generative.frechet_distance", frechet_distance, (real, fake))
    yield Case("generative.inception_score", generative.inception_score, (probabilities, 4))
    kernel_distance = partial(generative.kernel_distance, subsets=3, subset_size=32)
    yield Case("generative.kernel_distance", kernel_distance, (real, fake))
    yield Case("generative.prdc", generative.prdc, (real, fake))
    yield Case("generative.evaluate", evaluate, (images,))
    yield inception.case(data.below(256, 1, 32, 32, 3).astype(np.uint8))
