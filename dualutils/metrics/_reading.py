"""Checking a batch's arguments, and putting its classes on the last axis."""

from typing import Any, NamedTuple

import numpy as np

from dualutils._core import labels as class_labels
from dualutils._core import validation
from dualutils._core.backends import framework_of, load_backend
from dualutils._core.logits import batches
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.head import Linear
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Array
from dualutils.metrics import _histograms, _refusals

_SMALLEST_NORMAL_BITS = 1 << 23  # Of float32. XLA would flush the numbers below it to zero.
_SWAP = "Unlike in scikit-learn, the scores come first: swap the two arguments"


class Given(NamedTuple):
    """The caller's own arguments. Host data can be read when its converted copy cannot."""

    scores: Any
    labels: Any
    mask: Any
    ignore_index: int | None
    class_axis: int


def keep_order(backend: Backend, given: Any, scores: Array) -> Array:
    """`scores`; or if narrowing `given` from float64 may have tied some, numbers in its order."""
    if framework_of(given) or isinstance(given, Linear) or scores.dtype != backend.xp.float32:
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


def dispatch_batch(given: Given, whole: bool, **others: Any) -> tuple[Backend, Batch, list[Any]]:
    """A head becomes its summary, unless the `whole` logits are needed."""
    batch = Batch(given.scores, given.labels, given.mask)
    if whole:
        return batches.dispatch_logits(batch, **others)
    return batches.dispatch_summarized(batch, given.ignore_index, given.class_axis, **others)


def read_keys(backend: Backend, logits: Array, given: Given) -> Array:
    """`keep_order` of the dispatched `logits`, with the classes last. None if they will do."""
    keys = logits if isinstance(logits, Summary) else keep_order(backend, given.scores, logits)
    return None if keys is logits else class_labels.classes_last(backend, keys, given.class_axis)


def read_fingerprints(backend: Backend, batch: Batch, given: Given) -> Array:
    """Those of one curve's scores as the caller had them, before any narrowing; or None."""
    shape = tuple(batch.labels.shape)
    if has_classes(batch) or (len(shape) > 1 and shape[-1] > 1):
        return None
    on_host = not framework_of(given.scores) and not isinstance(given.scores, Linear)
    values = backend.peek(given.scores) if on_host else None
    if values is None:
        return _histograms.find_fingerprints(backend, batch.logits)
    found = _histograms.find_fingerprints(load_backend("numpy"), values.reshape(shape))
    return None if found is None else backend.adopt("scores", found, batch.logits)


def read_logits(backend: Backend, arrays: Batch, given: Given) -> Batch:
    """`batches.read` for a metric, which has no gradient."""
    batch = batches.read(
        backend,
        arrays,
        Batch(given.scores, given.labels, given.mask),
        given.ignore_index,
        given.class_axis,
    )
    if count_classes(batch.logits) == 1:
        raise ValueError(
            "logits have one column, so there is only one class to predict. For a binary "
            "classifier's single logit z, pass the two columns (0, z)"
        )
    is_summarized_head = isinstance(given.scores, Linear) and isinstance(batch.logits, Summary)
    return batch if is_summarized_head else batches.without_gradient(backend, batch)


def summarize(
    backend: Backend, batch: Batch, keys: Array, ignore_index: int | None, wanted: tuple[str, ...]
) -> Any:
    """`batches.summarize`, ranked by `keys` if there are any. None unless it `has_classes`."""
    if not has_classes(batch):
        return None
    summary = batches.summarize(backend, batch, ignore_index, wanted)
    if keys is None:
        return summary
    ranked = batches.summarize(
        backend, replace(batch, logits=keys), ignore_index, ("predicted", "rank")
    )
    return replace(summary, predicted=ranked.predicted, rank=ranked.rank)


def read_scores(backend: Backend, arrays: Batch, given: Given) -> Batch:
    """As `read_logits`, or scores with a binary label each, in which case the shapes are equal."""
    scores, labels, mask = arrays
    if isinstance(scores, Summary):
        return read_logits(backend, arrays, given)
    validation.require_real(backend, "scores", scores)
    validation.require_real(backend, "labels", labels)
    axis = given.class_axis
    moved = class_labels.classes_last(backend, scores, axis, "scores")
    one_each = labels.ndim != scores.ndim and min(labels.ndim, scores.ndim) > 1
    if tuple(labels.shape) == tuple(scores.shape):
        if mask is not None and mask.ndim == scores.ndim:
            mask = class_labels.classes_last(backend, mask, axis, "mask")
        scores, labels = moved, class_labels.classes_last(backend, labels, axis, "labels")
    elif scores.ndim == labels.ndim + 1 and moved.shape[-1] == 1:
        scores = moved[..., 0]
    elif scores.ndim > labels.ndim or (scores.ndim == labels.ndim and 1 in labels.shape):
        return read_logits(backend, arrays, given)
    elif labels.ndim > scores.ndim and labels.shape[-1] > 1 and backend.kind(scores) != "float":
        raise ValueError(f"labels have an axis of classes, and scores are integers. {_SWAP}")
    labels = validation.per_sample("labels", labels, tuple(scores.shape))
    mask = validation.sample_mask(backend, mask, tuple(scores.shape))
    check_binary_labels(backend, given)
    if one_each:  # The axis of 1 stays, to show that the one before it holds no classes.
        scores, labels, mask = [x if x is None else x[..., None] for x in (scores, labels, mask)]
    return Batch(backend.stop_gradient(scores), comparable(backend, labels), mask)


def has_classes(batch: Batch) -> bool:
    """Whether `read_scores` found logits, and not a score for each label."""
    return isinstance(batch.logits, Summary) or batch.logits.ndim > batch.labels.ndim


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
        values = values.reshape(counted.size, -1)[counted.reshape(-1) != 0]
    values = values.reshape(-1)
    return values if given.ignore_index is None else values[values != given.ignore_index]


def check_binary_labels(backend: Backend, given: Given, *, many_positives: bool = False) -> None:
    """Refuse labels other than 0 and 1, or with `many_positives` below 0, if they can be seen."""
    values = visible_labels(backend, given)
    if values is None:
        return
    if (values != values).any():
        raise ValueError("labels must not be NaN; leave such samples out with mask=")
    odd = values[values < 0] if many_positives else values[(values != 0) & (values != 1)]
    if odd.size == 0:
        return
    label = odd.min()
    if (odd != odd.round()).any():
        remedy = f"{_SWAP}. For soft labels, pass labels > 0.5"
    elif label == -1:
        remedy = f"{_refusals.SIGNED_LABELS}; to skip -1, pass ignore_index=-1"
    elif label < 0 or label == 255:
        remedy = f"To skip such samples, pass ignore_index={label:g}"
    else:
        remedy = "For several classes pass a score for each, and for two pass booleans"
    expected = "at least 0" if many_positives else "0 or 1"
    raise ValueError(f"labels must be {expected}, got {label:g}. {remedy}")
