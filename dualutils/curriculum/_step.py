"""Checking the arguments of a curriculum step, and running it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dualutils._core import collectives, states, validation
from dualutils._core.labels import read_ignore_index
from dualutils._core.logits import batches, loss
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.types import Across, Array
from dualutils.curriculum import _batches, _formulas
from dualutils.curriculum._formulas import CurriculumState, Rates, RunState, State

if TYPE_CHECKING:
    from dualutils.curriculum._parameters import DataParameters


def run_step(
    settings: DataParameters,
    state: State,
    given: Batch,
    indices: Array,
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
    ignore_index, window = read_ignore_index(ignore_index), _window_of(settings)
    learns = settings.num_classes is not None or settings.num_instances is not None
    if isinstance(given.logits, Summary) and learns and window is None:
        validation.refuse_summary("DataParameters with softmax temperatures (unlike for_run)")
    backend, batch, indices, state = _batches.read(
        given,
        indices,
        state,
        num_instances=settings.num_instances,
        ignore_index=ignore_index,
        class_axis=class_axis,
        allow_soft=True,
    )
    if settings.num_classes not in (None, count_classes(batch.logits)):
        raise ValueError(
            f"logits must have num_classes={settings.num_classes} entries on "
            f"class_axis={class_axis}, got {count_classes(batch.logits)}"
        )
    return _formulas.step(
        backend,
        state,
        batch,
        indices,
        loss.read_batch_size(batch_size, batch.labels),
        _read_rates(settings, batch.labels, label_smoothing, lr_scale),
        momentum=settings.momentum,
        bounds=settings.bounds,
        window=window,
        ignore_index=ignore_index,
        learn=learn,
        donate=donate,
        replicas=collectives.find(backend, across, *batches.arrays_of(batch), indices),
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
    settings: DataParameters, like: Array, label_smoothing: float, lr_scale: float | Array
) -> Rates:
    scale: Array = 1.0
    if isinstance(lr_scale, (int, float, np.generic)):
        scale = validation.number("lr_scale", lr_scale, 0)
    elif lr_scale is not None:
        backend, scale = loss.read_scalar("lr_scale", lr_scale, like)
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
