"""Checking a batch's arguments, and putting its classes on the last axis."""

from typing import Any, NamedTuple

import numpy as np

from dualutils._core import labels as class_labels
from dualutils._core import validation
from dualutils._core.backends import framework_of
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

_SMALLEST_NORMAL_BITS = 1 << 23  # Of float32. XLA would flush the numbers below it to zero.


class Given(NamedTuple):
    """The caller's own arguments. Host data can be read when its converted copy cannot."""

    scores: Any
    labels: Any
    mask: Any
    ignore_index: int | None
    class_axis: int


def keep_order(backend: Backend, given: Any, scores: Array) -> Array:
    """`scores`; or if narrowing `given` from float64 may have tied some, numbers in its order."""
    if framework_of(given) is not None or scores.dtype != backend.xp.float32:
        return scores
    values = backend.peek(given)
    if values is None:
        return backend.adopt("scores", given, scores) if isinstance(given, np.ndarray) else scores
    if values.dtype != np.float64:
        return scores
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    # The bit patterns of float32 rise with their values, and do not run out at 2**24.
    keys = np.asarray(ranks + _SMALLEST_NORMAL_BITS, np.int32).view(np.float32)
    return backend.adopt("scores", np.where(np.isnan(values), np.float32("nan"), keys), scores)


def read_logits(
    backend: Backend, logits: Array, labels: Array, mask: Array, given: Given
) -> tuple[Array, Array, Array]:
    """`(..., C)` logits, their class labels as index integers, and a mask of the labels' shape."""
    logits = class_labels.classes_last(backend, logits, given.class_axis)
    shape = validation.sample_shape(backend, logits)
    if labels is not None and tuple(labels.shape) == tuple(logits.shape) and logits.shape[-1] > 1:
        raise ValueError(
            f"labels must have one value per sample, got the logits' shape, {tuple(logits.shape)}. "
            "Expected logits with a score for every class, and integer labels that are not one-hot"
        )
    labels = class_labels.class_ids(backend, labels, shape, given.class_axis)
    mask = spread_mask(backend, mask, shape, given.class_axis)
    if logits.shape[-1] == 1:
        validation.warn_once(
            "one logit",
            "logits have one column, so there is only one class to predict. For a binary "
            "classifier's single logit z, pass the two columns (0, z)",
        )
    classes = logits.shape[-1]
    class_labels.require_known(backend, given.labels, classes, given.mask, given.ignore_index)
    return logits, labels, mask


def spread_mask(backend: Backend, mask: Array, shape: tuple[int, ...], class_axis: int) -> Array:
    if mask is not None and class_axis != -1 and mask.ndim > len(shape):
        mask = class_labels.classes_last(backend, mask, class_axis, "mask")
    return validation.sample_mask(backend, mask, shape)


def read_scores(
    backend: Backend, scores: Array, labels: Array, mask: Array, given: Given
) -> tuple[Array, Array, Array]:
    """As `read_logits`, or scores with a binary label each, in which case the shapes are equal."""
    validation.require_real(backend, "scores", scores)
    validation.require_real(backend, "labels", labels)
    axis = given.class_axis
    moved = class_labels.classes_last(backend, scores, axis, "scores")
    if tuple(labels.shape) == tuple(scores.shape):
        if mask is not None and mask.ndim == scores.ndim:
            mask = class_labels.classes_last(backend, mask, axis, "mask")
        scores, labels = moved, class_labels.classes_last(backend, labels, axis, "labels")
    elif scores.ndim == labels.ndim + 1 and moved.shape[-1] == 1:
        scores = moved[..., 0]
    elif scores.ndim > labels.ndim or (scores.ndim == labels.ndim and 1 in labels.shape):
        return read_logits(backend, scores, labels, mask, given)
    labels = validation.per_sample("labels", labels, tuple(scores.shape))
    mask = validation.sample_mask(backend, mask, tuple(scores.shape))
    check_binary_labels(backend, given)
    return scores, comparable(backend, labels), mask


def comparable(backend: Backend, labels: Array) -> Array:
    """Labels that can be compared with any `ignore_index`: as a uint8, -100 would be 156."""
    return backend.widen(labels) if backend.kind(labels) == "float" else backend.as_index(labels)


def visible_labels(backend: Backend, given: Given) -> Any:
    """The labels that count, flattened, if they and the mask can be read for free; else None."""
    values = backend.peek(given.labels)
    counted = None if given.mask is None else backend.peek(given.mask)
    if values is None or (counted is None and given.mask is not None):
        return None
    if counted is not None and values.size:
        values = values.reshape(counted.size, -1)[counted.reshape(-1)]
    values = values.reshape(-1)
    return values if given.ignore_index is None else values[values != given.ignore_index]


def check_binary_labels(backend: Backend, given: Given, *, many_positives: bool = False) -> None:
    """Refuse NaN, and warn of labels that only count as positive because they are not 0."""
    values = visible_labels(backend, given)
    if values is None:
        return
    if (values != values).any():
        raise ValueError("labels must not be NaN; leave such samples out with mask=")
    odd = values[values < 0] if many_positives else values[(values != 0) & (values != 1)]
    if odd.size == 0:
        return
    label = odd.min()
    if label == -1:
        cause, remedy = "signs", "For labels of -1 and 1, pass labels > 0; to skip -1, ignore_index"
    elif label < 0 or label == 255:
        cause, remedy = "padding", f"To skip such samples, pass ignore_index={label}"
    else:
        cause = "classes"
        remedy = "For several classes pass a score for each, and for two pass booleans"
    validation.warn_once(
        ("binary labels", cause),
        f"labels hold {label}, and every label but 0 counts as positive. {remedy}",
    )
