"""Checking a schedule against what a torch optimiser shows of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Schedule = Callable[[Any], Any]


def for_each_group(optimizer: Any, schedule: Any, step: int | None) -> Sequence[Schedule | None]:
    """Each group's factor on its initial rate. One that torch's rates contradict raises."""
    groups = optimizer.param_groups
    if any(group.get("max_momentum") != group.get("base_momentum") for group in groups):
        raise ValueError(
            "optimizer's scheduler also moves the momentum, as OneCycleLR and CyclicLR do, and "
            "schedule moves only the rate. Give the scheduler cycle_momentum=False, or write tx "
            "with optax.inject_hyperparams and try it with check_optimizer"
        )
    if schedule is None:
        if any("initial_lr" in group for group in groups):
            raise ValueError(
                "optimizer has a scheduler, and without schedule= the rate would stay at "
                f"{float(groups[0]['lr']):g}. Pass the factor on the initial rate, as for LambdaLR"
            )
        return [None] * len(groups)
    factors = schedule if isinstance(schedule, list | tuple) else [schedule] * len(groups)
    if len(factors) != len(groups):
        raise ValueError(f"schedule has {len(factors)} functions, for {len(groups)} groups")
    reached: dict[Schedule, float] = {}
    for number, (group, factor) in enumerate(zip(groups, factors, strict=True)):
        _require_traceable(factor)
        if initial := float(group.get("initial_lr", 0)):
            ratio = float(group["lr"]) / initial
            if not _is_close(reached.setdefault(factor, ratio), ratio):
                raise ValueError(
                    f"group {number} is at {ratio:g} of its initial rate and an earlier one at "
                    f"{reached[factor]:g}; pass a list with a schedule for each group"
                )
        _require_rate(group, factor, step, any(optimizer.state.values()))
    return factors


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


def _require_rate(
    group: Mapping[str, Any], schedule: Schedule, step: int | None, has_started: bool
) -> None:
    """`step` is None for SGD, which does not count, and before the first step."""
    rate, factor = float(group["lr"]), float(schedule(jnp.asarray(step or 0)))
    initial = float(group.get("initial_lr", rate))
    fits = not initial or _is_close(factor, rate / initial)
    if "initial_lr" in group and step is not None and not fits:
        raise ValueError(
            f"after {step} steps torch's rate is {rate:g}, but schedule gives {initial * factor:g}."
            " It must be the factor on the initial rate, as for LambdaLR. Is it a step off? A rate "
            "that you set by hand must be the one for the next step"
        )
    if not fits and 0 < initial < 0.5:
        peak = float(jnp.max(jax.vmap(schedule)(jnp.geomspace(1, 10**6, 200).astype(int) - 1)))
        if math.isclose(peak, initial, rel_tol=0.1):
            raise ValueError("schedule gives rates; it must give the factor on the initial rate")
    if "initial_lr" not in group and has_started and (step is None or (step and not fits)):
        raise ValueError(
            f"optimizer has taken steps and has no initial_lr, so its current rate, {rate:g}, may "
            "not be the one that schedule multiplies. Set each group's initial_lr to the base "
            "rate, as LambdaLR does"
        )


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6)
