"""The data-parameter curriculum as a torch loss module."""

from typing import Any, cast

import torch
from torch import Tensor

from dualutils._core import validation
from dualutils._core.labels import read_ignore_index
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary
from dualutils._core.types import Across, Array
from dualutils.curriculum import CurriculumState, DataParameters
from dualutils.curriculum._parameters import NO_TABLES, PLAIN
from dualutils.curriculum._step import run_step
from dualutils.torch._stateful import StatefulModule


class CurriculumLoss(StatefulModule[CurriculumState]):
    """A drop-in for cross-entropy that learns temperatures; plain cross-entropy after `eval()`.

    The temperatures are buffers. They save and move with the module, and stay in float32.

    Args:
        data_parameters: The settings, usually from `DataParameters.for_run`.
        label_smoothing: The share of each target that is spread evenly over the classes. As in
            `nn.CrossEntropyLoss`, it also applies after `eval()`.
        ignore_index: A label that marks samples to skip, such as -100.
        class_axis: The axis of the logits that holds the classes; 1 for `(N, C, H, W)`.
        across: The processes that share one state, or False to keep one for each.

    >>> criterion = CurriculumLoss(DataParameters(num_instances=3))
    >>> loss = criterion(torch.tensor([[4.0, 0.0], [4.0, 0.0]]), [0, 1], [0, 2])
    >>> criterion.data_parameters.hardest(criterion.state, 1)
    tensor([2])
    """

    def __init__(
        self,
        data_parameters: DataParameters,
        *,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        class_axis: int = -1,
        across: Across = None,
    ) -> None:
        validation.require_type("data_parameters", data_parameters, DataParameters)
        super().__init__(data_parameters.init, across)
        self.data_parameters = data_parameters
        self.label_smoothing = validation.number("label_smoothing", label_smoothing, 0, 1)
        self.ignore_index, self.class_axis = read_ignore_index(ignore_index), class_axis

    def forward(
        self,
        logits: Tensor | Summary,
        labels: Array,
        indices: Array = None,
        *,
        mask: Array = None,
        batch_size: int | Array = None,
        lr_scale: float | Array = None,
    ) -> Tensor:
        """The loss of a batch, as from `DataParameters.step`. In training, the temperatures move.

        Args:
            logits: `(..., C)` scores, or their summary.
            labels: `(...)` class ids, or soft targets of the logits' shape.
            indices: The position in the dataset of each sample, sequence or image.
            mask: True for the samples that count.
            batch_size: Under gradient accumulation, how many labels count in the whole batch.
            lr_scale: Multiplies the temperatures' learning rates in this step.
        """
        batch = Batch(logits, labels, mask), indices
        options: dict[str, Any] = {
            "batch_size": batch_size,
            "label_smoothing": self.label_smoothing,
            "ignore_index": self.ignore_index,
            "class_axis": self.class_axis,
        }
        if not self.training:
            return cast(Tensor, run_step(PLAIN, NO_TABLES, *batch, **options)[0])
        self._require_across_in_a_job()
        settings = self.data_parameters
        if _is_vmapped():
            validation.warn_once(
                "curriculum under vmap",
                "under torch.vmap, CurriculumLoss uses its temperatures but cannot move them. To "
                "learn them, also call it once on the whole batch's logits",
            )
            return cast(Tensor, run_step(settings, self.state, *batch, learn=False, **options)[0])
        loss, state = run_step(
            settings,
            self.state,
            *batch,
            lr_scale=lr_scale,
            donate=True,
            across=self.across,
            **options,
        )
        self._store(state)
        return cast(Tensor, loss)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Modules that 0.1.0 pickled have none of these.
        added = {"label_smoothing": 0.0, "ignore_index": None, "class_axis": -1}
        state = {"_init": state["data_parameters"].init, **added, **state}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        """The settings, for the module's printed form."""
        return repr(self.data_parameters)


def _is_vmapped() -> bool:
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return False
    functorch = torch._C._functorch
    return any(x.key() == functorch.TransformType.Vmap for x in functorch.get_interpreter_stack())
