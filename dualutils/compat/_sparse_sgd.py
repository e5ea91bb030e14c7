"""The optimiser of Data Parameters. Importing this module imports torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from dualutils._core import validation


class SparseSGD(torch.optim.Optimizer):
    """torch's SGD, for tables of which a batch uses only some entries.

    Args:
        params: The tensors to optimise, or dicts that describe groups of them.
        lr: The learning rate.
        momentum: As in `torch.optim.SGD`.
        dampening: As in `torch.optim.SGD`.
        weight_decay: Must be 0, as it would move every entry.
        nesterov: As in `torch.optim.SGD`.
        skip_update_zero_grad: Whether an entry whose gradient is 0 keeps its value and momentum.

    >>> table = torch.zeros(2, requires_grad=True)
    >>> optimizer = SparseSGD([table], lr=1, momentum=0.5, skip_update_zero_grad=True)
    >>> for gradient in ([1.0, 1.0], [1.0, 0.0]):
    ...     table.grad = torch.tensor(gradient)
    ...     optimizer.step()
    >>> table.tolist()
    [-2.5, -1.0]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        skip_update_zero_grad: bool = False,
    ) -> None:
        defaults = {
            "lr": validation.number("lr", lr, 0),
            "momentum": validation.number("momentum", momentum, 0),
            "dampening": validation.number("dampening", dampening),
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "skip_update_zero_grad": skip_update_zero_grad,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group`, a dict of "params" and any settings of their own."""
        _require_supported(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state.

        Args:
            state_dict: That of this class, or of `torch.optim.SGD`, as the original saves it. That
                one does not say whether to skip, so each group stays as it is in this.
        """
        groups = [dict(group) for group in state_dict["param_groups"]]
        for saved, own in zip(groups, self.param_groups, strict=False):
            saved.setdefault("skip_update_zero_grad", own["skip_update_zero_grad"])
            _require_supported(self.defaults | saved)
        super().load_state_dict({**state_dict, "param_groups": groups})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move the parameters. A `closure` is called first, and its loss is returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._move(param, param.grad, group)
        return loss

    @torch.no_grad()
    def _move(self, param: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        old = self.state[param].get("momentum_buffer")
        moved, buffers = param.clone(), [None if old is None else old.clone()]
        settings = {name: group[name] for name in ("lr", "momentum", "dampening", "nesterov")}
        settings["maximize"] = group.get("maximize", False)  # From a loaded state of plain SGD.
        # The foreach kernels would write Nesterov's step into the gradient.
        sgd([moved], [gradient], buffers, foreach=False, weight_decay=0, **settings)
        (new,) = buffers
        if group["skip_update_zero_grad"]:
            idle = gradient == 0
            moved = torch.where(idle, param, moved)
            new = new if old is None or new is None else torch.where(idle, old, new)
        param.copy_(moved)
        if new is not None:
            self.state[param]["momentum_buffer"] = new


def _require_supported(settings: dict[str, Any]) -> None:
    if settings["weight_decay"] != 0:
        raise ValueError(
            f"weight_decay must be 0, got {settings['weight_decay']}: it would move every "
            "entry. Add it to the loss with apply_weight_decay_data_parameters"
        )
    if settings["nesterov"] and (settings["momentum"] == 0 or settings["dampening"] != 0):
        raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")
