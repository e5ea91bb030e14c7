"""Accuracy on two classes, where label 0 is real and any other is fake."""

from typing import Any, Generic, NamedTuple

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.metrics import _reading
from dualutils.metrics._batch import Batch
from dualutils.metrics._curves import auroc as auroc  # Pickles name it by this module.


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
        logits: `(..., C)`, with at least two classes.
        labels: `(...)`, 0 for real.
        mask: Boolean, true for the samples that count, along the samples' leading axes.
        ignore_index: A label whose samples do not count, such as -100.
        class_axis: The logits' axis of classes.

    Returns:
        Three float32 accuracies and two counts, all scalars.

    >>> result = real_fake_accuracy([[2.0, 0.0], [1.0, 0.0], [0.0, 3.0]], [0, 1, 1])
    >>> float(result.real), float(result.fake), int(result.fake_count)
    (1.0, 0.5, 2)
    """
    ignore_index = class_labels.read_ignore_index(ignore_index)
    backend, _, *batch = read_batch(None, logits, labels, mask, ignore_index, class_axis)
    return _real_fake(backend, *batch, ignore_index=ignore_index)


@formula()
def _real_fake(
    backend: Backend, logits: Array, labels: Array, mask: Array, *, ignore_index: int | None
) -> RealFakeResult:
    counts = count_hits(backend, logits, labels, class_labels.counted(labels, mask, ignore_index))
    accuracy = numerics.fraction(backend, counts[:3], counts[3:])
    return RealFakeResult(accuracy[0], accuracy[1], accuracy[2], counts[4], counts[5])


def read_batch(
    state: Any, logits: Array, labels: Array, mask: Array, ignore_index: int | None, class_axis: int
) -> tuple[Backend, Any, Array, Array, Array]:
    given = _reading.Given(logits, labels, mask, ignore_index, class_axis)
    backend, (logits, labels, mask, state) = dispatch(
        logits=logits, labels=labels, mask=mask, state=state
    )
    logits = class_labels.classes_last(backend, logits, class_axis)
    shape = validation.sample_shape(backend, logits, min_classes=2)
    validation.require_real(backend, "labels", labels)
    labels = _reading.comparable(backend, class_labels.one_per_sample(labels, shape, class_axis))
    mask = _reading.spread_mask(backend, mask, shape, class_axis)
    _reading.check_binary_labels(backend, given, many_positives=True)
    return backend, state, logits, labels, mask


def flag_samples(backend: Backend, odds: Array, labels: Array) -> list[Array]:
    """Which are correct, among all, the real and the fake; then which belong to those three."""
    # Both comparisons are false for NaN, so such a sample is wrong whatever its label.
    for_real, for_fake = odds[..., 0], backend.xp.sum(odds[..., 1:], axis=-1)
    real, fake = labels == 0, (labels != 0) & (labels == labels)
    real_hit, fake_hit = real & (for_real > for_fake), fake & (for_real <= for_fake)
    return [real_hit | fake_hit, real_hit, fake_hit, backend.xp.ones_like(real), real, fake]


def count_hits(backend: Backend, logits: Array, labels: Array, mask: Array) -> Array:
    """The counts of `flag_samples`."""
    flags = flag_samples(backend, Batch(backend, logits, labels).softmax().odds, labels)
    return numerics.count_each(backend, [numerics.combine_masks(x, mask) for x in flags])
