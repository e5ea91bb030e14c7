"""Comparing one step of a user's optax transformation with one of a torch optimiser.

Each trial isolates a part of the rule, so the first that fails names the setting to look at. Both
start from the same made-up moments, since torch's rate is known only at the step it has reached.
"""

import copy
import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from dualutils._core import trees
from dualutils.port import _weights
from dualutils.port._containers import Names
from dualutils.port._optimizers import groups, moments
from dualutils.port._optimizers.groups import Parameter, Parameters
from dualutils.port._recipes import WeightMap
from dualutils.port._report import Finding, Report
from dualutils.port._search.alignment import relative_error
from dualutils.port._views import Values

Arrays = dict[str, Values]  # By torch name.

_TOLERANCE = 2e-4  # optax takes 1 - 0.999 in float32, which is off by 5e-5.
_GRADIENT_NORM = 0.05  # Too small for the usual clipping, which torch does outside the optimiser.


class Trial(NamedTuple):
    cause: str
    weight_size: float = 0.0
    gradient_size: float | None = None  # For each element. None gives `_GRADIENT_NORM` in all.
    has_history: bool = True
    frozen_gradient: float = 0.0  # For the weights to which torch gives none.


_TRIALS = [
    Trial("The steps differ. Compare the momentum or betas, Nesterov, dampening and epsilon."),
    Trial(
        "The steps differ on small gradients. Compare epsilon; torch adds it outside the square "
        "root, as eps_in_sqrt=False does.",
        gradient_size=1e-8,
    ),
    Trial(
        "The weight decay differs. Compare its size (AdamW's default is 0.01, optax's 0.0001) and "
        "its mask. Adam(weight_decay=) is add_decayed_weights before adam, not adamw.",
        weight_size=1.0,
    ),
    Trial("The first step differs. Compare the moments' initial values.", has_history=False),
    Trial(
        "The gradients of frozen weights change the step, as they do in clip_by_global_norm, and "
        "torch has none. Zero them first, or use make_optax(max_norm=).",
        frozen_gradient=1e3,
    ),
]


def compare(
    weights: WeightMap, model: Any, optimizer: Any, tx: Any, params: Any, step: int | None
) -> Report:
    parameters = groups.trained_parameters(weights, model, optimizer)
    if not hasattr(tx, "init") or not hasattr(tx, "update"):
        raise TypeError(f"tx must be an optax transformation, got {type(tx).__name__}")
    if not any(float(group["lr"]) for group in optimizer.param_groups):
        raise ValueError("torch's rate is 0 at this step, so any tx would agree; take a step first")
    if _weights.is_nnx_module(params):
        from flax import nnx

        params = nnx.state(params, nnx.Param)
    step = groups.steps_taken(parameters) if step is None else step
    if step is None and not any(p.state or "initial_lr" in p.group for p in parameters.values()):
        step = 0

    failed: dict[str, dict[str, float]] = defaultdict(dict)
    explained: set[str] = set()
    largest = 0.0
    for trial in (trial for trial in _TRIALS if trial.has_history or not step):
        try:
            steps = _one_step(weights, model, optimizer, tx, params, step, trial)
        except _CannotCarry as refusal:
            return Report(math.nan, [Finding("optimizer", "tx", math.nan, f"{refusal.__cause__}.")])
        for name, (ours, theirs) in steps.items():
            error = relative_error(ours, theirs) if theirs.any() else float(ours.any())
            largest = max(largest, error)
            if error > _TOLERANCE and name not in explained:
                explained.add(name)
                failed[_cause(weights, name, trial, ours, theirs)][name] = error
    findings = []
    for cause, errors in failed.items():
        name, *others = errors
        more = f" The same goes for {len(others)} more weights." if others else ""
        findings.append(Finding(weights.sources_of_flax(name)[0], name, errors[name], cause + more))
    return Report(largest, findings)


class _CannotCarry(Exception):
    """The two keep different moments, which is a finding and no fault of the caller's."""


