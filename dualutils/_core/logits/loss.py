"""Cross-entropy, from the summary."""

import math

import numpy as np

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch
from dualutils._core.logits import batches
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.reference import Reference
from dualutils._core.logits.summary import FIELDS, Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.types import Array


def read_scalar(name: str, value: Array, like: Array) -> tuple[Backend, Array]:
    backend, (_, scalar) = dispatch(labels=like, **{name: value})
    if scalar.ndim != 0:
        raise ValueError(f"{name} must be a scalar, got shape {tuple(scalar.shape)}")
    return backend, scalar


def read_batch_size(batch_size: int | Array, like: Array) -> int | Array:
    if batch_size is None:
        return None
    if isinstance(batch_size, (int, float, np.generic)):
        return validation.integer("batch_size", batch_size)
    backend, size = read_scalar("batch_size", batch_size, like)
    validation.require_kind(backend, "batch_size", size, "int")
    return size


def classes_of(backend: Backend, batch: Batch) -> Array:
    """The labels, or the largest class of each soft target."""
    if not batches.is_soft(batch):
        return batch.labels
    return backend.as_index(backend.xp.argmax(backend.widen(batch.labels), axis=-1))


def cross_entropy(
    backend: Backend,
    batch: Batch,
    ignore_index: int | None,
    wanted: tuple[str, ...],
    smoothing: Array,
    temperature: Array = None,
) -> tuple[Array, Array, Summary]:
    """Each row's loss, the total weight of its targets (None for 1), and the summary.

    The summary has the `wanted` fields, and whatever the loss needs. A masked row's loss is 0.
    """
    needed = ["logsumexp", "confidence"] if batches.is_soft(batch) else ["log_prob"]
    needed += [] if smoothing is None else ["mean_log_prob"]
    wanted = tuple([name for name in FIELDS if name in wanted or name in needed])
    if batches.is_soft(batch):
        losses, weight, summary = _with_soft_targets(backend, batch, wanted, temperature)
    else:
        summary = batches.summarize(backend, batch, ignore_index, wanted, temperature)
        losses, weight = -summary.log_prob, None
    if smoothing is not None:
        losses = (1 - smoothing) * losses - smoothing * summary.mean_log_prob
        weight = None if weight is None else weight + smoothing * (1 - weight)
    if batches.masks_a_summary(batch, ignore_index):
        losses = numerics.where_valid(backend, summary.mask, losses, 0.0)
    return losses, weight, summary


def _with_soft_targets(
    backend: Backend, batch: Batch, wanted: tuple[str, ...], temperature: Array
) -> tuple[Array, Array, Summary]:
    # Widened here, so that the gradient's two terms meet before they are rounded.
    xp, logits, targets = backend.xp, backend.widen(batch.logits), backend.widen(batch.labels)
    hard = Batch(logits, classes_of(backend, batch), batch.mask)
    summary = batches.summarize(backend, hard, None, wanted, temperature)
    confidence = numerics.where_valid(backend, summary.mask, summary.confidence, 1.0)
    if summary.mask is not None:
        logits, targets = [xp.where(summary.mask[..., None], x, 0.0) for x in (logits, targets)]
    gaps = logits - xp.max(backend.stop_gradient(logits), axis=-1, keepdims=True)
    gaps = gaps if temperature is None else gaps / temperature[..., None]
    # The logsumexp less the top logit: exact in value, however large the logits are.
    log_total = summary.logsumexp - backend.stop_gradient(summary.logsumexp) - xp.log(confidence)
    # A class that is ruled out by -inf adds nothing if it has no weight, and not NaN.
    gaps = xp.where((gaps == -math.inf) & (targets == 0), 0.0, gaps)
    weight = targets.sum(-1)
    losses = weight * log_total - (targets * gaps).sum(-1)
    return losses, backend.stop_gradient(weight), summary


def summarize_for_loss(
    backend: Backend,
    batch: Batch,
    ignore_index: int | None,
    smoothing: Array,
    z_loss: Array,
    batch_size: Array,
) -> tuple[Summary, Array]:
    """A head's summary, and the carrier of the mean loss's gradient; see `summarize_head`."""
    xp, labels = backend.xp, batch.labels
    mask = class_labels.counted(labels, batch.mask, ignore_index)
    if batch_size is None:
        batch_size = math.prod(labels.shape) if mask is None else mask.sum()
    dtype = xp.float64 if batch.logits.hidden.dtype == xp.float64 else xp.float32
    ones = xp.ones_like(labels, dtype=dtype)
    share = ones / divisor(backend, batch_size, ones)
    slopes = (
        -share if smoothing is None else (smoothing - 1) * share,
        None if z_loss is None else 2 * z_loss * share,
        None,
        None if smoothing is None else -smoothing * share,
    )
    rows = labels, mask, None
    results, carrier = backend.summarize_head(Reference(backend), batch.logits, rows, slopes)
    return batches.as_summary(backend, results, mask, count_classes(batch.logits)), carrier


def divisor(backend: Backend, count: int | Array, total: Array) -> int | Array:
    """What a sum of `count` losses is divided by, so that a loss over nothing is 0."""
    if isinstance(count, int):
        return max(count, 1)
    return backend.xp.astype(count.clip(1, None), total.dtype, copy=False)
