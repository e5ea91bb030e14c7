"""The exponential moving average, and the equal mean."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dualutils._core import trees, validation
from dualutils._core.backends import backend_of, framework_of, load_backend
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Tree
from dualutils.ema._base import Move, ScheduledAverage, widest


class EMAState(NamedTuple):
    """The state of an `EMA`.

    Attributes:
        average: The averaged weights, in the structure of the parameters.
        step: The number of calls to `update`, an int32 scalar.
    """

    average: Tree
    step: Array


@dataclass(frozen=True)
class EMA(ScheduledAverage[EMAState]):
    """An average that moves by `e += (1 - decay) * (p - e)`, kept in float32 or wider.

    The decay must suit the length of the run; `PowerEMA` needs no such choice. Below, t is the
    number of earlier calls since `start`.

    Args:
        decay: A number in [0, 1], or a function that gives one for t. The function gets an
            integer array of the weights' framework, which may be traced.
        warmup: Use `min(decay, (1 + t) / (10 + t))`.
        every: Move only on each nth call since `start`, with the decay raised to the power n.
        start: This many calls at first copy the weights.

    >>> ema = EMA(0.75)
    >>> state = ema.init({"weight": 0.0})
    >>> ema.update(state, {"weight": 1.0}).average
    {'weight': array(0.25)}
    """

    decay: float | Callable[[Array], Any] = 0.9999
    _: KW_ONLY
    warmup: bool = False
    every: int = 1
    start: int = field(default=0, metadata=trees.ADDED)

    def __post_init__(self) -> None:
        if not callable(self.decay):
            validation.set_fields(self, decay=validation.number("decay", self.decay, 0, 1))
        validation.set_fields(
            self,
            warmup=validation.flag("warmup", self.warmup),
            every=validation.integer("every", self.every),
            start=validation.integer("start", self.start, minimum=0),
        )

    def _state_type(self) -> type[EMAState]:
        return EMAState

    def _constant_weight(self) -> float | None:
        if callable(self.decay) or self.warmup or self.start:
            return None
        return 1 - self.decay**self.every

    def _move_at(self, backend: Backend, step: Array, owner: Backend) -> Move:
        if callable(self.decay):
            single = 1 - _call_decay(self.decay, backend, step - self.start, owner)
        else:
            single = 1 - self.decay
        return _exponential_move(backend, step, single, self.every, self.start, warmup=self.warmup)


def _call_decay(decay: Callable[[Array], Any], backend: Backend, t: Array, owner: Backend) -> Any:
    """The user's function sees the arrays of `owner`, and its result is wanted on `backend`."""
    value = decay(owner.counter(t * (t > 0)))
    if framework_of(value) is not None and backend is owner:
        return widest(backend, value)
    if backend is not load_backend("numpy"):
        return value  # A constant, in a traced step.
    seen = np.asarray(backend_of(value).to_numpy(value), np.float64)
    if not ((seen >= 0) & (seen <= 1)).all():
        raise ValueError(f"decay must give numbers in [0, 1], got {seen}")
    return seen


@formula()
def _exponential_move(
    backend: Backend, step: Array, single: Any, every: int, start: int, *, warmup: bool
) -> Move:
    # Work with 1 - d throughout: float32 has few digits left for a d so close to 1.
    xp, t = backend.xp, step - start
    earlier = widest(backend, t)
    single = xp.zeros_like(earlier) + single
    if warmup:
        single = xp.maximum(single, 9 / (10 + xp.abs(earlier)))
    weight = xp.where(t < 0, 1.0, -xp.expm1(every * xp.log1p(-single)))
    return Move([weight], (t < 0) | ((t + 1) % every == 0))


class SWAState(NamedTuple):
    """The state of an `SWA`.

    Attributes:
        average: The mean of the weights, in the structure of the parameters.
        step: The number of calls to `update`, an int32 scalar.
    """

    average: Tree
    step: Array


@dataclass(frozen=True)
class SWA(ScheduledAverage[SWAState]):
    """Stochastic weight averaging: the equal mean of the weights after the first `start` calls.

    Args:
        start: This many calls at first copy the weights, and do not count in the mean.
        every: Count only each nth call since `start`. Until the first, it copies the weights.

    >>> swa = SWA(start=1)
    >>> state = swa.init(0.0)
    >>> for weight in (9.0, 1.0, 2.0):
    ...     state = swa.update(state, weight)
    >>> state.average
    array(1.5)
    """

    start: int = 0
    _: KW_ONLY
    every: int = 1

    def __post_init__(self) -> None:
        validation.set_fields(
            self,
            start=validation.integer("start", self.start, minimum=0),
            every=validation.integer("every", self.every),
        )

    def _state_type(self) -> type[SWAState]:
        return SWAState

    def _move_at(self, backend: Backend, step: Array, owner: Backend) -> Move:
        return _equal_move(backend, step, self.every, self.start)


@formula()
def _equal_move(backend: Backend, step: Array, every: int, start: int) -> Move:
    calls = step + 1 - start
    weight = backend.xp.where(calls > every, every / widest(backend, calls), 1.0)
    return Move([weight], (calls < every) | (calls % every == 0))
