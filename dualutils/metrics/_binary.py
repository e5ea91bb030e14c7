"""Accuracy on two classes, where label 0 is real and any other is fake."""

import math
from typing import Generic, NamedTuple

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import formula
from dualutils._core.logits import batches
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.metrics import _reading
from dualutils.metrics._curves import auroc as auroc  # Pickles name it by this module.

FIELDS = ("confidence", "predicted", "label")


class RealFakeResult(NamedTuple, Generic[ArrayT]):
    """The result of `real_fake_accuracy`. The accuracy of an absent class is NaN.

    Attributes:
        overall: The accuracy on all samples.
        real: The accuracy on the real ones.
        fake: The accuracy on the fake ones.
        real_count: How many were real.
        fake_count: How many were fake.
    """

    overall: ArrayT
    real: ArrayT
    fake: ArrayT
    real_count: ArrayT
    fake_count: ArrayT


def real_fake_accuracy(
    logits: ArrayT | HostData,
    labels: Array,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
) -> RealFakeResult[ArrayT]:
    """Accuracy overall and on each class, where class 0 is real and all others are fake.

    A sample is predicted fake when `softmax(logits)[0] <= 0.5`, and is wrong when that is NaN.

    Args:
        logits: `(..., C)`, with at least two classes, their `logits.Summary`, or a head.
        labels: `(...)`, 0 for real.
        mask: True or nonzero for the samples that count, along the samples' leading axes.
        ignore_index: A label whose samples do not count, such as -100.
        class_axis: The logits' axis of classes.

    Returns:
        Three float32 accuracies and two counts, all scalars. A negative label raises, or where
        it cannot be seen makes the accuracies NaN.

    >>> result = real_fake_accuracy([[2.0, 0.0], [1.0, 0.0], [0.0, 3.0]], [0, 1, 1])
    >>> float(result.real), float(result.fake), int(result.fake_count)
    (1.0, 0.5, 2)
    """
    ignore_index = class_labels.read_ignore_index(ignore_index)
    given = _reading.Given(logits, labels, mask, ignore_index, class_axis)
    backend, arrays, _ = _reading.dispatch_batch(given, False)
    batch = read_batch(backend, arrays, given)
    if not isinstance(batch.logits, Summary) and count_classes(batch.logits) > 2:
        class_labels.refuse_probabilities(backend, batch.logits)  # Two keep their order.
    return _real_fake(backend, batch)


@formula()
def _real_fake(backend: Backend, batch: Batch) -> RealFakeResult:
    summary = batches.summarize(backend, batch, None, FIELDS)
    flags = [numerics.combine_masks(x, summary.mask) for x in flag_samples(backend, summary)]
    counts = numerics.count_each(backend, flags)
    sizes = backend.xp.astype(counts, backend.xp.float32)
    accuracy = backend.xp.where(counts[3] == counts[4] + counts[5], sizes[:3] / sizes[3:], math.nan)
    return RealFakeResult(accuracy[0], accuracy[1], accuracy[2], counts[4], counts[5])


def read_batch(backend: Backend, arrays: Batch, given: _reading.Given) -> Batch:
    """A batch whose mask covers `ignore_index`. Beside logits, any label above 0 becomes 1."""
    if isinstance(arrays.logits, Summary):
        batch = _reading.read_logits(backend, arrays, given)
        return replace(
            batch, mask=class_labels.counted(batch.labels, batch.mask, given.ignore_index)
        )
    logits = class_labels.classes_last(backend, arrays.logits, given.class_axis)
    shape = validation.sample_shape(backend, logits, min_classes=2)
    validation.require_real(backend, "labels", arrays.labels)
    labels = class_labels.one_per_sample(arrays.labels, shape, given.class_axis)
    labels = _reading.comparable(backend, labels)
    mask = batches.read_mask(backend, arrays.mask, shape, given.class_axis)
    _reading.check_binary_labels(backend, given, many_positives=True)
    classes = labels.clip(-1, 1)
    if backend.kind(labels) == "float":
        classes = backend.xp.where(labels >= 0, backend.as_index(labels != 0), -1)
    mask = class_labels.counted(labels, mask, given.ignore_index)
    return Batch(backend.stop_gradient(logits), classes, mask)


def flag_samples(backend: Backend, summary: Summary) -> list[Array]:
    """Which are correct, among all, the real and the fake; then which belong to those three."""
    real, fake = summary.label == 0, summary.label % count_classes(summary) > 0
    # Class 0's probability where that class leads, and otherwise at most 0. NaN is neither's hit.
    lead = summary.confidence - summary.predicted
    real_hit, fake_hit = real & (lead > 0.5), fake & (lead <= 0.5)
    return [real_hit | fake_hit, real_hit, fake_hit, backend.xp.ones_like(real), real, fake]
