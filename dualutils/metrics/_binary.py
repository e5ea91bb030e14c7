"""Metrics for two classes, where label 0 is negative (real) and any other is positive (fake)."""

import math
from typing import Any, Generic, NamedTuple, cast

from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData


class RealFakeResult(NamedTuple, Generic[ArrayT]):
    """The result of `real_fake_accuracy`. The accuracy of an absent class is NaN."""

    overall: ArrayT
    real: ArrayT
    fake: ArrayT
    real_count: ArrayT
    fake_count: ArrayT


def real_fake_accuracy(
    logits: ArrayT | HostData, labels: Array, *, mask: Array = None
) -> RealFakeResult[ArrayT]:
    """Accuracy overall and on each class, where class 0 is real and all others are fake.

    A sample is predicted fake when `softmax(logits)[0] <= 0.5`, and is wrong when that is NaN.

    >>> result = real_fake_accuracy([[2.0, 0.0], [1.0, 0.0], [0.0, 3.0]], [0, 1, 1])
    >>> float(result.real), float(result.fake), int(result.fake_count)
    (1.0, 0.5, 2)
    """
    backend, _, logits, labels, mask = read_batch(None, logits, labels, mask)
    return _real_fake(backend, logits, labels, mask)


@formula()
def _real_fake(backend: Backend, logits: Array, labels: Array, mask: Array) -> RealFakeResult:
    counts = count_hits(backend, logits, labels, mask)
    accuracy = numerics.fraction(backend, counts[:3], counts[3:])
    return RealFakeResult(accuracy[0], accuracy[1], accuracy[2], counts[4], counts[5])


def read_batch(
    state: Any, logits: Array, labels: Array, mask: Array
) -> tuple[Backend, Any, Array, Array, Array]:
    backend, (logits, labels, mask, state) = dispatch(
        logits=logits, labels=labels, mask=mask, state=state
    )
    shape = validation.sample_shape(backend, logits, min_classes=2)
    validation.require_real(backend, "labels", labels)
    labels = validation.per_sample("labels", labels, shape)
    return backend, state, logits, labels, validation.sample_mask(backend, mask, shape)


def count_hits(backend: Backend, logits: Array, labels: Array, mask: Array) -> Array:
    """The correct samples among all, the real and the fake; then the sizes of those three."""
    xp = backend.xp
    logits = backend.widen(backend.stop_gradient(logits))
    odds = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
    # Both comparisons are false for NaN, so such a sample is wrong whatever its label.
    for_real, for_fake = odds[..., 0], xp.sum(odds[..., 1:], axis=-1)
    everyone = numerics.mask_or_ones(backend, labels, mask)
    real, fake = everyone & (labels == 0), everyone & (labels != 0)
    real_hit, fake_hit = real & (for_real > for_fake), fake & (for_real <= for_fake)
    return numerics.count_each(
        backend, [real_hit | fake_hit, real_hit, fake_hit, everyone, real, fake]
    )


def auroc(scores: ArrayT | HostData, labels: Array, *, mask: Array = None) -> ArrayT:
    """The exact area under the ROC curve: the chance that a positive outranks a negative.

    Ties count one half, NaN scores rank last, and the result is NaN if a class is absent.

    >>> float(auroc([0.1, 0.4, 0.4, 0.9], [0, 0, 1, 1]))
    0.875
    """
    backend, (scores, labels, mask) = dispatch(scores=scores, labels=labels, mask=mask)
    validation.require_real(backend, "scores", scores)
    validation.require_real(backend, "labels", labels)
    if scores.ndim == labels.ndim + 1 and scores.shape[-1] == 1:
        scores = scores[..., 0]
    shape = tuple(scores.shape)
    labels = validation.per_sample("labels", labels, shape)
    return cast(
        ArrayT, _auroc(backend, scores, labels, validation.sample_mask(backend, mask, shape))
    )


@formula()
def _auroc(backend: Backend, scores: Array, labels: Array, mask: Array) -> Array:
    xp = backend.xp
    size = math.prod(scores.shape)
    everyone = numerics.mask_or_ones(backend, labels, mask)
    scores = xp.reshape(backend.stop_gradient(scores), (size,))
    order = backend.top_indices(scores, size)
    ranked = backend.take_rows(scores, order)

    # Number the runs of equal scores. NaNs come last and form one run.
    previous = xp.concat([ranked[:1], ranked[:-1]])
    run = xp.cumsum(backend.as_index((ranked != previous) & (previous == previous)), 0)

    def count_per_run(members: Array) -> Array:
        flags = backend.take_rows(xp.reshape(everyone & members, (size,)), order)
        return backend.add_rows(xp.zeros_like(run), run, backend.as_index(flags))

    positives, negatives = count_per_run(labels != 0), count_per_run(labels == 0)
    below = xp.sum(negatives) - xp.cumsum(negatives, 0)
    # In floats from here: the number of pairs overflows 32 bits at about 93,000 samples.
    wins = backend.widen(positives) * (backend.widen(below) + backend.widen(negatives) / 2)
    return xp.sum(wins) / (backend.widen(xp.sum(positives)) * backend.widen(xp.sum(negatives)))
