"""Top-k selection and accuracy. Ties go to the lowest index, and NaN ranks last."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, cast

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.logits import batches
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.metrics import _reading


class TopK(NamedTuple, Generic[ArrayT]):
    """The result of `topk`.

    Attributes:
        values: `(..., k)`, largest first.
        indices: `(..., k)`, where each is on the last axis.
    """

    values: ArrayT
    indices: ArrayT


def topk(x: ArrayT | HostData, k: int) -> TopK[ArrayT]:
    """The k largest entries along the last axis. Ties go to the lowest index, and NaN is last.

    Under `jit`, XLA gathers a sharded batch to rank it. Inside `shard_map` nothing moves.

    Args:
        x: `(..., N)` real numbers.
        k: How many to take, from 0 to N.

    Returns:
        The `values`, which are differentiable, and their `indices`.

    >>> topk([2.0, float("nan"), 7.0, 2.0], 3).indices.tolist()
    [2, 0, 3]
    """
    backend, (values,) = dispatch(x=x)
    validation.require_real(backend, "x", values)
    k = validation.integer("k", k, minimum=0)
    if values.ndim == 0 or k > values.shape[-1]:
        raise ValueError(
            f"x must have at least k={k} entries on its last axis, got {tuple(values.shape)}"
        )
    return _topk(backend, values, _reading.keep_order(backend, x, values), k=k)


@formula(per_sample=True)
def _topk(backend: Backend, x: Array, keys: Array, *, k: int) -> TopK:
    indices = backend.top_indices(keys, k)
    return TopK(backend.take_along(x, indices), indices)


def topk_correct(
    logits: ArrayT | HostData,
    labels: Array,
    k: int = 1,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
) -> ArrayT:
    """Whether each label is among the k highest of its logits.

    Args:
        logits: `(..., C)` scores, their `logits.Summary`, or a `logits.Linear` head.
        labels: `(...)` integer classes.
        k: How many guesses count. It may exceed C.
        mask: True or nonzero for the samples that count, along the samples' leading axes.
        ignore_index: A label whose samples do not count, such as -100.
        class_axis: The logits' axis of classes.

    Returns:
        `(...)` booleans, false for the samples that do not count.

    >>> topk_correct([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 2], k=2).tolist()
    [True, False]
    """
    ignore_index, k = class_labels.read_ignore_index(ignore_index), validation.integer("k", k)
    backend, batch = _read(_reading.Given(logits, labels, mask, ignore_index, class_axis))
    return cast(ArrayT, _correct(backend, batch, k=k, ignore_index=ignore_index))


@formula(per_sample=True)
def _correct(backend: Backend, batch: Batch, *, k: int, ignore_index: int | None) -> Array:
    summary = batches.summarize(backend, batch, ignore_index, ("rank",))
    return numerics.combine_masks(_is_within(summary, k), summary.mask)


def topk_accuracy(
    logits: ArrayT | HostData,
    labels: Array,
    k: int | Sequence[int] = 1,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
) -> ArrayT:
    """The fraction of labels that are among the k highest of their logits.

    Args:
        logits: `(..., C)` scores, their `logits.Summary`, or a `logits.Linear` head.
        labels: `(...)` integer classes.
        k: How many guesses count, or several such numbers.
        mask: True or nonzero for the samples that count, along the samples' leading axes.
        ignore_index: A label whose samples do not count, such as -100.
        class_axis: The logits' axis of classes.

    Returns:
        A float32 scalar, or a vector for several k. It is NaN if no sample counts. A label that is
        no class raises, or where it cannot be seen makes it NaN.

    >>> topk_accuracy([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 0], k=(1, 2)).tolist()
    [0.5, 1.0]
    """
    ignore_index, ks = class_labels.read_ignore_index(ignore_index), read_ks(k)
    backend, batch = _read(_reading.Given(logits, labels, mask, ignore_index, class_axis))
    warn_if_always_right(ks, count_classes(batch.logits))
    single = not isinstance(k, (tuple, list, range))
    return cast(ArrayT, _accuracy(backend, batch, ks=ks, single=single, ignore_index=ignore_index))


@formula()
def _accuracy(
    backend: Backend, batch: Batch, *, ks: tuple[int, ...], single: bool, ignore_index: int | None
) -> Array:
    xp, summary = backend.xp, batches.summarize(backend, batch, ignore_index, ("rank", "label"))
    known = xp.sign(count_classes(summary) - summary.label)  # 0 makes its sample 0 / 0.
    # Each k has its own count of the samples, since XLA would multiply by the reciprocal of a
    # shared one, and 41 of 41 would be 0.99999994.
    rows = xp.stack([_is_within(summary, k) for k in ks] + [known] * len(ks)) / known
    rows = numerics.where_valid(backend, summary.mask, rows, 0.0)
    shape = 2, len(ks), math.prod(known.shape)
    counts = xp.sum(xp.reshape(rows, shape), axis=-1, dtype=xp.float32)
    accuracy = counts[0] / counts[1]
    return accuracy[0] if single else accuracy


def read_ks(k: Any) -> tuple[int, ...]:
    ks = k if isinstance(k, (tuple, list, range)) else (k,)
    if len(ks) == 0:
        raise ValueError(f"k must hold at least one integer, got {k!r}")
    return tuple([validation.integer("k", each) for each in ks])


def warn_if_always_right(ks: tuple[int, ...], classes: int) -> None:
    if max(ks) >= classes:
        validation.warn_once(
            "k covers every class",
            "k is at least the number of classes, so that accuracy is 1 whatever the model "
            "predicts; pass a smaller k",
        )


def _read(given: _reading.Given) -> tuple[Backend, Batch]:
    backend, arrays, _ = _reading.dispatch_batch(given, False)
    batch = _reading.read_logits(backend, arrays, given)
    keys = _reading.read_keys(backend, arrays.logits, given)
    return backend, batch if keys is None else replace(batch, logits=keys)


def _is_within(summary: Summary, k: int) -> Array:
    return summary.rank < min(k, count_classes(summary))
