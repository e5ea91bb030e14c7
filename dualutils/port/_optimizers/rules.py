"""The optax transformation that steps as a torch optimiser does."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from dualutils._core import trees, validation
from dualutils.port import _recipes
from dualutils.port._containers import Names
from dualutils.port._optimizers import groups, schedules
from dualutils.port._optimizers.schedules import Schedule
from dualutils.port._recipes import WeightMap

Group = Mapping[str, Any]
_FROZEN = "frozen"
_DECOUPLED = "decoupled_weight_decay"  # AdamW is Adam with this set.
_SETTINGS = (
    *("lr", "initial_lr", "lr_decay", "weight_decay", _DECOUPLED, "maximize"),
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


def make_optax(
    weights: WeightMap, model: Any, optimizer: Any, schedule: Any, max_norm: float | None
) -> Any:
    parameters = groups.trained_parameters(weights, model, optimizer)
    if type(optimizer) not in _RULES:
        known = ", ".join(kind.__name__ for kind in _RULES)
        raise ValueError(f"{type(optimizer).__name__} has no equal in optax; torch's {known} have")
    factors = schedules.for_each_group(optimizer, schedule, groups.steps_taken(parameters))
    for name in {piece.torch.weight for piece in weights.pieces if piece.added} & parameters.keys():
        if (group := parameters[name].group)["weight_decay"] and not group.get(_DECOUPLED):
            raise ValueError(
                f"Flax holds {name} in a sum, so it cannot add weight decay to its gradient; use "
                "AdamW, or put the recurrent biases in a group without weight decay"
            )

    # Groups with equal settings are one, so that a fused weight may span them.
    pairs = list(zip(optimizer.param_groups, factors, strict=True))
    settings = [[factor, *map(group.get, _SETTINGS)] for group, factor in pairs]
    label_of = {
        id(group): f"group {settings.index(own)}"
        for group, own in zip(optimizer.param_groups, settings, strict=True)
    }
    rules = {label_of[id(group)]: _rule(optimizer, dict(group), factor) for group, factor in pairs}
    labels = _labels(weights, {name: label_of[id(p.group)] for name, p in parameters.items()})
    by_name = functools.partial(_map_by_name, Names.of_flax(weights))
    if len(used := set(labels.values())) == 1 and _FROZEN not in used:
        tx = rules[used.pop()]
    else:
        rules = {key: rule for key, rule in rules.items() if key in used}
        label = functools.partial(by_name, lambda name, _: labels.get(name, _FROZEN))
        tx = optax.multi_transform(rules | {_FROZEN: optax.set_to_zero()}, label)
    return _on_torch_weights(tx, weights, groups.frozen_weights(weights, model), max_norm)


def _map_by_name(names: Names, function: Callable[[str, Any], Any], tree: Any) -> Any:
    def apply(path: trees.Path, leaf: Any) -> Any:
        if (name := names.find(path)) is None:
            raise ValueError(
                f"{trees.describe('params', path)} is no weight of the link's Flax model"
            )
        return function(name, leaf)

    return trees.map_leaves(apply, tree)


def _on_torch_weights(tx: Any, weights: WeightMap, frozen: set[str], max_norm: float | None) -> Any:
    """`tx` as it acts on torch's weights, which Flax may hold shifted or summed."""
    shifts = {piece.flax.weight: piece.shift for piece in weights.pieces if piece.shift}
    counts = {
        name: _recipes.count_uses([(p.flax, p.shape) for p in own], weights.flax_shapes[name])
        for name, own in weights.by_flax.items()
        if any(piece.added for piece in own)
    }
    if max_norm is not None:
        max_norm = validation.number("max_norm", max_norm, 0, above=True)
    elif not shifts and not counts:
        return tx
    by_name = functools.partial(_map_by_name, Names.of_flax(weights))

    def in_torch(name: str, x: Any) -> Any:
        return (x - shifts.get(name, 0)) / counts.get(name, 1)

    def squares(name: str, gradient: Any) -> Any:
        if name in weights.ignored_flax or frozen.issuperset(weights.sources_of_flax(name)):
            return np.float32(0)
        return jnp.sum(counts.get(name, 1) * jnp.square(gradient.astype(np.float32)))

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if max_norm is not None:
            norm = jnp.sqrt(sum(jax.tree.leaves(by_name(squares, gradients))))
            scale = jnp.minimum(max_norm / (norm + 1e-6), 1)
            gradients = jax.tree.map(lambda x: x * scale.astype(x.dtype), gradients)
        updates, state = tx.update(gradients, state, by_name(in_torch, params), **extra)
        return by_name(lambda name, x: x * counts.get(name, 1), updates), state

    return optax.GradientTransformationExtraArgs(tx.init, update)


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
    core = list(_RULES[type(optimizer)](group))
    return optax.chain(
        *[optax.scale(-1.0)] * group.get("maximize", False),
        *([*core, *decay] if group.get(_DECOUPLED) else [*decay, *core]),
        optax.scale_by_learning_rate(_rate(group, schedule)),
    )


def _rate(group: Group, schedule: Schedule | None) -> float | Schedule:
    base = float(group.get("initial_lr", group["lr"]) if schedule else group["lr"])
    decay = group.get("lr_decay", 0)
    if schedule is None and not decay:
        return base
    return lambda step: base * (schedule(step) if schedule else 1) / (1 + step * decay)
