"""When `for_run`'s temperatures may move, and what counts against a label.

A row's excess is its loss minus the entropy of its prediction. It is positive where the model
contradicts the label, and averages to zero while the model is calibrated. An underfitted model
contradicts right labels too, so nothing heats until the running means show memorising.
"""

import math
from typing import NamedTuple

from dualutils._core.protocol import Backend
from dualutils._core.types import Array

# The model fits its labels once the positive part of the excess is under 0.42 of the negative.
_FITS_BELOW = -1.4
# Above this mean positive part, labels have been contradicted often and with confidence.
_NOISY_ABOVE = 0.33
# Those are being memorised once that part has left its peak, and the mean has turned negative.
_OFF_PEAK, _NEGATIVE_BELOW = 0.9, -0.05


class Verdict(NamedTuple):
    """What one step may do, as boolean scalars."""

    heats: Array
    accuses: Array


def judge(gauge: Array) -> Verdict:
    positive, mean, peak = gauge[0], gauge[1], gauge[2]
    fits, noisy = mean < _FITS_BELOW * positive, peak > _NOISY_ABOVE
    gives_in = (positive < _OFF_PEAK * peak) & (mean < _NEGATIVE_BELOW)
    # What a model with few errors has yet to fit is more likely hard than wrong.
    return Verdict(heats=fits | (noisy & gives_in), accuses=noisy | ~fits)


def evidence(backend: Backend, excess: Array, verdict: Verdict) -> Array:
    """The excess that counts. One that is not finite stays so, and moves nothing."""
    return backend.xp.where(excess > 0, excess * verdict.accuses, excess)


def observe(backend: Backend, gauge: Array, excess: Array, window: int) -> Array:
    """Move the running means toward a batch's excess. Gives up `gauge`."""
    xp = backend.xp
    errors = xp.stack([excess.clip(0, None), excess]) - gauge[:2, None]
    errors = xp.where(abs(excess) < math.inf, errors, 0.0).sum(1) / max(window, excess.shape[0])
    change = xp.concat([errors, (gauge[:1] - gauge[2:]).clip(0, None)])
    change = xp.astype(change, gauge.dtype, copy=False)
    return backend.add_product(gauge, change, xp.ones_like(change))
