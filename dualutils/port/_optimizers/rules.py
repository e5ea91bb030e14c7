"""The optax transformation that steps as a torch optimiser does."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

from dualutils._core import trees
from dualutils.port._containers import Names
from dualutils.port._optimizers import groups
from dualutils.port._recipes import WeightMap

Group = Mapping[str, Any]
Schedule = Callable[[Any], Any]
_FROZEN = "frozen"
_SETTINGS = (
    *("lr", "initial_lr", "lr_decay", "weight_decay", "decoupled_weight_decay", "maximize"),
    *("momentum", "dampening", "nesterov", "betas", "eps", "amsgrad", "alpha", "centered"),
    "initial_accumulator_value",
)


def _sgd(group: Group) -> Iterator[Any]:
    if group["momentum"] and group["dampening"]:
        raise ValueError(
            "dampening has no equal in optax, as torch leaves it out of the first step"
        )
    if group["momentum"]:
        yield optax.trace(group["momentum"], group["nesterov"])


def _adam(group: Group) -> Iterator[Any]:
    yield optax.scale_by_adam(*map(float, group["betas"]), eps=group["eps"])


def _rmsprop(group: Group) -> Iterator[Any]:
    scale = optax.scale_by_stddev if group["centered"] else optax.scale_by_rms
    yield scale(group["alpha"], group["eps"], eps_in_sqrt=False)
    if group["momentum"]:
        yield optax.trace(group["momentum"])


def _adagrad(group: Group) -> Iterator[Any]:
    """optax's own has its epsilon inside the square root."""

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        sums = jax.tree.map(lambda total, g: total + g * g, state.sum_of_squares, gradients)
        updates = jax.tree.map(
            lambda g, total: g / (jnp.sqrt(total) + group["eps"]), gradients, sums
        )
        return updates, optax.ScaleByRssState(sums)

    init = optax.scale_by_rss(group["initial_accumulator_value"]).init
    yield optax.GradientTransformation(init, update)


# What each optimiser does between weight decay and the learning rate.
_RULES: dict[type, Callable[[Group], Iterator[Any]]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.RMSprop: _rmsprop,
    torch.optim.Adagrad: _adagrad,
}


def make_optax(weights: WeightMap, model: Any, optimizer: Any, schedule: Schedule | None) -> Any:
    parameters = groups.trained_parameters(weights, model, optimizer)
    if type(optimizer) not in _RULES:
        known = ", ".join(kind.__name__ for kind in _RULES)
        raise ValueError(f"{type(optimizer).__name__} has no equal in optax; torch's {known} have")
    if schedule is not None:
        _require_traceable(schedule)
    _warn_of_another_rate(optimizer, schedule, groups.steps_taken(parameters))

    # Groups with equal settings are one, so that a fused weight may span them.
    settings = [[group.get(key) for key in _SETTINGS] for group in optimizer.param_groups]
    label_of = {
        id(group): f"group {settings.index(own)}"
        for group, own in zip(optimizer.param_groups, settings, strict=True)
    }
    rules = {label_of[id(g)]: _rule(optimizer, dict(g), schedule) for g in optimizer.param_groups}
    labels = _labels(weights, {name: label_of[id(p.group)] for name, p in parameters.items()})
    if len(used := set(labels.values())) == 1 and _FROZEN not in used:
        return rules[used.pop()]
    names = Names.of_flax(weights)

    def label(path: trees.Path, _: Any) -> str:
        if (name := names.find(path)) is None:
            raise ValueError(
                f"{trees.describe('params', path)} is no weight of the link's Flax model"
            )
        return labels.get(name, _FROZEN)

    rules = {key: rule for key, rule in rules.items() if key in used}
    rules[_FROZEN] = optax.set_to_zero()
    return optax.multi_transform(rules, lambda params: trees.map_leaves(label, params))


