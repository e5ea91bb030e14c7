"""torch's modules and optimisers as parts of a run. See `dualutils.run._parts.Objects`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dualutils_torch import arrays, group, storage


def kind_of(value: Any) -> str | None:
    if isinstance(value, nn.Module):
        return "module" if next(value.parameters(), None) is None else "model"
    if isinstance(value, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(value, (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)):
        return "schedule"
    return "generator" if isinstance(value, torch.Generator) else None


def unwrap(model: Any) -> Any:
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if "_orig_mod" in model._modules else model


def pattern(model: Any) -> Any:
    state = model.state_dict()
    for name, x in state.items():
        # A quantisation observer starts with one element or none, and takes the saved size.
        if not isinstance(x, Tensor) or nn.parameter.is_lazy(x) or x.shape in ((0,), (1,)):
            state[name] = x if isinstance(x, Tensor) and group.is_global(x) else None
        elif not group.is_global(x):
            state[name] = x.to("meta")  # Loads on the host, and so takes none of the GPU's memory.
    return state


def sample(model: Any) -> list[Tensor]:
    whole = [x for x in model.parameters() if not (group.is_global(x) or nn.parameter.is_lazy(x))]
    return [x.detach().flatten()[:: x.numel() // 16 + 1] for x in whole]


def outline(optimizer: Any, owners: Mapping[str, Any]) -> dict[str, Any]:
    names: dict[int, tuple[str, str]] = {}
    for part, owner in owners.items():
        for name, x in owner.named_parameters() if isinstance(owner, nn.Module) else owner.items():
            names.setdefault(id(x), (part, name))
    classes = type(getattr(optimizer, "optimizer", optimizer)).__mro__
    # A subclass of one of torch's rules counts as that rule.
    rules = [c for c in classes[:-2] if c.__module__.startswith("torch.optim")]
    return {
        "rule": (rules or classes)[0].__name__,
        "groups": [
            [[*names.get(id(x), (None, None)), _shape(x), x.requires_grad] for x in each["params"]]
            for each in optimizer.param_groups
        ],
    }


def _shape(x: Tensor) -> list[int] | None:
    return None if nn.parameter.is_lazy(x) else list(x.shape)


def shard_moments(optimizer: Any, state: Any) -> None:
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for x, index in zip(own["params"], saved["params"], strict=True):
            moments = state["state"].get(index, {}) if group.is_global(x) else {}
            for key, value in moments.items():
                if isinstance(value, Tensor) and value.shape == x.shape:
                    moments[key] = storage.place(arrays.to_numpy(value), x)


def gradients(optimizer: Any) -> list[Tensor | None]:
    found = []
    for x in _parameters(optimizer):
        gradient = x.grad
        if x.requires_grad and not group.is_global(x) and group.is_running():
            gradient = torch.zeros_like(x) if gradient is None else gradient / group.size()
            torch.distributed.all_reduce(gradient)
        found.append(gradient)
    return found


def set_gradients(optimizer: Any, values: list[Tensor | None]) -> None:
    for x, value in zip(_parameters(optimizer), values, strict=True):
        x.grad = None if value is None else storage.place(arrays.to_numpy(value), x)


def _parameters(optimizer: Any) -> list[Tensor]:
    return [x for each in optimizer.param_groups for x in each["params"]]


def stand_in(outline: Mapping[str, Any], state: Any) -> tuple[Any, Any]:
    if not hasattr(torch.optim, outline["rule"]):
        raise ValueError(f"{outline['rule']} has no equal in optax")
    model, groups = nn.Module(), []
    for members in outline["groups"]:
        groups.append({"params": (tensors := list[Tensor]())})
        for _, name, shape, trains in members:
            *parents, last = name.split(".")
            node = model
            for parent in parents:
                node = node._modules.setdefault(parent, nn.Module())  # type: ignore[assignment]
            tensors.append(x := nn.Parameter(torch.empty(shape), trains))
            node.register_parameter(last, x)
    optimizer = getattr(torch.optim, outline["rule"])(groups)
    optimizer.load_state_dict(state)
    return model, optimizer


def watch(optimizer: Any, stepped: Callable[..., None]) -> Callable[[], None]:
    # Accelerate's wrapper has no hooks of its own.
    handle = getattr(optimizer, "optimizer", optimizer).register_step_post_hook(stepped)
    remove: Callable[[], None] = handle.remove
    return remove


def advance(schedule: Any, steps: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # That no optimiser's step came first.
        for _ in range(steps if hasattr(schedule, "last_epoch") else 0):
            schedule.step()
