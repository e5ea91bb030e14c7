"""The curriculum as an NNX loss module."""

from typing import Any

import jax
import numpy as np

from dualutils._core import upgrades, validation
from dualutils._core.backends import use_backend
from dualutils._core.labels import read_ignore_index
from dualutils._core.logits.summary import Summary
from dualutils._core.types import Across, Array
from dualutils.curriculum import Curriculum
from dualutils.curriculum._parameters import NO_TABLES, PLAIN
from dualutils.flax._stateful import StatefulModule
from dualutils.flax._versions import get_value


class CurriculumLoss(StatefulModule[Any]):
    """A drop-in for cross-entropy that resists wrong labels; plain cross-entropy after `eval()`.

    Like any NNX module that changes, it must be an argument of each transform around its call.

    Args:
        data_parameters: The settings, usually from `DataParameters.for_run`.
        label_smoothing: The share of each target that is spread evenly over the classes. It also
            applies after `eval()`.
        ignore_index: A label that marks samples to skip, such as -100.
        class_axis: The axis of the logits that holds the classes.
        across: The mapped axis whose replicas share one state.

    >>> from dualutils.curriculum import DataParameters
    >>> criterion = CurriculumLoss(DataParameters.for_run(3, batch_size=2, epochs=10))
    >>> loss = criterion(jax.numpy.array([[4.0, 0.0], [4.0, 0.0]]), [0, 1], [0, 2])
    >>> criterion.data_parameters.hardest(criterion.state, 1).tolist()
    [2]
    """

    # Modules that 0.1.0 pickled fall back on these.
    label_smoothing: float = 0.0
    ignore_index: int | None = None
    class_axis: int = -1

    def __init__(
        self,
        data_parameters: Curriculum,
        *,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        class_axis: int = -1,
        across: Across = None,
    ) -> None:
        validation.require_type("data_parameters", data_parameters, Curriculum)
        with use_backend("jax"):
            super().__init__(data_parameters.init(), across)
        self.data_parameters = data_parameters
        self.label_smoothing = validation.number("label_smoothing", label_smoothing, 0, 1)
        self.ignore_index, self.class_axis = read_ignore_index(ignore_index), class_axis

    def __call__(
        self,
        logits: jax.Array | Summary,
        labels: Array,
        indices: Array = None,
        *,
        mask: Array = None,
        batch_size: int | Array = None,
        lr_scale: float | Array = None,
    ) -> jax.Array:
        """The loss of a batch, as from `DataParameters.step`. In training, the state moves.

        Args:
            logits: `(..., C)` scores, or their summary.
            labels: `(...)` class ids, or soft targets of the logits' shape.
            indices: The position in the dataset of each sample, sequence or image.
            mask: True for the samples that count.
            batch_size: Under gradient accumulation, how many labels count in the whole batch.
            lr_scale: Multiplies the temperatures' learning rates in this step. It may be traced.
        """
        if any(upgrades.find(vars(self), self._state_type._fields)):
            raise ValueError(
                "this module was updated with the state of an earlier release. Save that state, "
                "and load it with dualutils.checkpoint.load(path, like=nnx.state(module))"
            )
        options: dict[str, Any] = {
            "mask": mask,
            "batch_size": batch_size,
            "label_smoothing": self.label_smoothing,
            "ignore_index": self.ignore_index,
            "class_axis": self.class_axis,
        }
        if self.deterministic:
            loss, _ = PLAIN.step(NO_TABLES, logits, labels, **options)
        else:
            options.update(lr_scale=lr_scale, donate=True, across=self.across)
            loss, state = self.data_parameters.step(self.state, logits, labels, indices, **options)
            self._store(state)
        return loss

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        for _, upgrade in upgrades.find(attributes, self._state_type._fields):
            old = {
                x: np.asarray(get_value(attributes[x]))
                for x in upgrade.old
                if attributes[x] is not None
            }
            for name in upgrade.old:
                delattr(self, name)
            self._hold(self._state_type(**upgrade.convert(old)))
