"""Averages of weights: power, exponential and equal, and any of them chosen after training.

For a whole model, see `ModelEMA` in `dualutils.torch` and `dualutils.flax`.
"""

from dualutils.ema._adapting import Average
from dualutils.ema._average import EMA, SWA, EMAState, SWAState
from dualutils.ema._power import PostHocEMA, PostHocEMAState, PowerEMA, PowerEMAState
from dualutils.ema._reconstruction import reconstruct

__all__ = [
    "EMA",
    "SWA",
    "Average",
    "EMAState",
    "PostHocEMA",
    "PostHocEMAState",
    "PowerEMA",
    "PowerEMAState",
    "SWAState",
    "reconstruct",
]
