"""The `utils.py` of Multi-attentional Deepfake Detection, with the metrics of TFace."""

import math
from collections.abc import Sequence
from typing import Any

import dualutils as du
from dualutils._core.types import Array
from dualutils.monitor import Progress

__all__ = ["ACC", "compute_metrics", "cont_grad", "dist_average", "gather_tensor"]


class dist_average:
    """The mean of a scalar over all steps of all ranks. `local_rank` is not needed.

    >>> loss = dist_average(0)
    >>> loss.step(1.0)
    >>> loss.step(2.0)
    >>> loss.get()
    1.5
    """

    def __init__(self, local_rank: Any) -> None:
        self.rank = local_rank
        self._progress = Progress(window=1)

    def step(self, input_: float | Array) -> None:
        self._progress.update(input_=input_)

    def get(self) -> float:
        """The mean so far, or NaN. Every rank must call this, and may do so again."""
        everyone = self._progress.synced()
        return everyone["input_"].mean if "input_" in everyone else math.nan


def ACC(x: Array, y: Array) -> Array:
    """The top-1 accuracy of logits `x`, as a scalar array."""
    return du.metrics.topk_accuracy(x, y)


def compute_metrics(model_outputs: Array, labels: Array) -> tuple[float, float, float, int, int]:
    """Overall, real and fake accuracy, then both counts. An absent class scores 0.0.

    >>> compute_metrics([[2.0, 0.0], [0.0, 2.0]], [0, 0])
    (0.5, 0.5, 0.0, 2, 0)
    """
    metric = du.metrics.RealFakeAccuracy()
    results = metric.compute(metric.update(metric.init(), model_outputs, labels))
    overall, real, fake, reals, fakes = (0.0 if math.isnan(x) else x for x in results.values())
    return overall, real, fake, int(reals), int(fakes)


def gather_tensor(
    inp: Sequence[Array], world_size: int | None = None, dist_: bool = True, to_numpy: bool = False
) -> Array:
    """Stack a list of arrays, and with `dist_` join every rank's. `world_size` is not needed."""
    stacked = du.asarray(inp)
    if dist_:
        stacked = du.distributed.gather(stacked)
    return du.to_numpy(stacked) if to_numpy else stacked


def cont_grad(x: Array, rate: float = 1) -> Array:
    """Return `x`, and multiply the gradient that flows back through it by `rate`."""
    return du.scale_gradient(x, rate)
