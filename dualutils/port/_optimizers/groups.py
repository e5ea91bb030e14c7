"""A torch optimiser's parameters, groups and step, by the link's names."""

from typing import Any, NamedTuple

import torch

from dualutils._core import validation
from dualutils.port._containers import Names
from dualutils.port._recipes import WeightMap


class Parameter(NamedTuple):
    tensor: torch.Tensor
    group: dict[str, Any]
    state: dict[str, Any]


Parameters = dict[str, Parameter]


def trained_parameters(weights: WeightMap, model: Any, optimizer: Any) -> Parameters:
    """The paired weights that the optimiser moves."""
    validation.require_type("model", model, torch.nn.Module)
    validation.require_type("optimizer", optimizer, torch.optim.Optimizer)
    weights.require_no_copies()
    located = Names.of_torch(weights).locate("model", model).values()
    names, first = {id(x): name for name, x in located}, dict(located)
    for name, x in located:
        if x is not first[name] and x.data_ptr() != first[name].data_ptr():
            raise ValueError(f"Flax ties {name}, and torch trains its copies apart. Tie them too")
    own = {id(x) for x in model.parameters()}
    held = [(x, group) for group in optimizer.param_groups for x in group["params"]]
    if strangers := [tuple(x.shape) for x, _ in held if id(x) not in own]:
        raise ValueError(
            f"optimizer holds {len(strangers)} parameters that are not the model's, the first of "
            f"shape {strangers[0]}"
        )
    return {
        names[id(x)]: Parameter(x, group, optimizer.state.get(x, {}))
        for x, group in held
        if id(x) in names and x.requires_grad
    }


def frozen_weights(weights: WeightMap, model: Any) -> set[str]:
    """The paired weights to which torch gives no gradient."""
    located = Names.of_torch(weights).locate("model", model).values()
    return {name for name, x in located if not x.requires_grad}


def steps_taken(parameters: Parameters) -> int | None:
    """None if the optimiser does not count, or cannot be told from one that has not started."""
    return max(
        (int(p.state["step"]) for p in parameters.values() if "step" in p.state), default=None
    )


def moments_of(optimizer: Any, group: dict[str, Any]) -> list[str]:
    """The keys of the moments that an optimiser keeps for a group, and that can be carried."""
    name, momentum = type(optimizer).__name__, ["momentum_buffer"] * bool(group.get("momentum"))
    if group.get("amsgrad"):
        raise ValueError(
            "amsgrad has no equal in optax, whose maximum is over the bias-corrected second moments"
        )
    if isinstance(optimizer, torch.optim.SGD):
        return momentum
    if isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)):
        return ["exp_avg", "exp_avg_sq"]
    if isinstance(optimizer, torch.optim.RMSprop):
        return ["square_avg", *momentum, *["grad_avg"] * group["centered"]]
    if isinstance(optimizer, torch.optim.Adagrad):
        return ["sum"]
    raise ValueError(f"{name} cannot be carried; only SGD, Adam, AdamW, RMSprop and Adagrad can")
