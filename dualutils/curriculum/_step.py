"""Checking the arguments of a curriculum step, and running it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dualutils._core import collectives, states, validation
from dualutils._core.dispatch import dispatch
from dualutils._core.labels import read_ignore_index
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array
from dualutils.curriculum import _batches, _formulas
from dualutils.curriculum._batches import Batch
from dualutils.curriculum._formulas import CurriculumState, Rates, RunState, State

if TYPE_CHECKING:
    from dualutils.curriculum._parameters import DataParameters


def run_step(
    settings: DataParameters,
    state: State,
    given: Batch,
    *,
    batch_size: int | Array,
    label_smoothing: float,
    ignore_index: int | None,
    class_axis: int,
    lr_scale: float | Array = None,
    learn: bool = True,
    donate: bool = False,
    across: Across = None,
) -> tuple[Array, State]:
    """`DataParameters.step`. Without `learn`, the temperatures are used but stay as they are."""
    require_own(settings, state)
    backend, (logits, labels, indices, mask, state) = dispatch(
        logits=given.logits,
        labels=given.labels,
        indices=given.indices,
        mask=given.mask,
        state=state,
    )
    ignore_index = read_ignore_index(ignore_index)
    batch = _batches.read(
        backend,
        Batch(logits, labels, indices, mask),
        given,
        num_classes=settings.num_classes,
        num_instances=settings.num_instances,
        ignore_index=ignore_index,
        class_axis=class_axis,
        allow_soft=True,
    )
    if batch_size is not None:
        batch_size = _read_batch_size(batch.logits, batch_size)
    return _formulas.step(
        backend,
        state,
        batch,
        batch_size,
        _read_rates(settings, batch.logits, label_smoothing, lr_scale),
        momentum=settings.momentum,
        bounds=settings.bounds,
        window=_window_of(settings),
        ignore_index=ignore_index,
        learn=learn,
        donate=donate,
        replicas=collectives.find(backend, across, *batch),
    )


def _window_of(settings: DataParameters) -> int | None:
    return getattr(settings, "window", None)


def require_own(settings: DataParameters, state: CurriculumState | RunState) -> None:
    sizes = [settings.num_classes, settings.num_instances] * 2
    if _window_of(settings) is None:
        validation.require_state("state", state, CurriculumState)
    else:
        validation.require_state("state", state, RunState)
        sizes.append(3)
    for table, size in zip(state, sizes, strict=True):
        states.require_shape("state", table, None if size is None else (size,), settings)


def _read_rates(
    settings: DataParameters, logits: Array, label_smoothing: float, lr_scale: float | Array
) -> Rates:
    scale: Array = 1.0
    if isinstance(lr_scale, (int, float, np.generic)):
        scale = validation.number("lr_scale", lr_scale, 0)
    elif lr_scale is not None:
        backend, scale = _read_scalar("lr_scale", lr_scale, logits)
        validation.require_kind(backend, "lr_scale", scale, "float", "int")
        scale = backend.widen(backend.stop_gradient(scale))
    return Rates(
        lrs=(
            None if settings.num_classes is None else settings.class_lr * scale,
            None if settings.num_instances is None else settings.instance_lr * scale,
        ),
        decays=(settings.class_decay or None, settings.instance_decay or None),
        label_smoothing=validation.number("label_smoothing", label_smoothing, 0, 1) or None,
    )


def _read_batch_size(logits: Array, batch_size: int | Array) -> int | Array:
    if isinstance(batch_size, (int, float, np.generic)):
        return validation.integer("batch_size", batch_size)
    backend, size = _read_scalar("batch_size", batch_size, logits)
    validation.require_kind(backend, "batch_size", size, "int")
    return size


def _read_scalar(name: str, value: Array, logits: Array) -> tuple[Backend, Array]:
    backend, (_, scalar) = dispatch(logits=logits, **{name: value})
    if scalar.ndim != 0:
        raise ValueError(f"{name} must be a scalar, got shape {tuple(scalar.shape)}")
    return backend, scalar
