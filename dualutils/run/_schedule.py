"""Learning-rate schedules that serve both optax and torch."""

import bisect
import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from dualutils._core import validation
from dualutils._core.dispatch import dispatch
from dualutils._core.types import Array


def step_schedule(
    base: float, milestones: Iterable[int], factor: float = 0.1
) -> Callable[[Any], Any]:
    """The function `base * factor ** n` of the step, where n milestones are at or before it.

    A number gives a Python float, as `LambdaLR` needs (use `base=1` there). An array, traced or
    not, gives a float32 array, as optax needs.

    Args:
        base: The rate before the first milestone.
        milestones: The steps at which the rate changes, in any order. One that is given twice
            counts twice.
        factor: What each milestone multiplies the rate by.

    Returns:
        A function from a step, or an array of steps of any shape, to the rate. It can be pickled.

    >>> schedule = step_schedule(1.0, [2, 4], factor=0.5)
    >>> [schedule(step) for step in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    base, factor = validation.number("base", base), validation.number("factor", factor, 0)
    if isinstance(milestones, str) or not isinstance(milestones, Iterable):
        raise TypeError(f"milestones must be a sequence of steps, got {milestones!r}")
    steps = sorted(validation.integer(f"milestones[{i}]", m, 0) for i, m in enumerate(milestones))
    rates = [base * factor**passed for passed in range(len(steps) + 1)]
    # Unlike a closure, a partial pickles. Unlike an object, it adds nothing to LambdaLR's state.
    return functools.partial(_rate_at, tuple(steps), tuple(rates))


def _rate_at(milestones: tuple[int, ...], rates: tuple[float, ...], step: Array) -> Any:
    if isinstance(step, numbers.Real):
        return rates[bisect.bisect_right(milestones, float(step))]
    backend, (step,) = dispatch(step=step)
    validation.require_kind(backend, "step", step, "int", "float")
    xp = backend.xp
    rate = xp.full_like(step, rates[0], dtype=xp.float32)
    for milestone, later in zip(milestones, rates[1:], strict=True):
        # A milestone that the counter cannot hold would wrap around, and is never reached.
        if backend.kind(step) == "float" or milestone <= xp.iinfo(step.dtype).max:
            rate = xp.where(step >= milestone, later, rate)
    return rate


def warmup_cosine(
    base: float, warmup_steps: int, total_steps: int, *, final: float = 0.0
) -> Callable[[Any], Any]:
    """A rate that rises in a line from 0 to `base`, then falls along half a cosine to `final`.

    A number gives a Python float, as `LambdaLR` needs (use `base=1` there, which makes `final` a
    fraction of the optimiser's rate). An array, traced or not, gives a float32 array.

    Args:
        base: The rate at the end of the warm-up.
        warmup_steps: The step at which the rate reaches `base`. With 0, it starts there.
        total_steps: The step at which the rate reaches `final`. It includes the warm-up.
        final: The rate from `total_steps` on.

    Returns:
        A function from a step, or an array of steps of any shape, to the rate. It can be pickled.

    >>> schedule = warmup_cosine(1.0, 2, 4)
    >>> [round(schedule(step), 6) for step in range(6)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    base, final = validation.number("base", base), validation.number("final", final)
    warmup_steps = validation.integer("warmup_steps", warmup_steps, minimum=0)
    total_steps = validation.integer("total_steps", total_steps)
    if total_steps <= warmup_steps:
        raise ValueError(
            f"total_steps includes the warm-up, so it must be above warmup_steps, {warmup_steps}, "
            f"got {total_steps}"
        )
    return functools.partial(_cosine_rate_at, base, float(warmup_steps), float(total_steps), final)


def _cosine_rate_at(base: float, warmup: float, total: float, final: float, step: Array) -> Any:
    # (1 + cos) / 2 is written as a squared sine, which keeps its digits as it nears 0.
    slope, frequency = base / max(warmup, 1.0), math.pi / 2 / (total - warmup)
    if isinstance(step, numbers.Real):
        now = min(max(float(step), 0.0), total)
        if now < warmup:
            return slope * now
        return final + (base - final) * math.sin((total - now) * frequency) ** 2
    backend, (step,) = dispatch(step=step)
    validation.require_kind(backend, "step", step, "int", "float")
    xp = backend.xp
    steps = xp.astype(step, xp.float32).clip(0.0, total)
    falling = final + (base - final) * xp.sin((total - steps) * frequency) ** 2
    return xp.astype(xp.where(steps < warmup, slope * steps, falling), xp.float32, copy=False)
