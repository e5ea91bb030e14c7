"""The curriculum's settings and calls, with their argument checks."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from dualutils._core import states, validation
from dualutils._core.backends import backend_for, framework_of
from dualutils._core.dispatch import dispatch
from dualutils._core.logits.batches import Batch
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, ArrayT, HostData
from dualutils.curriculum import _batches, _formulas
from dualutils.curriculum._formulas import CurriculumState, RunState, State
from dualutils.curriculum._step import require_own, run_step


@dataclass(frozen=True, kw_only=True)
class DataParameters:
    """Cross-entropy with learned temperatures, and the optimiser for them, in one call.

    Start from `for_run`: the defaults here barely move a sample's temperature. That temperature
    is `exp(log_class[label]) + exp(log_instance[index])`, over the kinds whose count is given.
    With neither it is 1.

    Args:
        num_classes: The number of classes, to learn a temperature for each.
        num_instances: The size of the dataset, to learn a temperature for each sample.
        class_lr: The learning rate of the classes' log temperatures.
        instance_lr: The same for the samples. Their gradients are divided by the batch size.
        class_init: The classes' starting temperature, clamped to `bounds`.
        instance_init: The same for the samples.
        class_decay: The weight decay on the classes' log temperatures.
        instance_decay: The same for the samples.
        momentum: The momentum of both kinds. An entry keeps it from one visit to the next.
        bounds: The `(low, high)` range of each learned temperature, or None.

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
        if framework_of(self.class_lr) or framework_of(self.instance_lr):
            raise TypeError(
                "class_lr and instance_lr must be Python numbers; to schedule them with an "
                "array, pass it to step as lr_scale="
            )
        for name in ("class_lr", "instance_lr", "class_decay", "instance_decay"):
            checked[name] = validation.number(name, getattr(self, name), 0)
        for name in ("class_init", "instance_init"):
            checked[name] = validation.number(name, getattr(self, name), 0, above=True)
        if self.bounds is not None:
            checked["bounds"] = validation.positive_interval("bounds", self.bounds)
        validation.set_fields(self, **checked)

    @staticmethod
    def for_run(num_instances: int, *, batch_size: int, epochs: float) -> "RunParameters":
        """Settings that learn a temperature for each sample, and need no tuning.

        Args:
            num_instances: The size of the dataset.
            batch_size: How many samples (or sequences, or images) one optimiser step sees, over
                all replicas and micro-batches.
            epochs: How many times the run will see each sample.

        Returns:
            The settings. `dataclasses.replace` changes any of them.

        >>> DataParameters.for_run(50_000, batch_size=128, epochs=80).instance_lr
        4.0
        """
        batch_size = validation.integer("batch_size", batch_size)
        epochs = validation.number("epochs", epochs, 0, above=True)
        if epochs <= 2:
            validation.warn_once(
                "curriculum for a short run",
                f"with epochs={epochs:g} the curriculum does next to nothing, since a temperature "
                "moves once a visit, and acts on the next. Train for longer, or use cross-entropy",
            )
        num_instances = validation.integer("num_instances", num_instances, minimum=0)
        return RunParameters(
            num_instances=num_instances,
            instance_lr=400 / (epochs + 20),
            window=max(min(num_instances // 2, 16_384), batch_size, 256),
        )

    def init(self, like: Array = None) -> CurriculumState:
        """A new state, with float32 tables.

        Args:
            like: An array whose backend and device the state takes. Without it, the state is on
                the default backend, and the first step moves it to the logits.
        """
        return states.place(self._new_tables(0.0), like, backend_for(like))

    def _new_tables(self, instance_velocity: float) -> CurriculumState:
        low, high = self.bounds or (0.0, math.inf)

        def log_of(temperature: float) -> float:
            return math.log(min(max(temperature, low), high))

        def table(size: int | None, value: float) -> Array:
            return None if size is None else np.full(size, value, np.float32)

        return CurriculumState(
            table(self.num_classes, log_of(self.class_init)),
            table(self.num_instances, log_of(self.instance_init)),
            table(self.num_classes, 0.0),
            table(self.num_instances, instance_velocity),
        )

    def step(
        self,
        state: State,
        logits: ArrayT | HostData,
        labels: Array,
        indices: Array = None,
        *,
        mask: Array = None,
        batch_size: int | Array = None,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        class_axis: int = -1,
        lr_scale: float | Array = None,
        donate: bool = False,
        across: Across = None,
    ) -> tuple[ArrayT, State]:
        """Compute a batch's loss, and move the temperatures that it used.

        Args:
            state: From `init` or the last step.
            logits: `(..., C)` scores, or their `logits.Summary`. Softmax temperatures and soft
                targets need the scores.
            labels: `(...)` class ids, or soft targets of the logits' shape, as mixup gives.
            indices: Each sample's position in the dataset, if `num_instances` is set. They may
                cover only the leading axes, so that a sequence or image has one index.
            mask: True for the samples that count, aligned with their leading axes.
            batch_size: Under gradient accumulation, how many labels count in the whole batch,
                over all replicas. The micro-batches' losses then add up.
            label_smoothing: The share of each target that is spread evenly over the classes.
            ignore_index: A label that marks samples to skip, such as -100.
            class_axis: The axis of `logits` that holds the classes; 1 for `(N, C, H, W)`.
            lr_scale: A number or scalar array that multiplies both learning rates in this step.
            donate: Give up `state`, so that the cost does not depend on the tables' size.
            across: The replicas that share the batch. Each gets the whole loss and state.

        Returns:
            The scalar loss, differentiable in `logits`, and the new state.

        Raises:
            IndexError: If a label or index that counts is out of range, and is on the host.
        """
        loss, state = run_step(
            self,
            state,
            Batch(logits, labels, mask),
            indices,
            batch_size=batch_size,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            class_axis=class_axis,
            lr_scale=lr_scale,
            donate=donate,
            across=across,
        )
        return cast(ArrayT, loss), state

    def temperature(
        self, state: CurriculumState | RunState, labels: ArrayT | HostData, indices: Array = None
    ) -> ArrayT:
        """The temperature that `step` would use for each sample.

        Args:
            state: From `init` or `step`.
            labels: `(...)` class ids.
            indices: The samples' positions in the dataset, as for `step`.

        Returns:
            The `(...)` temperatures.

        >>> curriculum = DataParameters(num_classes=2, num_instances=5, instance_init=0.5)
        >>> curriculum.temperature(curriculum.init(), [1], [4]).tolist()
        [1.5]
        """
        require_own(self, state)
        backend, (ids, positions, state) = dispatch(labels=labels, indices=indices, state=state)
        validation.require_kind(backend, "labels", ids, "int")
        shape = tuple(ids.shape[:-1] if ids.ndim > 1 and ids.shape[-1] == 1 else ids.shape)
        ids = validation.sample_ids(backend, "labels", ids, shape)
        if self.num_classes is not None:
            validation.require_in_range(backend, "labels", labels, self.num_classes)
        if self.num_instances is not None:
            positions = _batches.read_indices(backend, positions, shape)
            validation.require_in_range(backend, "indices", indices, self.num_instances)
        return cast(ArrayT, _formulas.temperature(backend, state, ids, positions))

    def hardest(self, state: CurriculumState | RunState, n: int) -> Array:
        """The samples with the highest temperatures. `LabelAudit` finds wrong labels better.

        Samples that tie are listed by index. If the state is on the host, a tie warns.

        Args:
            state: From `init` or `step`.
            n: How many samples to list.

        Returns:
            Their `(n,)` indices, hottest first.
        """
        require_own(self, state)
        if self.num_instances is None:
            raise ValueError("hardest needs instance temperatures, but num_instances is None")
        if validation.integer("n", n, minimum=0) > self.num_instances:
            raise ValueError(f"n must be at most num_instances={self.num_instances}, got {n}")
        backend, (table,) = dispatch(state=state.log_instance)
        found = _formulas.hottest(backend, table, n=int(n))
        _warn_of_ties(backend, table, found)
        return found


# A class of its own, because checkpoints hold a `DataParameters` by the fields that it has.
@dataclass(frozen=True, kw_only=True)
class RunParameters(DataParameters):
    """What `DataParameters.for_run` returns: the same calls, on a `RunState`.

    Each sample adds up its excess: its loss minus the entropy of its prediction. It heats once
    that sum is above `patience`, but only while the model is memorising its labels.

    Args:
        momentum: At 1, the velocity is the sum of all that a sample has shown.
        bounds: The floor stops easy samples from amplifying their gradients, which wrecks
            training. The ceiling is high because Adam scales small gradients back up.
        patience: The sum, in nats, that a sample may reach and stay cold.
        window: About how many of the latest samples tell whether the model is memorising.
    """

    momentum: float = 1.0
    bounds: tuple[float, float] | None = (1.0, 100_000.0)
    patience: float = 0.8
    window: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_classes is not None or self.num_instances is None:
            raise ValueError(
                "RunParameters learns a temperature for each sample alone, so it needs "
                "num_instances and no num_classes. For class temperatures, use DataParameters"
            )
        validation.set_fields(
            self,
            patience=validation.number("patience", self.patience, 0),
            window=validation.integer("window", self.window),
        )

    def init(self, like: Array = None) -> RunState:  # type: ignore[override]
        """A new state, with float32 tables.

        Args:
            like: An array whose backend and device the state takes, as for `DataParameters`.
        """
        tables = self._new_tables(self.patience)
        return states.place(RunState(*tables, np.zeros(3, np.float32)), like, backend_for(like))


PLAIN, NO_TABLES = DataParameters(), CurriculumState(None, None, None, None)
"""The settings and state that give cross-entropy, for the adapters' evaluation mode."""


def _warn_of_ties(backend: Backend, table: Array, found: Array) -> None:
    values, indices = backend.peek(table), backend.peek(found)
    if values is None or indices is None or indices.size == 0:
        return
    at_top, at_cut = (int((values == values[i]).sum()) for i in indices[[0, -1]])
    left_out = (values >= values[indices[-1]]).sum() > indices.size
    if at_top > 1 or left_out:
        validation.warn_once(
            "tied temperatures",
            f"{at_top if at_top > 1 else at_cut} samples tie in temperature, so hardest lists them "
            "by index. To rank wrong labels, use dualutils.curriculum.LabelAudit",
        )
