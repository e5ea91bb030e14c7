"""Power averages, whose length grows with the run."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dualutils._core import validation
from dualutils._core.arrays import read_step
from dualutils._core.dispatch import formula
from dualutils._core.files import StrPath
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Tree
from dualutils.ema import _snapshots
from dualutils.ema._base import Move, ScheduledAverage, widest

_EQUAL_MEAN = 12**-0.5  # The widest profile: all steps count alike.
# By settings, each folder's last step that this process wrote since a run with them began.
_written: dict[tuple[Any, ...], dict[Path, int]] = {}


class PowerEMAState(NamedTuple):
    """The state of a `PowerEMA`.

    Attributes:
        average: The averaged weights, in the structure of the parameters.
        step: The number of calls to `update`, an int32 scalar.
    """

    average: Tree
    step: Array


@dataclass(frozen=True)
class PowerEMA(ScheduledAverage[PowerEMAState]):
    """An average over a fixed share of the run so far, so one setting suits any length of run.

    Call t, counted from 1, has the decay `(1 - every / t) ** (gamma + 1)`, which weights step s by
    about `s ** gamma` and forgets the initial weights at once. From Karras et al., "Analyzing and
    Improving the Training Dynamics of Diffusion Models" (2024).

    Args:
        sigma_rel: The standard deviation of that weighting, as a share of the run. It sets gamma,
            and is at most 0.2886, the equal mean.
        every: Move only on each nth call. The calls before the first of those copy the weights.

    >>> ema = PowerEMA()
    >>> ema.update(ema.init({"weight": 0.0}), {"weight": 1.0}).average
    {'weight': array(1.)}
    """

    sigma_rel: float = 0.05
    _: KW_ONLY
    every: int = 1

    def __post_init__(self) -> None:
        validation.set_fields(
            self,
            sigma_rel=check_sigma_rel("sigma_rel", self.sigma_rel),
            every=validation.integer("every", self.every),
        )

    def _state_type(self) -> type[PowerEMAState]:
        return PowerEMAState

    def _move_at(self, backend: Backend, step: Array, owner: Backend) -> Move:
        return _power_move(backend, step, [gamma(self.sigma_rel)], self.every)


class PostHocEMAState(NamedTuple):
    """The state of a `PostHocEMA`.

    Attributes:
        averages: A tuple of averaged weights, one for each of `sigma_rels`.
        step: The number of calls to `update`, an int32 scalar.
    """

    averages: tuple[Tree, ...]
    step: Array

    @property
    def average(self) -> Tree:
        """The first of `averages`."""
        return self.averages[0]


@dataclass(frozen=True)
class PostHocEMA(ScheduledAverage[PostHocEMAState]):
    """Several power averages, from whose snapshots `reconstruct` makes any other average.

    Args:
        sigma_rels: The `sigma_rel` of each `PowerEMA` to keep. The first is the one that
            `state.average` and the adapters show.
        every: Move only on each nth call.

    >>> ema = PostHocEMA()
    >>> ema.update(ema.init(0.0), 1.0).averages
    (array(1.), array(1.))
    """

    sigma_rels: Sequence[float] = (0.05, 0.10)
    _: KW_ONLY
    every: int = 1

    def __post_init__(self) -> None:
        given: Any = self.sigma_rels
        if isinstance(given, str) or not hasattr(given, "__len__"):
            raise TypeError(f"sigma_rels must be a sequence of numbers, got {given!r}")
        checked = tuple([check_sigma_rel(f"sigma_rels[{i}]", x) for i, x in enumerate(given)])
        if not checked or len(set(checked)) < len(checked):
            raise ValueError(f"sigma_rels must hold one or more different numbers, got {checked}")
        validation.set_fields(
            self, sigma_rels=checked, every=validation.integer("every", self.every)
        )

    def snapshot(
        self,
        state: PostHocEMAState,
        directory: StrPath,
        *,
        dtype: Any = None,
        collective: bool = False,
        resumed_at: int | Array | None = None,
    ) -> Path:
        """Add the averages to a folder of snapshots, atomically.

        Snapshots of this step and later belong to a run that has been rewound, or to an earlier
        trial. They are moved to a subfolder, with a warning.

        Args:
            state: What `update` returned.
            directory: The folder, which holds one run's snapshots. It is made if need be.
            dtype: A floating-point type to store them in, such as "float16". By default their own.
            collective: Every process calls this, shards are gathered, and the main one writes.
            resumed_at: For a run's first snapshot, the step that it started from or went back to;
                0 for a new run. Whatever the folder holds of later steps is moved too.

        Returns:
            The new file.

        Raises:
            ValueError: If the folder holds snapshots of other settings or other shapes. Without
                `resumed_at`, also if it holds earlier ones that may be another run's: the last
                was not written by this process since `init`, or is of a later step. With it,
                if the run has already written the snapshot before this one.
        """
        averages, step = self._open(state)
        # A new run owns no snapshot, not even one of step 0.
        own_until = None if resumed_at is None else read_step("resumed_at", resumed_at) or -1
        contents = _snapshots.Contents(
            self.sigma_rels, self.every, averages, step, resumed_at=own_until
        )
        written = _written.setdefault((*self.sigma_rels, self.every), {})
        return _snapshots.write(directory, contents, dtype, collective, written)

    def _begin_run(self) -> None:
        _written[*self.sigma_rels, self.every] = {}

    def _count(self) -> int:
        return len(self.sigma_rels)

    def _state_type(self) -> type[PostHocEMAState]:
        return PostHocEMAState

    def _state(self, averages: Sequence[Tree], step: Array) -> PostHocEMAState:
        return PostHocEMAState(tuple(averages), step)

    def _open(self, state: Any) -> tuple[list[Tree], Array]:
        validation.require_state("state", state, PostHocEMAState)
        if len(state.averages) != len(self.sigma_rels):
            raise ValueError(f"state holds {len(state.averages)} averages, so is not of {self!r}")
        return list(state.averages), state.step

    def _move_at(self, backend: Backend, step: Array, owner: Backend) -> Move:
        return _power_move(backend, step, [gamma(x) for x in self.sigma_rels], self.every)


def check_sigma_rel(name: str, value: Any) -> float:
    return validation.number(name, value, 0, _EQUAL_MEAN, above=True)


def gamma(sigma_rel: float) -> float:
    """The largest root of `g**3 + 7 g**2 + (16 - s) g + (12 - s)`, with `s = sigma_rel ** -2`."""
    # With g = x - 7/3 the cubic is x**3 - p x + q, whose three real roots are cosines.
    s = sigma_rel**-2
    p, q = s + 1 / 3, 4 * s / 3 + 2 / 27
    radius = 2 * math.sqrt(p / 3)
    return radius * math.cos(math.acos(-3 * q / (p * radius)) / 3) - 7 / 3


@formula()
def _power_move(backend: Backend, step: Array, gammas: list[float], every: int) -> Move:
    xp, t = backend.xp, step + 1
    # At the first move the logarithm is -inf, and the weight exactly 1.
    log_ratio = xp.log1p(-xp.where(t > every, every / widest(backend, t), 1.0))
    weights = [-xp.expm1((gamma + 1) * log_ratio) for gamma in gammas]
    return Move(weights, (t < every) | (t % every == 0))
