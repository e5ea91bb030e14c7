"""Carrying moments and counters between a torch optimiser and an optax state."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dualutils._core import trees
from dualutils.port import _weights
from dualutils.port._containers import Names
from dualutils.port._optimizers import groups
from dualutils.port._optimizers.groups import Parameters
from dualutils.port._optimizers.optax_state import Contents, Moment, contents_of
from dualutils.port._recipes import WeightMap
from dualutils.port._views import Values


def to_flax(weights: WeightMap, model: Any, optimizer: Any, target: Any, step: int | None) -> Any:
    parameters = groups.trained_parameters(weights, model, optimizer)
    step = groups.steps_taken(parameters) if step is None else step
    state = fill_state(weights, optimizer, parameters, getattr(target, "opt_state", target), step)
    if not hasattr(target, "opt_state"):
        return state
    if trees.is_record(target):
        own = target.step
        count = own if step is None else _count(step, own) if hasattr(own, "dtype") else step
        return trees.with_fields(target, {"opt_state": state, "step": count})
    target.opt_state = state
    if step is not None:
        target.step[...] = _count(step, target.step[...])
    return target


def fill_state(
    weights: WeightMap, optimizer: Any, parameters: Parameters, state: Any, step: int | None
) -> Any:
    """A copy of an optax state that holds the parameters' moments."""
    contents = contents_of(state, Names.of_flax(weights))
    _require_same_moments(weights, optimizer, parameters, contents)
    if step is None and contents.counters and isinstance(optimizer, torch.optim.SGD):
        raise ValueError(
            "torch's SGD does not count its steps, and target has a counter; pass step="
        )
    new = {path: _count(step or 0, like) for path, like in contents.counters.items()}
    for moment in contents.moments:
        read = functools.partial(_torch_moment, weights, parameters, moment)
        for name, (path, like) in moment.leaves.items():
            sources = [parameters[s] for s in weights.sources_of_flax(name) if s in parameters]
            if any(parameter.state.get(moment.key) is not None for parameter in sources):
                value = weights.flax_weight(name, read, _weights.dtype_of(like), linear=True)
            else:
                value = np.zeros(like.shape, _weights.dtype_of(like))
            new[path] = _weights.place_like(value, like)
        if moment.counter and (own := _own_step(weights, parameters, moment)) is not None:
            new[moment.counter] = _count(own, contents.counters[moment.counter])
    return trees.map_leaves(lambda path, leaf: new.get(path, leaf), state)


def to_torch(weights: WeightMap, source: Any, model: Any, optimizer: Any) -> None:
    parameters = groups.trained_parameters(weights, model, optimizer)
    contents = contents_of(getattr(source, "opt_state", source), Names.of_flax(weights))
    _require_same_moments(weights, optimizer, parameters, contents)
    if any(_weights.read(count) for count in contents.accumulated):
        raise ValueError("source has accumulated gradients that torch would lose; finish the step")
    counts = {path: int(_weights.read(leaf)) for path, leaf in contents.counters.items()}
    own = trees.flatten(getattr(source, "step", 0)).values()
    step = max(counts.values() or [int(count) for count in own])
    holders = {(m.key, name): m for m in contents.moments for name in m.leaves}

    saved = optimizer.state_dict()
    tensors = [x for group in optimizer.param_groups for x in group["params"]]
    indices = [i for group in saved["param_groups"] for i in group["params"]]
    index_of = dict(zip(map(id, tensors), indices, strict=True))
    for name, (x, group, _) in parameters.items():
        state: dict[str, Any] = {} if isinstance(optimizer, torch.optim.SGD) else {"step": step}
        for key in groups.moments_of(optimizer, group):
            moment = holders[key, weights.sources_of_torch(name)[0]]
            read = functools.partial(_flax_moment, holders, key)
            value = weights.torch_weight(name, read, _weights.dtype_of(x), linear=True)
            state[key] = _weights.place_like(value, x) / _rate_factor(moment, group)
            if moment.counter is not None:
                state["step"] = counts[moment.counter]
        if "step" in state:
            state["step"] = torch.tensor(float(state["step"]))
        saved["state"][index_of[id(x)]] = state
    optimizer.load_state_dict(saved)


def _torch_moment(weights: WeightMap, parameters: Parameters, moment: Moment, name: str) -> Values:
    value = parameters[name].state.get(moment.key) if name in parameters else None
    if value is None:
        return np.zeros(weights.torch_shapes[name], np.float32)
    factor = _rate_factor(moment, parameters[name].group)
    return _weights.read(value if factor == 1 else factor * value)


def _flax_moment(holders: Mapping[tuple[str, str], Moment], key: str, name: str) -> Values:
    return _weights.read(holders[key, name].leaves[name][1])


def _rate_factor(moment: Moment, group: Mapping[str, Any]) -> float:
    if moment.includes_rate and "initial_lr" in group:
        raise ValueError(
            "optax.rmsprop applies the rate before the momentum, which differs under a schedule; "
            "chain scale_by_rms, trace and then the rate, as make_optax does"
        )
    return -float(group["lr"]) if moment.includes_rate else 1.0


def _own_step(weights: WeightMap, parameters: Parameters, moment: Moment) -> int | None:
    """torch counts for each weight, and optax for all the weights of a state."""
    steps = {
        int(parameters[source].state["step"]): source
        for name in moment.leaves
        for source in weights.sources_of_flax(name)
        if source in parameters and "step" in parameters[source].state
    }
    if len(steps) > 1:
        taken = " and ".join(f"{name} has taken {count}" for count, name in steps.items())
        raise ValueError(
            f"optax has one step count for weights of which {taken}; put them in separate "
            "parameter groups"
        )
    return next(iter(steps), None)


def _require_same_moments(
    weights: WeightMap, optimizer: Any, parameters: Parameters, contents: Contents
) -> None:
    for name, parameter in parameters.items():
        theirs = sorted(groups.moments_of(optimizer, parameter.group))
        for flax in weights.sources_of_torch(name):
            if (ours := sorted(m.key for m in contents.moments if flax in m.leaves)) != theirs:
                other = f", beside {', '.join(contents.unknown)}" if contents.unknown else ""
                raise ValueError(
                    f"torch's {type(optimizer).__name__} keeps "
                    f"{' and '.join(theirs) or 'no moments'} for {name}, "
                    "but the optax state has the equals of "
                    f"{' and '.join(ours) or 'none'} for {flax}{other}"
                )
    if contents.unknown:
        raise ValueError(
            f"torch has no equal of {', '.join(contents.unknown)} in the optax state, so the run "
            "would not go on alike; pass only the part of the state that torch's optimiser has"
        )


def _count(step: int, like: Any) -> Any:
    return _weights.place_like(np.asarray(step, like.dtype), like)
