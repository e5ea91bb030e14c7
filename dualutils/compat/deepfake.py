"""The `utils.py` of Multi-attentional Deepfake Detection, with the metrics of TFace."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import dualutils as du
from dualutils._core.types import Array
from dualutils.compat import _imports
from dualutils.compat._labels import as_class_ids
from dualutils.monitor import Progress

__all__ = ["ACC", "compute_metrics", "cont_grad", "dist_average", "gather_tensor"]
__all__ += _imports.names()


def __getattr__(name: str) -> object:
    return _imports.find(__name__, name)


class dist_average:
    """The mean of a scalar over all steps of all ranks.

    Args:
        local_rank: Kept as an attribute, beside the global `rank` and the `world_size`. Values may
            be on any device.

    >>> loss = dist_average(0)
    >>> loss.step(1.0)
    >>> loss.step(2.0)
    >>> loss.get()
    1.5
    """

    def __init__(self, local_rank: Any) -> None:
        self.local_rank = local_rank
        self.rank, self.world_size = du.distributed.rank(), du.distributed.world_size()
        self._progress = Progress(window=1)

    @property
    def count(self) -> int:
        """How many steps this process has taken."""
        return int(self._progress["input_"].count) if "input_" in self._progress else 0

    @property
    def acc(self) -> np.float64:
        """The sum of this process's values: a float that also has a tensor's `item`."""
        return np.float64(self._progress["input_"].total if self.count else 0)

    def step(self, input_: float | Array) -> None:
        """Add `input_`, a number or any backend's scalar."""
        self._progress.update(input_=input_)

    def get(self) -> float:
        """The mean so far, or NaN. Every rank must call this, and may do so again."""
        everyone = self._progress.synced()
        return everyone["input_"].mean if "input_" in everyone else math.nan


def ACC(x: Array, y: Array) -> Array:
    """The top-1 accuracy, as a scalar array.

    Args:
        x: `(N, C)` logits.
        y: `(N,)` or `(N, 1)` classes, as integers, floats or booleans.
    """
    return du.metrics.topk_accuracy(x, as_class_ids("y", y))


def compute_metrics(model_outputs: Array, labels: Array) -> tuple[float, float, float, int, int]:
    """The accuracies on real and on fake samples.

    Args:
        model_outputs: `(N, 2)` logits.
        labels: `(N,)` or `(N, 1)`: 0 for real and 1 for fake, as integers, floats or booleans.

    Returns:
        Overall, real and fake accuracy, then both counts. An absent class scores 0.0.

    >>> compute_metrics([[2.0, 0.0], [0.0, 2.0]], [0, 0])
    (0.5, 0.5, 0.0, 2, 0)
    """
    metric = du.metrics.RealFakeAccuracy()
    labels = as_class_ids("labels", labels)
    results = metric.compute(metric.update(metric.init(), model_outputs, labels))
    overall, real, fake, reals, fakes = (0.0 if math.isnan(x) else x for x in results.values())
    return overall, real, fake, int(reals), int(fakes)


def gather_tensor(
    inp: Sequence[Array], world_size: int | None = None, dist_: bool = True, to_numpy: bool = False
) -> Array:
    """Stack a list of arrays, and join the stacks of all ranks along their first axis.

    Args:
        inp: Arrays of one shape. Ranks may hold different numbers of them.
        world_size: Not needed.
        dist_: False leaves out the other ranks.
        to_numpy: Whether to return a NumPy array.
    """
    stacked = du.asarray(inp)
    if dist_:
        stacked = du.distributed.gather(stacked)
    return du.to_numpy(stacked) if to_numpy else stacked


def cont_grad(x: Array, rate: float = 1) -> Array:
    """Return `x`, of any shape, and multiply the gradient that flows back through it by `rate`."""
    return du.scale_gradient(x, rate)