def _labels(weights: WeightMap, torch_labels: Mapping[str, str]) -> dict[str, str]:
    labels = dict.fromkeys(weights.ignored_flax, _FROZEN)
    for name in (name for name in weights.flax_shapes if name not in labels):
        sources = weights.sources_of_flax(name)
        if name in weights.custom and any(source in torch_labels for source in sources):
            raise ValueError(
                f"{name} is a function of {', '.join(sources)}, so it cannot train alike"
            )
        found = {torch_labels.get(source, _FROZEN) for source in sources}
        if len(found) > 1:
            raise ValueError(
                f"Flax's {name} holds {', '.join(sources)}, which torch trains with different "
                "settings; optax has one setting for each weight"
            )
        if not sources[0].endswith(("running_mean", "running_var")):
            labels[name] = found.pop()
    return labels


def _rule(optimizer: Any, group: Group, schedule: Schedule | None) -> Any:
    groups.moments_of(optimizer, dict(group))  # It refuses amsgrad.
    decay = [optax.add_decayed_weights(group["weight_decay"])] if group["weight_decay"] else []
    is_decoupled = group.get("decoupled_weight_decay") or type(optimizer) is torch.optim.AdamW
    core = list(_RULES[type(optimizer)](group))
    return optax.chain(
        *[optax.scale(-1.0)] * group.get("maximize", False),
        *([*core, *decay] if is_decoupled else [*decay, *core]),
        optax.scale_by_learning_rate(_rate(group, schedule)),
    )


def _rate(group: Group, schedule: Schedule | None) -> float | Schedule:
    base = float(group.get("initial_lr", group["lr"]) if schedule else group["lr"])
    decay = group.get("lr_decay", 0)
    if schedule is None and not decay:
        return base
    return lambda step: base * (schedule(step) if schedule else 1) / (1 + step * decay)


def _require_traceable(schedule: Schedule) -> None:
    if not callable(schedule):
        raise TypeError(f"schedule must be a function of the step, got {type(schedule).__name__}")
    try:
        jax.eval_shape(lambda step: schedule(step), jnp.zeros((), jnp.int32))
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "schedule gets a traced step, so it cannot use if, min, max, math or NumPy on it. Use "
            "jax.numpy, as in jnp.minimum(1, (step + 1) / 10), or a schedule of du.run or optax"
        ) from error


def _warn_of_another_rate(optimizer: Any, schedule: Schedule | None, step: int | None) -> None:
    group = optimizer.param_groups[0]
    rate, message = float(group["lr"]), None
    if schedule is None and "initial_lr" in group:
        message = f"optimizer has a scheduler, but without schedule= the rate stays at {rate:g}"
    elif schedule is not None and "initial_lr" in group and step is not None:
        ours = float(group["initial_lr"]) * float(schedule(jnp.asarray(step)))
        if not math.isclose(ours, rate, rel_tol=1e-4, abs_tol=1e-6 * float(group["initial_lr"])):
            message = (
                f"after {step} steps torch's rate is {rate:g}, but schedule gives {ours:g}. It "
                "must be the factor on the initial rate, as for LambdaLR. Is it a step off?"
            )
    elif schedule is not None:
        peak = float(jnp.max(jax.vmap(schedule)(jnp.geomspace(1, 10**6, 200).astype(int) - 1)))
        initial = float(group.get("initial_lr", rate))
        if initial < 0.5 and math.isclose(peak, initial, rel_tol=0.1):
            message = "schedule seems to give rates; it must give the factor on the initial rate"
        elif "initial_lr" not in group and _has_left_the_base(optimizer, schedule, step):
            message = (
                f"optimizer has taken steps and has no initial_lr, so its current rate, {rate:g}, "
                'is taken as the one that schedule multiplies. Set each group\'s "initial_lr" to '
                "the base rate, as LambdaLR does"
            )
    if message:
        warnings.warn(message, stacklevel=4)


def _has_left_the_base(optimizer: Any, schedule: Schedule, step: int | None) -> bool:
    """Whether a rate that was set by hand may no longer be the one that `schedule` multiplies."""
    if step is None:  # SGD does not count, but its momentum shows that it has started.
        return any(optimizer.state.values())
    return step > 0 and not math.isclose(float(schedule(jnp.asarray(step))), 1, rel_tol=1e-2)
