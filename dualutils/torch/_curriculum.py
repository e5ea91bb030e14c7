"""The curriculum as a torch loss module."""

import functools
from typing import Any, cast

import torch
from torch import Tensor

from dualutils._core import upgrades, validation
from dualutils._core.arrays import to_numpy
from dualutils._core.labels import read_ignore_index
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import Summary
from dualutils._core.types import Across, Array
from dualutils.curriculum import Curriculum, RunParameters
from dualutils.curriculum._base import Numbers
from dualutils.curriculum._parameters import NO_TABLES, PLAIN
from dualutils.torch._recomputation import Memory, is_recomputing
from dualutils.torch._stateful import StatefulModule


class CurriculumLoss(StatefulModule[Any]):
    """A drop-in for cross-entropy that resists wrong labels; plain cross-entropy after `eval()`.

    Its state is in buffers. They save and move with the module, and stay in float32.

    Args:
        data_parameters: The settings, usually from `DataParameters.for_run`.
        label_smoothing: The share of each target that is spread evenly over the classes. As in
            `nn.CrossEntropyLoss`, it also applies after `eval()`.
        ignore_index: A label that marks samples to skip, such as -100.
        class_axis: The axis of the logits that holds the classes; 1 for `(N, C, H, W)`.
        across: The processes that share one state, or False to keep one for each.

    >>> from dualutils.curriculum import DataParameters
    >>> criterion = CurriculumLoss(DataParameters.for_run(3, batch_size=2, epochs=10))
    >>> loss = criterion(torch.tensor([[4.0, 0.0], [4.0, 0.0]]), [0, 1], [0, 2])
    >>> criterion.data_parameters.hardest(criterion.state, 1)
    tensor([2])
    """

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
        super().__init__(data_parameters.init, across)
        self.data_parameters, self._memory = data_parameters, Memory()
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
        """The loss of a batch, as from `DataParameters.step`. In training, the state moves.

        Args:
            logits: `(..., C)` scores, or their summary.
            labels: `(...)` class ids, or soft targets of the logits' shape.
            indices: The position in the dataset of each sample, sequence or image.
            mask: True for the samples that count.
            batch_size: Under gradient accumulation, how many labels count in the whole batch.
            lr_scale: Multiplies the temperatures' learning rates in this step.
        """
        numbers = Numbers(batch_size, self.label_smoothing, lr_scale)
        batch = Batch(logits, labels, mask), indices, numbers, self.ignore_index, self.class_axis
        if not self.training:
            return cast(Tensor, PLAIN._step(NO_TABLES, *batch, False, None).loss)
        self._require_across_in_a_job()
        if _is_vmapped():
            raise RuntimeError(
                "CurriculumLoss cannot learn under torch.vmap. For per-sample gradients, map "
                "criterion.data_parameters.step(criterion.state, ...)[0], and then call criterion "
                "once on the whole batch's logits"
            )
        step = functools.partial(self.data_parameters._step, self.state, *batch, True, self.across)
        if is_recomputing():
            return cast(Tensor, step(self._memory.recall("CurriculumLoss")).loss)
        position = None if torch.compiler.is_compiling() else self._memory.position()
        is_untuned = isinstance(self.data_parameters, RunParameters)
        if is_untuned and position is not None and self._memory.was_just_given(logits):
            raise ValueError(
                "CurriculumLoss got the same logits twice, and would take one of their labels for "
                "a wrong one. For mixup, make one call with the mixed targets as labels"
            )
        stepped = step()
        self._store(stepped.state)
        if position is not None:
            self._memory.keep(position, stepped.used)
        return cast(Tensor, stepped.loss)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Modules that 0.1.0 pickled have none of these.
        added = {"label_smoothing": 0.0, "ignore_index": None, "class_axis": -1}
        state = {"_init": state["data_parameters"].init, **added, "_memory": Memory(), **state}
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _upgrade(self._buffers, "", self._state_type._fields)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        _upgrade(state_dict, prefix, self._state_type._fields)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def extra_repr(self) -> str:
        """The settings, for the module's printed form."""
        return repr(self.data_parameters)


def _upgrade(tensors: dict[str, Any], prefix: str, fields: tuple[str, ...]) -> None:
    for _, upgrade in upgrades.find(tensors, [prefix + name for name in fields]):
        old = {
            name: x for name in upgrade.old if (x := tensors.pop(prefix + name, None)) is not None
        }
        new = upgrade.convert({name: to_numpy(x) for name, x in old.items()})
        device = old[upgrade.old[0]].device
        tensors |= {prefix + name: torch.as_tensor(x, device=device) for name, x in new.items()}


def _is_vmapped() -> bool:
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return False
    functorch = torch._C._functorch
    return any(x.key() == functorch.TransformType.Vmap for x in functorch.get_interpreter_stack())
