"""Learning-rate schedules that serve both optax and torch."""

import bisect
import functools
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
