"""Expressing one average as a weighted sum of snapshots.

Every average is a known weighting of the steps. Two consecutive snapshots of one average differ by
a mean over just the steps between them, so the fit splits into a small problem for each interval:
mix these means so that the interval gets the target's total weight, and the running sum of the
weighting is as close to the target's as can be. The running sum matters because weights drift:
its error is the result's own, if they follow a random walk.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core.backends import load_backend
from dualutils._core.protocol import Backend
from dualutils.ema._base import ScheduledAverage

Floats = NDArray[np.float64]

# Gives up a fit that would gain less than rounding in the snapshots costs.
_RIDGE = 1e-6


class Fit(NamedTuple):
    coefficients: Floats  # (snapshots, averages in each); they sum to 1.
    error: float  # For a random walk, as a share of the target's distance from the last weights.


def decays(settings: ScheduledAverage[Any], start: int, stop: int, owner: Backend) -> Floats:
    """`(averages, stop - start)`: the decay of each call after `start` earlier ones."""
    host, steps = load_backend("numpy"), np.arange(start, stop)
    try:
        weights, due = settings._move_at(host, steps, owner)
    except (RuntimeError, TypeError, ValueError):  # A decay function that takes only scalars.
        moves = [settings._move_at(host, host.counter(step), owner) for step in steps]
        weights, due = np.transpose([m.weights for m in moves]), [m.due for m in moves]  # type: ignore[assignment]
    return np.where(due, 1 - np.array(weights), 1.0)


def _products_to_end(decays: Floats) -> Floats:
    """For each call, the share of the final average that comes from before it."""
    return np.cumprod(decays[..., ::-1], axis=-1, dtype=np.float64)[..., ::-1]


def fit(
    kept: ScheduledAverage[Any],
    steps: Sequence[int],
    targets: Sequence[ScheduledAverage[Any]],
    step: int,
    owner: Backend,
) -> list[Fit]:
    """Fit each of the targets' averages at `step` by the averages of `kept` at `steps`."""
    count = sum(target._count() for target in targets)
    coefficients = np.zeros((count, len(steps), kept._count()))
    missed, distance = np.zeros(count), np.zeros(count)
    # Of snapshots with no move between them, which are equal, the first stands for all.
    moves = [0, *[s // kept.every + min(s, kept.every) for s in steps]]
    used = [i for i in range(len(steps)) if i == 0 or moves[i + 1] > moves[i]]
    earlier = np.ones(count)  # The share of each target that lies before the intervals done.
    for before, index in reversed(list(itertools.pairwise([None, *used]))):
        assert index is not None
        start = 0 if before is None else steps[before]
        stop = max(step, steps[index]) if index == used[-1] else steps[index]
        wanted = np.ones((count, stop - start))
        if (end := min(stop, step)) > start:
            rows = [decays(target, start, end, owner) for target in targets]
            wanted[:, : end - start] = _products_to_end(np.concatenate(rows))
        wanted *= earlier[:, None]
        distance += np.square(wanted[:, : end - start]).sum(axis=1)
        # The first interval also stands in for the initial weights.
        left = np.zeros(count) if before is None else wanted[:, 0].copy()
        running = _products_to_end(decays(kept, start, stop, owner))
        carried = np.zeros(kept._count()) if before is None else running[:, 0].copy()
        shapes = (running - carried[:, None]) / (1 - carried[:, None])
        mix, residual = _mix(shapes, wanted - left[:, None], earlier - left, 1 - carried)
        coefficients[:, index] += mix / (1 - carried)
        if before is not None:
            coefficients[:, before] -= mix * carried / (1 - carried)
        missed, earlier = missed + residual, left
    errors = np.sqrt(missed / np.maximum(distance, 1))
    return [Fit(*pair) for pair in zip(coefficients, errors.tolist(), strict=True)]


def _mix(shapes: Floats, wanted: Floats, totals: Floats, renewed: Floats) -> tuple[Floats, Floats]:
    """Least squares for `mix @ shapes = wanted`, where each row of `mix` has its given total."""
    count = len(shapes)
    mean = shapes.mean(axis=0)
    rest, directions = wanted - totals[:, None] * mean, shapes - mean
    # An interval's mean is a difference of snapshots, with their rounding magnified.
    gram = directions @ directions.T + (_RIDGE / renewed.min()) ** 2 * np.eye(count)
    shifts = np.linalg.lstsq(gram, directions @ rest.T, rcond=1e-13)[0].T
    shifts -= shifts.mean(axis=1, keepdims=True)
    residual = np.square(rest - shifts @ directions).sum(axis=1)
    return totals[:, None] / count + shifts, residual
