"""The curriculum's settings and calls, with their argument checks."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from dualutils._core import collectives, states, validation
from dualutils._core.backends import backend_for
from dualutils._core.dispatch import dispatch
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, ArrayT, HostData
from dualutils.curriculum import _formulas
from dualutils.curriculum._formulas import Batch, CurriculumState


@dataclass(frozen=True, kw_only=True)
class DataParameters:
    """Cross-entropy with learned temperatures, and the optimiser for them, in one call.

    A sample's temperature is `exp(log_class[label]) + exp(log_instance[index])`, over the kinds
    whose count is given; with neither it is 1. Each kind has a learning rate, a starting
    temperature and a weight decay on its log. `bounds` clamps each learned temperature.

    >>> curriculum = DataParameters(num_instances=3, instance_lr=1.0)
    >>> logits, labels, indices = [[4.0, 0.0], [4.0, 0.0]], [0, 1], [0, 2]
    >>> loss, state = curriculum.step(curriculum.init(), logits, labels, indices)
    >>> curriculum.hardest(state, 1).tolist()
    [2]
    """

    num_classes: int | None = None
    num_instances: int | None = None
    class_lr: float = 0.1
    instance_lr: float = 0.1
    class_init: float = 1.0
    instance_init: float = 1.0
    class_decay: float = 0.0
    instance_decay: float = 0.0
    momentum: float = 0.9
    bounds: tuple[float, float] | None = (0.05, 20.0)

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "momentum": validation.number("momentum", self.momentum, 0, 1)
        }
        for name in ("num_classes", "num_instances"):
            if getattr(self, name) is not None:
                checked[name] = validation.integer(name, getattr(self, name), minimum=0)
        for name in ("class_lr", "instance_lr", "class_decay", "instance_decay"):
            checked[name] = validation.number(name, getattr(self, name), 0)
        for name in ("class_init", "instance_init"):
            checked[name] = validation.number(name, getattr(self, name), 0, above=True)
        if self.bounds is not None:
            checked["bounds"] = validation.positive_interval("bounds", self.bounds)
        validation.set_fields(self, **checked)

    def init(self, like: Array = None) -> CurriculumState:
        """Float32 tables on `like`'s device, or on the default backend."""
        low, high = self.bounds or (0.0, math.inf)

        def table(size: int | None, temperature: float | None = None) -> Array:
            value = 0.0 if temperature is None else math.log(min(max(temperature, low), high))
            return None if size is None else np.full(size, value, np.float32)

        state = CurriculumState(
            table(self.num_classes, self.class_init),
            table(self.num_instances, self.instance_init),
            table(self.num_classes),
            table(self.num_instances),
        )
        return states.place(state, like, backend_for(like))

    def step(
        self,
        state: CurriculumState,
        logits: ArrayT | HostData,
        labels: Array,
        indices: Array = None,
        *,
        mask: Array = None,
        batch_size: int | Array = None,
        donate: bool = False,
        across: Across = None,
    ) -> tuple[ArrayT, CurriculumState]:
        """Return the loss, differentiable in `(..., C)` logits, and the updated state.

        `indices` are the samples' positions in the dataset. Only the batch's entries move.
        Under gradient accumulation, pass the whole batch's `batch_size` (over all replicas), and
        the micro-batches' losses add up. With `donate`, the old state must not be used again, and
        the cost does not depend on the tables' size. With `across`, each replica gets the loss
        and the state of the whole batch.
        """
        backend, state, batch = _read(self, state, logits, labels, indices, mask)
        if batch_size is not None:
            batch_size = _read_batch_size(batch.logits, batch_size)
        replicas = collectives.find(backend, across, *batch)
        return _formulas.step(
            backend, state, batch, batch_size, settings=self, donate=donate, replicas=replicas
        )

    def temperature(
        self, state: CurriculumState, labels: ArrayT | HostData, indices: Array = None
    ) -> ArrayT:
        """The temperature that `step` would use for each sample.

        >>> curriculum = DataParameters(num_classes=2, num_instances=5, instance_init=0.5)
        >>> curriculum.temperature(curriculum.init(), [1], [4]).tolist()
        [1.5]
        """
        _require_own(self, state)
        backend, (ids, positions, state) = dispatch(labels=labels, indices=indices, state=state)
        validation.require_kind(backend, "labels", ids, "int")
        shape = tuple(ids.shape[:-1] if ids.ndim > 1 and ids.shape[-1] == 1 else ids.shape)
        ids = validation.sample_ids(backend, "labels", ids, shape)
        if self.num_classes is not None:
            validation.require_in_range(backend, "labels", labels, self.num_classes)
        positions = _read_indices(backend, self, positions, shape, indices, None)
        return cast(ArrayT, _formulas.temperature(backend, state, ids, positions))

    def hardest(self, state: CurriculumState, n: int) -> Array:
        """The indices of the n hottest samples, hottest first: the likeliest wrong labels."""
        _require_own(self, state)
        if self.num_instances is None:
            raise ValueError("hardest needs instance temperatures, but num_instances is None")
        if validation.integer("n", n, minimum=0) > self.num_instances:
            raise ValueError(f"n must be at most num_instances={self.num_instances}, got {n}")
        backend, (table,) = dispatch(state=state.log_instance)
        return _formulas.hottest(backend, table, n=int(n))


