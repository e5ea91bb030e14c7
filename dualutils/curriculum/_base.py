"""What the two rules share: their calls, and the checks of those calls' arguments."""

from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from dualutils._core import collectives, validation
from dualutils._core.dispatch import dispatch
from dualutils._core.labels import read_ignore_index
from dualutils._core.logits import batches, loss
from dualutils._core.logits.batches import Batch
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, ArrayT, HostData
from dualutils.curriculum import _batches

State = TypeVar("State")


class Numbers(NamedTuple):
    """What a user may change in every step, and so is data to a compiled one. None is unused."""

    batch_size: Array
    label_smoothing: Array
    lr_scale: Array


class Stepped(NamedTuple):
    loss: Array
    state: Any
    used: Any  # All that the loss took from the old state.


class Curriculum:
    """A loss that learns which labels to trust: `DataParameters`, or what its `for_run` gives."""

    num_instances: int | None

    def init(self, like: Array = None) -> Any:
        """A new state.

        Args:
            like: An array whose backend and device the state takes. Without it, the state is on
                the default backend, and the first step moves it to the logits.
        """
        raise NotImplementedError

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
        """Compute a batch's loss, and learn from it.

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
            lr_scale: A number or scalar array that multiplies the temperatures' learning rates
                in this step. `for_run` has none.
            donate: Give up `state`, so that the cost does not depend on the tables' size.
            across: The replicas that share the batch. Each gets the whole loss and state.

        Returns:
            The scalar loss, differentiable in `logits`, and the new state.

        Raises:
            IndexError: If a label or index that counts is out of range, and is on the host.
        """
        numbers = Numbers(batch_size, label_smoothing, lr_scale)
        given = Batch(logits, labels, mask)
        stepped = self._step(
            state, given, indices, numbers, ignore_index, class_axis, donate, across
        )
        return cast(ArrayT, stepped.loss), stepped.state

    def _step(
        self,
        state: Any,
        given: Batch,
        indices: Array,
        numbers: Numbers,
        ignore_index: int | None,
        class_axis: int,
        donate: bool,
        across: Across,
        used: Any = None,
    ) -> Stepped:
        """With `used` from an earlier step, it gives that step's loss again and learns nothing."""
        ignore_index = read_ignore_index(ignore_index)
        backend, batch, indices, state = _batches.read(
            given,
            indices,
            self._own(state),
            num_instances=self.num_instances,
            ignore_index=ignore_index,
            class_axis=class_axis,
            allow_soft=True,
        )
        numbers = Numbers(
            loss.read_batch_size(numbers.batch_size, batch.labels),
            validation.number("label_smoothing", numbers.label_smoothing, 0, 1) or None,
            _read_lr_scale(numbers.lr_scale, batch.labels),
        )
        replicas = collectives.find(backend, across, *batches.arrays_of(batch), indices)
        options = {"ignore_index": ignore_index, "donate": donate, "replicas": replicas}
        return self._run(backend, state, batch, indices, numbers, used, options)

    def temperature(self, state: Any, labels: ArrayT | HostData, indices: Array = None) -> ArrayT:
        """The temperature that `step` would use for each sample.

        Under `for_run` it is 1, or infinite for a sample that is left out.

        Args:
            state: From `init` or `step`.
            labels: `(...)` class ids.
            indices: The samples' positions in the dataset, as for `step`.

        Returns:
            The `(...)` temperatures.

        >>> from dualutils.curriculum import DataParameters
        >>> curriculum = DataParameters(num_classes=2, class_init=0.5)
        >>> curriculum.temperature(curriculum.init(), [1]).tolist()
        [0.5]
        """
        state = self._own(state)
        backend, (ids, positions, state) = dispatch(labels=labels, indices=indices, state=state)
        validation.require_kind(backend, "labels", ids, "int")
        shape = tuple(ids.shape[:-1] if ids.ndim > 1 and ids.shape[-1] == 1 else ids.shape)
        ids = validation.sample_ids(backend, "labels", ids, shape)
        if self.num_instances is not None:
            positions = _batches.read_indices(backend, positions, shape)
            validation.require_in_range(backend, "indices", indices, self.num_instances)
        return cast(ArrayT, self._temperature(backend, state, labels, ids, positions))

    def hardest(self, state: Any, n: int) -> Array:
        """The samples that the model has found hardest to fit.

        They have the highest temperatures or, under `for_run`, the lowest margins.

        Args:
            state: From `init` or `step`.
            n: How many samples to list.

        Returns:
            Their `(n,)` indices, the hardest first.
        """
        state = self._own(state)
        if self.num_instances is None:
            raise ValueError("hardest needs instance temperatures, but num_instances is None")
        if validation.integer("n", n, minimum=0) > self.num_instances:
            raise ValueError(f"n must be at most num_instances={self.num_instances}, got {n}")
        backend, (state,) = dispatch(state=state)
        return self._hardest(backend, state, int(n))

    def _own(self, state: Any) -> Any:
        """`state`, if it is of these settings."""
        raise NotImplementedError

    def _run(
        self,
        backend: Backend,
        state: Any,
        batch: Batch,
        indices: Array,
        numbers: Numbers,
        used: Any,
        options: dict[str, Any],
    ) -> Stepped:
        raise NotImplementedError

    def _temperature(
        self, backend: Backend, state: Any, given: Any, labels: Array, indices: Array
    ) -> Array:
        raise NotImplementedError

    def _hardest(self, backend: Backend, state: Any, n: int) -> Array:
        raise NotImplementedError


def _read_lr_scale(lr_scale: float | Array, like: Array) -> float | Array:
    if lr_scale is None:
        return 1.0
    if isinstance(lr_scale, (int, float, np.generic)):
        return validation.number("lr_scale", lr_scale, 0)
    backend, scale = loss.read_scalar("lr_scale", lr_scale, like)
    validation.require_kind(backend, "lr_scale", scale, "float", "int")
    return backend.widen(backend.stop_gradient(scale))
