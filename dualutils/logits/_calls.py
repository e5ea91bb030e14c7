"""The summary of a batch of logits, and cross-entropy with it."""

import math
from typing import cast

from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.labels import read_ignore_index
from dualutils._core.logits import batches, loss
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.head import Linear
from dualutils._core.logits.summary import FIELDS, Summary, map_arrays
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Array, ArrayT, HostData


def summarize(
    logits: Array,
    labels: Array,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
) -> Summary:
    """Read the logits once, and keep what the losses, the audit and the metrics need.

    Args:
        logits: `(..., C)` scores, or a `Linear` head. -inf rules a class out.
        labels: `(...)` integer classes.
        mask: Boolean, true for the samples that count, along the samples' leading axes. The
            others give 0 and no gradient, even if they hold NaN.
        ignore_index: A label whose samples do not count, such as -100.
        class_axis: The logits' axis of classes; 1 for `(N, C, H, W)`.

    Returns:
        The summary, whose arrays have the labels' shape.

    Raises:
        IndexError: If a label that counts is no class, and is on the host. Elsewhere its row's
            floats are NaN, and its integers are C.

    >>> summary = summarize([[2.0, 0.0, 1.0], [0.0, 0.0, 3.0]], [2, 2])
    >>> summary.rank.tolist(), summary.predicted.tolist(), summary.margin.tolist()
    ([1, 0], [0, 2], [-1.0, 3.0])
    """
    given, ignore_index = Batch(logits, labels, mask), read_ignore_index(ignore_index)
    backend, arrays, _ = batches.dispatch_head(given)
    batch = batches.read(backend, arrays, given, ignore_index, class_axis)
    return _summarize(backend, batch, ignore_index=ignore_index)


@formula(per_sample=True)
def _summarize(backend: Backend, batch: Batch, *, ignore_index: int | None) -> Summary:
    summary = batches.summarize(backend, batch, ignore_index)
    if summary.mask is not None and batches.masks_a_summary(batch, ignore_index):
        xp, mask = backend.xp, summary.mask
        summary = map_arrays(lambda x: xp.where(mask, x, xp.zeros_like(x)), summary)
    return _with_own_mask(backend, summary)


def _with_own_mask(backend: Backend, summary: Summary) -> Summary:
    """An array in the place of None, and never the caller's, who may write to that."""
    if summary.mask is None:
        return replace(summary, mask=numerics.mask_or_ones(backend, summary.label, None))
    return replace(summary, mask=backend.copy(summary.mask))


def cross_entropy(
    logits: ArrayT | HostData,
    labels: Array,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    batch_size: int | Array = None,
) -> tuple[ArrayT, Summary]:
    """The mean cross-entropy, and the summary that it came from.

    Args:
        logits: `(..., C)` scores, a `Linear` head, or their `Summary`.
        labels: `(...)` integer classes. With logits, also soft targets of their shape; the
            summary's label is then each target's largest class.
        mask: Boolean, true for the samples that count, along the samples' leading axes.
        ignore_index: A label whose samples do not count, such as -100.
        class_axis: The logits' axis of classes; 1 for `(N, C, H, W)`.
        label_smoothing: The share of each target that is spread evenly over the classes.
        z_loss: Adds this many times the square of each row's logsumexp.
        batch_size: What the sum of the losses is divided by, if not the number of samples that
            count. Under gradient accumulation, pass the whole batch's.

    Returns:
        The scalar loss in float32 or wider, which is 0 if no sample counts, and the summary.

    Raises:
        IndexError: If a label that counts is no class, and is on the host. Elsewhere the loss
            is NaN.

    >>> loss, summary = cross_entropy([[0.0, 0.0], [9.0, 0.0]], [1, -100], ignore_index=-100)
    >>> round(float(loss), 4), summary.mask.tolist()
    (0.6931, [True, False])
    """
    given, ignore_index = Batch(logits, labels, mask), read_ignore_index(ignore_index)
    backend, arrays, _ = batches.dispatch_head(given)
    batch = batches.read(backend, arrays, given, ignore_index, class_axis, allow_soft=True)
    mean, summary = _cross_entropy(
        backend,
        batch,
        validation.number("label_smoothing", label_smoothing, 0, 1) or None,
        validation.number("z_loss", z_loss, 0) or None,
        loss.read_batch_size(batch_size, batch.labels),
        ignore_index=ignore_index,
    )
    return cast(ArrayT, mean), summary


@formula(per_sample=True)
def _cross_entropy(
    backend: Backend,
    batch: Batch,
    smoothing: Array,
    z_loss: Array,
    batch_size: Array,
    *,
    ignore_index: int | None,
) -> tuple[Array, Summary]:
    carrier = None
    if isinstance(batch.logits, Linear):
        options = ignore_index, smoothing, z_loss, batch_size
        summary, carrier = loss.summarize_for_loss(backend, batch, *options)
        batch, ignore_index = Batch(summary, batch.labels, None), None
    elif isinstance(batch.logits, Summary):
        batch = Batch(_summarize(backend, batch, ignore_index=ignore_index), batch.labels, None)
        ignore_index = None
    losses, _, summary = loss.cross_entropy(backend, batch, ignore_index, FIELDS, smoothing)
    total = (losses if z_loss is None else losses + z_loss * summary.logsumexp**2).sum()
    if batch_size is None:
        batch_size = math.prod(losses.shape) if summary.mask is None else summary.mask.sum()
    mean = total / loss.divisor(backend, batch_size, total)
    if carrier is not None:
        mean = backend.stop_gradient(mean) + carrier
    return mean, _with_own_mask(backend, summary)


def uses_kernel(logits: Array) -> bool:
    """Whether the pass over these logits runs in the Triton kernels, or else in the reference.

    Args:
        logits: An array of the backend, device and dtype in question.

    Raises:
        RuntimeError: If `DUALUTILS_TRITON=1` forces the kernels on a tensor that they cannot take.

    >>> uses_kernel([[0.0, 1.0]])
    False
    """
    backend, (logits,) = dispatch(logits=logits)
    return backend.uses_kernel(logits)
