"""The data-parameter curriculum as an NNX loss module."""

from typing import cast

import jax

from dualutils._core import validation
from dualutils._core.backends import use_backend
from dualutils._core.types import Across, Array
from dualutils.curriculum import CurriculumState, DataParameters
from dualutils.curriculum._parameters import cross_entropy
from dualutils.flax._stateful import StatefulModule


class CurriculumLoss(StatefulModule[CurriculumState]):
    """A drop-in for cross-entropy that learns temperatures; plain cross-entropy after `eval()`.

    Like any NNX module that changes, it must be an argument of each transform around its call.

    >>> criterion = CurriculumLoss(DataParameters(num_instances=3))
    >>> loss = criterion(jax.numpy.array([[4.0, 0.0], [4.0, 0.0]]), [0, 1], [0, 2])
    >>> criterion.data_parameters.hardest(criterion.state, 1).tolist()
    [2]
    """

    def __init__(self, data_parameters: DataParameters, *, across: Across = None) -> None:
        validation.require_type("data_parameters", data_parameters, DataParameters)
        with use_backend("jax"):
            super().__init__(data_parameters.init(), across)
        self.data_parameters = data_parameters

    def __call__(
        self,
        logits: jax.Array,
        labels: Array,
        indices: Array = None,
        *,
        mask: Array = None,
        batch_size: int | Array = None,
    ) -> jax.Array:
        """The loss of a batch; the arguments are those of `DataParameters.step`."""
        if self.deterministic:
            loss = cross_entropy(logits, labels, mask, batch_size)
        else:
            options = {"mask": mask, "batch_size": batch_size, "across": self.across}
            step = self.data_parameters.step
            loss, state = step(self.state, logits, labels, indices, donate=True, **options)
            self._store(state)
        return cast(jax.Array, loss)
