"""The settings of the paper's data parameters."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualutils._core import states, validation
from dualutils._core.backends import backend_for, framework_of
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.curriculum import _run, _temperatures
from dualutils.curriculum._base import Curriculum, Numbers, Stepped
from dualutils.curriculum._run import RunParameters
from dualutils.curriculum._temperatures import CurriculumState, Rates


@dataclass(frozen=True, kw_only=True)
class DataParameters(Curriculum):
    """Cross-entropy with learned temperatures, and the optimiser for them, in one call.

    This is the paper's rule, whose rates need tuning. `for_run` gives one that needs none. A
    sample's temperature is `exp(log_class[label]) + exp(log_instance[index])`, over the kinds whose
    count is given. With neither it is 1.

    Args:
        num_classes: The number of classes, to learn a temperature for each.
        num_instances: The size of the dataset, to learn a temperature for each sample.
        class_lr: The learning rate of the classes' log temperatures.
        instance_lr: The same for the samples. Their gradients are divided by the batch size,
            so no rate suits every run, and `num_instances` needs one.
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
    instance_lr: float | None = None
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
        if self.instance_lr is not None:
            checked["instance_lr"] = validation.number("instance_lr", self.instance_lr, 0)
        elif self.num_instances is not None:
            raise ValueError(
                "num_instances needs an instance_lr, since no rate suits every run. For a rule "
                "that needs no tuning, use DataParameters.for_run"
            )
        for name in ("class_lr", "class_decay", "instance_decay"):
            checked[name] = validation.number(name, getattr(self, name), 0)
        for name in ("class_init", "instance_init"):
            checked[name] = validation.number(name, getattr(self, name), 0, above=True)
        if self.bounds is not None:
            checked["bounds"] = validation.positive_interval("bounds", self.bounds)
        validation.set_fields(self, **checked)

    @staticmethod
    def for_run(num_instances: int, *, batch_size: int, epochs: float) -> RunParameters:
        """A rule that leaves out wrong labels once the model memorises, and needs no tuning.

        It holds up to a tenth of the samples out of the loss for half of the run. With fewer than
        8 epochs or 200 samples, it is plain cross-entropy.

        Args:
            num_instances: The size of the dataset.
            batch_size: How many samples (or sequences, or images) one optimiser step sees, over
                all replicas and micro-batches.
            epochs: How many times the loss will be given each sample.

        Returns:
            The settings, with the same calls as these.

        >>> DataParameters.for_run(10_000, batch_size=128, epochs=80)
        RunParameters(num_instances=10000, batch_size=128, epochs=80.0, held_out=0.1)
        """
        epochs = validation.number("epochs", epochs, 0, above=True)
        size = validation.integer("num_instances", num_instances, minimum=0)
        held_out = _run.held_out_share(size, epochs)
        if held_out == 0:
            validation.warn_once(
                "curriculum for a short run",
                f"the loss is plain cross-entropy, since it takes {_run.FEWEST_EPOCHS} epochs and "
                f"{_run.FEWEST_SAMPLES} samples to tell wrong labels from those not learned yet",
            )
        return RunParameters(
            num_instances=size, batch_size=batch_size, epochs=epochs, held_out=held_out
        )

    def init(self, like: Array = None) -> CurriculumState:
        """A new state, with float32 tables.

        Args:
            like: An array whose backend and device the state takes. Without it, the state is on
                the default backend, and the first step moves it to the logits.
        """
        low, high = self.bounds or (0.0, math.inf)

        def log_of(temperature: float) -> float:
            return math.log(min(max(temperature, low), high))

        def table(size: int | None, value: float) -> Array:
            return None if size is None else np.full(size, value, np.float32)

        state = CurriculumState(
            table(self.num_classes, log_of(self.class_init)),
            table(self.num_instances, log_of(self.instance_init)),
            table(self.num_classes, 0.0),
            table(self.num_instances, 0.0),
        )
        return states.place(state, like, backend_for(like))

    def _own(self, state: Any) -> CurriculumState:
        own = validation.require_state("state", state, CurriculumState)
        for table, size in zip(own, [self.num_classes, self.num_instances] * 2, strict=True):
            states.require_shape("state", table, None if size is None else (size,), self)
        return own

    def _run(
        self,
        backend: Backend,
        state: CurriculumState,
        batch: Batch,
        indices: Array,
        numbers: Numbers,
        used: Any,
        options: dict[str, Any],
    ) -> Stepped:
        rates = {}
        if self.num_classes is not None:
            rates["class"] = Rates(self.class_lr * numbers.lr_scale, self.class_decay or None)
        if self.num_instances is not None:
            rates["instance"] = Rates(
                self.instance_lr * numbers.lr_scale, self.instance_decay or None
            )
        if len(rates) > 0 and isinstance(batch.logits, Summary):
            validation.refuse_summary("DataParameters with softmax temperatures (unlike for_run)")
        if self.num_classes not in (None, count_classes(batch.logits)):
            raise ValueError(
                f"logits must have num_classes={self.num_classes} entries on their class_axis, "
                f"got {count_classes(batch.logits)}"
            )
        settings = {"momentum": self.momentum, "bounds": self.bounds, **options}
        return _temperatures.step(backend, state, batch, indices, numbers, rates, used, **settings)

    def _temperature(
        self, backend: Backend, state: CurriculumState, given: Any, labels: Array, indices: Array
    ) -> Array:
        if self.num_classes is not None:
            validation.require_in_range(backend, "labels", given, self.num_classes)
        return _temperatures.temperature(backend, state, labels, indices)

    def _hardest(self, backend: Backend, state: CurriculumState, n: int) -> Array:
        return _temperatures.hottest(backend, state, n=n)


PLAIN, NO_TABLES = DataParameters(), CurriculumState(None, None, None, None)
"""The settings and state that give cross-entropy, for the adapters' evaluation mode."""