def cross_entropy(logits: Array, labels: Array, mask: Array, batch_size: int | Array) -> Array:
    """The adapters' loss in evaluation mode."""
    no_tables = CurriculumState(None, None, None, None)
    return _PLAIN.step(no_tables, logits, labels, mask=mask, batch_size=batch_size)[0]


_PLAIN = DataParameters()


def _require_own(settings: DataParameters, state: CurriculumState) -> None:
    validation.require_state("state", state, CurriculumState)
    for table, size in zip(state, (settings.num_classes, settings.num_instances) * 2, strict=True):
        states.require_shape("state", table, None if size is None else (size,), settings)


def _read(
    settings: DataParameters,
    state: CurriculumState,
    logits: Array,
    labels: Array,
    indices: Array,
    mask: Array,
) -> tuple[Backend, CurriculumState, Batch]:
    _require_own(settings, state)
    backend, (logits, ids, positions, counted, state) = dispatch(
        logits=logits, labels=labels, indices=indices, mask=mask, state=state
    )
    shape = validation.sample_shape(backend, logits)
    if settings.num_classes not in (None, logits.shape[-1]):
        raise ValueError(
            f"logits must have num_classes={settings.num_classes} columns, "
            f"got shape {tuple(logits.shape)}"
        )
    ids = validation.sample_ids(backend, "labels", ids, shape)
    counted = validation.sample_mask(backend, counted, shape)
    validation.require_in_range(backend, "labels", labels, logits.shape[-1], mask)
    positions = _read_indices(backend, settings, positions, shape, indices, mask)
    return backend, state, Batch(logits, ids, positions, counted)


def _read_indices(
    backend: Backend,
    settings: DataParameters,
    positions: Array,
    shape: tuple[int, ...],
    given: Array,
    mask: Array,
) -> Array:
    if settings.num_instances is None:
        return None
    if positions is None:
        raise ValueError("indices must give each sample's position in the dataset, got None")
    positions = validation.sample_ids(backend, "indices", positions, shape)
    validation.require_in_range(backend, "indices", given, settings.num_instances, mask)
    return positions


def _read_batch_size(logits: Array, batch_size: int | Array) -> Array:
    if isinstance(batch_size, (int, float, np.generic)):
        validation.integer("batch_size", batch_size)
    backend, (_, size) = dispatch(logits=logits, batch_size=batch_size)
    validation.require_kind(backend, "batch_size", size, "int")
    if size.ndim != 0:
        raise ValueError(f"batch_size must be a scalar, got shape {tuple(size.shape)}")
    return size
