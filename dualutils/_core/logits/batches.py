"""Reading a batch of logits, a head or a summary, and getting the summary of any.

A call uses a `dispatch_` function and then `read`. Its formula then uses `summarize`, with
`ignore_index` as a setting, so that JAX runs all of it in one program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.logits import head
from dualutils._core.logits.head import Linear
from dualutils._core.logits.reference import Reference
from dualutils._core.logits.summary import FIELDS, Summary, count_classes, map_arrays
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Array


class Batch(NamedTuple):
    """Once it is read, the classes are on the last axis, and a mask has the samples' shape."""

    logits: Array  # Or their `Summary`, or a `Linear` head.
    labels: Array  # Class ids, or soft targets of the logits' shape.
    mask: Array


def sample_shape(batch: Batch) -> tuple[int, ...]:
    if isinstance(batch.logits, Summary):
        return tuple(batch.logits.label.shape)
    return tuple(arrays_of(batch)[0].shape[:-1])


def arrays_of(batch: Batch) -> tuple[Array, ...]:
    """Its arrays, with one in the place of a summary or a head."""
    logits = batch.logits[0] if isinstance(batch.logits, (Summary, Linear)) else batch.logits
    return logits, batch.labels, batch.mask


def is_soft(batch: Batch) -> bool:
    return len(batch.labels.shape) > len(sample_shape(batch))


def dispatch_logits(given: Batch, **others: Any) -> tuple[Backend, Batch, list[Any]]:
    """`dispatch` for a call that also takes a summary. A head becomes its whole logits."""
    summary = given.logits if isinstance(given.logits, Summary) else None
    first = given.logits if summary is None else summary.log_prob
    backend, arrays = dispatch(logits=first, labels=given.labels, mask=given.mask, **others)
    if summary is not None and arrays[0] is not first:
        summary = map_arrays(lambda x: dispatch(like=arrays[0], logits=x)[1][1], summary)
    return backend, Batch(arrays[0] if summary is None else summary, *arrays[1:3]), arrays[3:]


def dispatch_head(given: Batch, **others: Any) -> tuple[Backend, Batch, list[Any]]:
    """`dispatch_logits`, but a head stays one."""
    layer = given.logits
    if not isinstance(layer, Linear):
        return dispatch_logits(given, **others)
    named = {"hidden": layer.hidden, "weight": layer.weight, "bias": layer.bias}
    backend, arrays = dispatch(**named, labels=given.labels, mask=given.mask, **others)
    return backend, Batch(head.read(backend, arrays[:3], layer.softcap), *arrays[3:5]), arrays[5:]


def dispatch_summarized(
    given: Batch, ignore_index: int | None, class_axis: int, **others: Any
) -> tuple[Backend, Batch, list[Any]]:
    """`dispatch_logits` for a metric: a head becomes its summary, which has no gradient."""
    backend, arrays, rest = dispatch_head(given, **others)
    if isinstance(arrays.logits, Linear):
        batch = without_gradient(backend, read(backend, arrays, given, ignore_index, class_axis))
        arrays = replace(batch, logits=_summarize_now(backend, batch, ignore_index=ignore_index))
    return backend, arrays, rest


def read(
    backend: Backend,
    arrays: Batch,
    given: Batch,
    ignore_index: int | None,
    class_axis: int,
    *,
    allow_soft: bool = False,
) -> Batch:
    """Check the dispatched `arrays`. `given` is what the caller passed, and may be on the host."""
    logits, labels, mask = arrays
    if isinstance(logits, Summary):
        return _read_summary(backend, arrays, ignore_index, class_axis)
    if isinstance(logits, Linear):
        if class_axis not in (-1, logits.hidden.ndim - 1):
            raise ValueError(f"a Linear head has its classes last, got class_axis={class_axis}")
        if not (allow_soft and labels is not None and backend.kind(labels) == "float"):
            return _read_head(backend, arrays, given, ignore_index)
        logits = head.logits_of(backend, logits)  # No larger than the soft targets.
        arrays = replace(arrays, logits=logits)
    logits = class_labels.classes_last(backend, logits, class_axis)
    shape = validation.sample_shape(backend, logits)
    mask = read_mask(backend, mask, shape, class_axis)
    if allow_soft and _are_soft(backend, arrays, logits.shape[-1]):
        if ignore_index is not None:
            raise ValueError("ignore_index needs integer labels; with soft targets, pass mask=")
        return Batch(logits, class_labels.classes_last(backend, labels, class_axis, "labels"), mask)
    if labels is not None and labels.shape == arrays.logits.shape and logits.shape[-1] > 1:
        error = TypeError if backend.kind(labels) == "float" else ValueError
        raise error(
            f"labels must have one value per sample, got the logits' shape, {tuple(labels.shape)}. "
            "Expected logits with a score for every class, and integer labels that are not one-hot"
        )
    labels = class_labels.class_ids(backend, labels, shape, class_axis)
    class_labels.require_known(backend, given.labels, logits.shape[-1], given.mask, ignore_index)
    return Batch(logits, labels, mask)


