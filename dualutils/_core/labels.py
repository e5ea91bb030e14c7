"""Reading class labels: the `ignore_index=` and `class_axis=` arguments.

After `dispatch`, a call uses `classes_last` and `class_ids`. Its formula then uses `counted`,
with `ignore_index` as a setting, so that JAX runs it in the same program.
"""

from typing import Any

import numpy as np

from dualutils._core import numerics, validation
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

# How far from 1 a row of probabilities may add up. bfloat16 rounds each entry by up to 0.4%.
PROBABILITY_SLACK = 0.01
ARE_PROBABILITIES = (
    "the rows of logits add up to 1, so they are probabilities, which a second softmax would "
    "flatten. Pass the logits, or the probabilities' log"
)
_TOO_MANY_FOR_CHANCE = 4


def read_ignore_index(value: Any) -> int | None:
    """`ignore_index` as a hashable setting."""
    return None if value is None else validation.integer("ignore_index", value, -(2**31))


def classes_last(backend: Backend, x: Array, class_axis: int, name: str = "logits") -> Array:
    """A view of logits, or of targets of their shape, with the classes on the last axis."""
    if type(class_axis) is int and class_axis == -1:
        return x
    validation.require_real(backend, name, x)
    if isinstance(class_axis, bool) or not isinstance(class_axis, (int, np.integer)):
        got = validation.shown("class_axis", class_axis)
        raise TypeError(f"class_axis must be an integer, got {got}")
    if not -x.ndim <= class_axis < x.ndim:
        raise ValueError(f"class_axis={class_axis} is not an axis of {name}, {tuple(x.shape)}")
    axis = int(class_axis) % x.ndim
    return x if axis == x.ndim - 1 else backend.xp.moveaxis(x, axis, -1)


def one_per_sample(labels: Array, shape: tuple[int, ...], class_axis: int) -> Array:
    """Labels of the samples' `shape`. They may come with an axis of 1 in place of the classes."""
    if tuple(labels.shape) == shape:
        return labels
    axis = class_axis % (len(shape) + 1)
    if tuple(labels.shape) == (*shape[:axis], 1, *shape[axis:]):
        return labels[(slice(None),) * axis + (0,)]
    if labels.ndim == len(shape) > 1 and class_axis == -1:
        raise ValueError(
            f"labels must have one value per sample, shape {shape}, got {tuple(labels.shape)}. "
            "If the classes are not on the last axis, pass class_axis="
        )
    return validation.per_sample("labels", labels, shape)


def class_ids(backend: Backend, labels: Array, shape: tuple[int, ...], class_axis: int) -> Array:
    """`one_per_sample` for integer labels, as the backend's index integer."""
    validation.require_kind(backend, "labels", labels, "int")
    return backend.as_index(one_per_sample(labels, shape, class_axis))


def require_known(
    backend: Backend, labels: Any, classes: int, mask: Any, ignore_index: int | None
) -> None:
    """Raise `IndexError` for a label that counts and is no class, if that can be seen for free.

    Pass the caller's own `labels` and `mask`, as for `validation.require_in_range`.
    """
    values = backend.peek(labels)
    if values is None or values.size == 0 or (values.min() >= 0 and values.max() < classes):
        return
    bad = (values < 0) | (values >= classes)
    if ignore_index is not None:
        bad &= values != ignore_index
    position = validation.first_unmasked(backend, bad, mask)
    if position is not None:
        label = values.reshape(-1)[position]
        is_padding = ignore_index is None and label in (-100, -1, 255)
        hint = f"; to skip such samples, pass ignore_index={label}" if is_padding else ""
        raise IndexError(f"labels must be in [0, {classes}), got {label}{hint}")


def refuse_probabilities(backend: Backend, logits: Array) -> None:
    """Raise if the first rows of `(..., C)` logits can be seen for free to be probabilities."""
    values = backend.peek(logits)
    if values is None or values.size < _TOO_MANY_FOR_CHANCE * values.shape[-1]:
        return
    rows = values.flat[: _TOO_MANY_FOR_CHANCE * values.shape[-1]].astype(np.float64)
    sums = rows.reshape(_TOO_MANY_FOR_CHANCE, -1).sum(axis=1) if rows.min() >= 0 else 0
    if np.all(abs(sums - 1) < PROBABILITY_SLACK):
        raise ValueError(ARE_PROBABILITIES)


def counted(labels: Array, mask: Array, ignore_index: int | None) -> Array:
    """`mask` without the ignored labels. None means that every sample counts."""
    return mask if ignore_index is None else numerics.combine_masks(mask, labels != ignore_index)