def _one_step(
    weights: WeightMap, model: Any, optimizer: Any, tx: Any, params: Any, step: Any, trial: Trial
) -> dict[str, tuple[Values, Values]]:
    """How far optax and torch move each Flax weight. torch works in float64."""
    slots = Names.of_flax(weights).locate("params", params)
    rng, shapes = np.random.default_rng(0), weights.torch_shapes
    count = sum(map(math.prod, shapes.values()))
    size = trial.gradient_size or _GRADIENT_NORM / math.sqrt(count)

    def draw(scale: float) -> Arrays:
        return {name: rng.normal(0, scale, shape) for name, shape in shapes.items()}

    def flax_weight(name: str, values: Arrays, linear: bool = False) -> Values:
        return weights.flax_weight(name, values.__getitem__, float, linear=linear)

    def draw_gradients() -> Arrays:
        """By way of Flax, so that two biases that it sums have one gradient."""
        read = functools.partial(flax_weight, values=draw(size), linear=True)
        return {n: weights.torch_weight(n, read, float, linear=True) for n in weights.by_torch}

    def in_flax(values: Arrays, *, linear: bool) -> Any:
        def leaf(path: trees.Path, like: Any) -> Values:
            if path not in slots:
                return np.zeros(like.shape, np.float32)
            return flax_weight(slots[path][0], values, linear).astype(np.float32)

        return trees.map_leaves(leaf, params)

    start = draw(trial.weight_size)
    clone, copies = _clone(optimizer, groups.trained_parameters(weights, model, optimizer))
    for _ in range(3 * trial.has_history):
        _torch_step(clone, copies, start, draw_gradients())
    copies = {name: p._replace(state=clone.state[p.tensor]) for name, p in copies.items()}
    for state in (p.state for p in copies.values() if "step" in p.state):
        state["step"].fill_(step or 0)

    flax_params, gradients = in_flax(start, linear=False), draw_gradients()
    for name in groups.frozen_weights(weights, model) & gradients.keys():
        gradients[name] += trial.frozen_gradient
    state = tx.init(flax_params)
    if trial.has_history:
        try:
            state = moments.fill_state(weights, clone, copies, state, step)
        except ValueError as error:
            if step is None and "step=" in str(error):
                raise
            raise _CannotCarry from error
    updates, _ = tx.update(in_flax(gradients, linear=True), state, flax_params)
    end = start | _torch_step(clone, copies, start, gradients)

    ours = trees.flatten(updates)
    return {
        name: (np.asarray(ours[path], float), flax_weight(name, end) - flax_weight(name, start))
        for path, (name, _) in slots.items()
    }


def _clone(optimizer: Any, parameters: Parameters) -> tuple[Any, Parameters]:
    """A fresh optimiser with the same settings, on the CPU."""
    tensors = {
        name: torch.zeros(p.tensor.shape, dtype=torch.float64) for name, p in parameters.items()
    }
    plain = {"fused": None, "foreach": False, "capturable": False}
    param_groups = []
    for group in optimizer.param_groups:
        own = [tensors[name] for name, p in parameters.items() if p.group is group]
        settings = {
            key: plain.get(key, value)
            for key, value in group.items()
            if not key.startswith("param")
        }
        param_groups += [{**copy.deepcopy(settings), "params": own}] if own else []
    accepted = type(optimizer).__init__.__code__.co_varnames
    defaults = {k: plain.get(k, v) for k, v in optimizer.defaults.items() if k in accepted}
    clone = type(optimizer)(param_groups, **defaults)
    group_of = {id(x): group for group in clone.param_groups for x in group["params"]}
    return clone, {name: Parameter(x, group_of[id(x)], {}) for name, x in tensors.items()}


def _torch_step(optimizer: Any, copies: Parameters, start: Arrays, gradients: Arrays) -> Arrays:
    for name, (x, _, _) in copies.items():
        x.copy_(torch.from_numpy(start[name]))
        x.grad = torch.tensor(gradients[name])
    optimizer.step()
    return {name: x.numpy() for name, (x, _, _) in copies.items()}


def _cause(weights: WeightMap, name: str, trial: Trial, ours: Values, theirs: Values) -> str:
    if trial is not _TRIALS[0]:
        return trial.cause
    if not theirs.any():
        return "torch does not train this weight, and tx does. Give it optax.set_to_zero()."
    if any(piece.added for piece in weights.by_flax[name]):
        return "torch trains this bias as two, so it moves twice as fast there. Use make_optax."
    ratio = float((ours * theirs).sum() / np.square(theirs).sum())
    is_scaled = relative_error(ours, ratio * theirs) <= min(_TOLERANCE, abs(ratio - 1) / 10)
    if (ours.size > 1 and is_scaled) or not ours.any():
        return (
            f"tx's steps are {ratio:.4g} times torch's. Compare the learning rates at this step: "
            "a schedule may be one step off."
        )
    return trial.cause