def read_mask(backend: Backend, mask: Array, shape: tuple[int, ...], class_axis: int) -> Array:
    """A mask of the samples' `shape`. It may come with an axis of 1 in place of the classes."""
    if mask is not None and class_axis != -1 and mask.ndim > len(shape):
        mask = class_labels.classes_last(backend, mask, class_axis, "mask")
    return validation.sample_mask(backend, mask, shape)


def _are_soft(backend: Backend, arrays: Batch, classes: int) -> bool:
    if arrays.labels is None or backend.kind(arrays.labels) != "float":
        return False
    if arrays.labels.shape != arrays.logits.shape and 0 not in arrays.labels.shape:
        raise TypeError(
            "labels must be integers, or soft targets of the logits' shape "
            f"{tuple(arrays.logits.shape)}; got {arrays.labels.dtype} of shape "
            f"{tuple(arrays.labels.shape)}"
        )
    are_soft = tuple(arrays.labels.shape) == tuple(arrays.logits.shape)
    if are_soft and classes == 1:
        raise ValueError(
            "logits have one column, whose cross-entropy is always 0. For a binary classifier's "
            "single logit z, pass the two columns (0, z)"
        )
    return are_soft


def _read_head(backend: Backend, arrays: Batch, given: Batch, ignore_index: int | None) -> Batch:
    shape, classes = sample_shape(arrays), count_classes(arrays.logits)
    mask = validation.sample_mask(backend, arrays.mask, shape)
    labels = validation.sample_ids(backend, "labels", arrays.labels, shape)
    class_labels.require_known(backend, given.labels, classes, given.mask, ignore_index)
    return Batch(arrays.logits, labels, mask)


def _read_summary(
    backend: Backend, arrays: Batch, ignore_index: int | None, class_axis: int
) -> Batch:
    summary, labels, mask = arrays
    shape = sample_shape(arrays)
    if labels is not None and backend.kind(labels) == "float" and labels.ndim > len(shape):
        validation.refuse_summary("a loss with soft labels")
    labels = class_labels.class_ids(backend, labels, shape, class_axis)
    mask = read_mask(backend, mask, shape, class_axis)
    found, expected = backend.peek(labels), backend.peek(summary.label)
    if found is not None and expected is not None and (differs := found != expected).any():
        counted = class_labels.counted(labels, mask, ignore_index)
        at = validation.first_unmasked(
            backend, differs, numerics.combine_masks(summary.mask, counted)
        )
        if at is not None:
            raise ValueError(
                f"labels must be those that the summary was made with, but sample {at} has "
                f"{found.reshape(-1)[at]}, and in the summary {expected.reshape(-1)[at]}"
            )
    return Batch(summary, labels, mask)


def summarize(
    backend: Backend,
    batch: Batch,
    ignore_index: int | None,
    wanted: tuple[str, ...] = FIELDS,
    temperature: Array = None,
) -> Summary:
    """The batch's summary, with at least the `wanted` fields. Its mask is None if all count."""
    mask = class_labels.counted(batch.labels, batch.mask, ignore_index)
    if isinstance(batch.logits, Summary):
        mask = numerics.combine_masks(batch.logits.mask, mask)
    mask = None if mask is None else numerics.drop_if_all_true(backend, mask)
    if isinstance(batch.logits, Summary):
        return replace(batch.logits, mask=mask)
    if temperature is not None:
        xp = backend.xp
        dtype = xp.float64 if arrays_of(batch)[0].dtype == xp.float64 else xp.float32
        temperature = xp.astype(temperature, dtype, copy=False)
    rows = batch.labels, mask, temperature
    if isinstance(batch.logits, Linear):
        results = backend.summarize_head(Reference(backend), batch.logits, rows, None)[0]
    else:
        results = backend.summarize(Reference(backend, wanted), batch.logits, *rows)
    return as_summary(backend, results, mask, count_classes(batch.logits))


def as_summary(backend: Backend, results: Sequence[Array], mask: Array, classes: int) -> Summary:
    fixed = [None if x is None else backend.stop_gradient(x) for x in results[4:8]]
    fields: Any = (*results[:4], *fixed, *results[8:12], mask, {classes: ()})
    return Summary(*fields)


@formula(per_sample=True)
def _summarize_now(backend: Backend, batch: Batch, *, ignore_index: int | None) -> Summary:
    return summarize(backend, batch, ignore_index)


def masks_a_summary(batch: Batch, ignore_index: int | None) -> bool:
    """Whether `summarize` may leave something other than 0 in a masked row."""
    return isinstance(batch.logits, Summary) and not (batch.mask is None and ignore_index is None)


def without_gradient(backend: Backend, batch: Batch) -> Batch:
    """The batch for a metric, which must keep no graph alive."""
    logits = batch.logits
    if isinstance(logits, Summary):
        logits = map_arrays(backend.stop_gradient, logits)
    elif isinstance(logits, Linear):
        layer = logits.hidden, logits.weight, logits.bias
        hidden, weight, bias = [x if x is None else backend.stop_gradient(x) for x in layer]
        logits = Linear(hidden, weight, bias, logits.softcap)
    else:
        logits = backend.stop_gradient(logits)
    return Batch(logits, batch.labels, batch.mask)
