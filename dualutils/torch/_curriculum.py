"""The data-parameter curriculum as a torch loss module."""

from typing import Any, cast

from torch import Tensor

from dualutils._core import validation
from dualutils._core.types import Across, Array
from dualutils.curriculum import CurriculumState, DataParameters
from dualutils.curriculum._parameters import cross_entropy
from dualutils.torch._stateful import StatefulModule


class CurriculumLoss(StatefulModule[CurriculumState]):
    """A drop-in for cross-entropy that learns temperatures; plain cross-entropy after `eval()`.

    >>> import torch
    >>> criterion = CurriculumLoss(DataParameters(num_instances=3))
    >>> loss = criterion(torch.tensor([[4.0, 0.0], [4.0, 0.0]]), [0, 1], [0, 2])
    >>> criterion.data_parameters.hardest(criterion.state, 1)
    tensor([2])
    """

    def __init__(self, data_parameters: DataParameters, *, across: Across = None) -> None:
        validation.require_type("data_parameters", data_parameters, DataParameters)
        super().__init__(data_parameters.init, across)
        self.data_parameters = data_parameters

    def forward(
        self,
        logits: Tensor,
        labels: Array,
        indices: Array = None,
        *,
        mask: Array = None,
        batch_size: int | Array = None,
    ) -> Tensor:
        """The loss of a batch; the arguments are those of `DataParameters.step`."""
        if not self.training:
            return cast(Tensor, cross_entropy(logits, labels, mask, batch_size))
        self._require_across_in_a_job()
        loss, state = self.data_parameters.step(
            self.state,
            logits,
            labels,
            indices,
            mask=mask,
            batch_size=batch_size,
            donate=True,
            across=self.across,
        )
        self._store(state)
        return loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Modules that 0.1.0 pickled have no `_init`.
        super().__setstate__({"_init": state["data_parameters"].init, **state})

    def extra_repr(self) -> str:
        return repr(self.data_parameters)
