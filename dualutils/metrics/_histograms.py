"""Histograms of scores that merge by addition, and the area under the ROC curve that they give.

Fixed bins suit logits and probabilities. For scores of any other offset and scale, each score's
bits are also cut into overlapping digits, with a histogram for each. The first digit orders the
scores roughly, and each later one orders the pairs that the one before left tied. So the bins
follow the scores, although no state depends on where they lie.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core.protocol import Backend
from dualutils._core.types import Array

_LOGIT_SCALE = 4.0  # Half of the bins beyond each end of [0, 1] lie within this distance of it.
_FAR = 64  # This fraction of the bins, at each end, lies beyond about 60, where no logit does.
_LOWEST = float(np.finfo(np.float32).min)
_BASE, _SHIFTS = 4096, (20, 13, 6, 0)
DIGIT_COUNTS = 2 * len(_SHIFTS) * _BASE


def find_bins(backend: Backend, scores: Array, bins: int) -> Array:
    """Bins from 1 that never fall as the score rises, and 0 for NaN.

    Half are for [0, 1], by fourth roots that spread out probabilities near either end. A quarter
    are for each side of it. Roots and quotients round alike everywhere, as logarithms do not.
    """
    xp, inside = backend.xp, scores.clip(0, 1)
    within = xp.sqrt(xp.sqrt(inside)) - xp.sqrt(xp.sqrt(1 - inside))
    beyond = scores - inside
    beyond = xp.copysign(1 - _LOGIT_SCALE / (_LOGIT_SCALE + abs(beyond)), beyond)
    position = ((within + beyond) * (bins / 4) + (bins / 2 + 1)).clip(1, bins)
    return backend.as_index(xp.nan_to_num(position))


def find_digits(backend: Backend, scores: Array, positive: Array) -> Array:
    """On a new last axis, each score's place in the histogram of each digit, for its label."""
    xp = backend.xp
    scores = xp.astype(scores, xp.float32, copy=False)
    bits, device = xp.nan_to_num(scores, nan=_LOWEST).view(xp.int32), backend.device(scores)
    keys = xp.where(bits < 0, -(2**31) - bits, bits)  # These rise with the scores, and -0 is 0.
    # `_SHIFTS`, with no upload.
    shifts = xp.arange(20, -2, -7, dtype=xp.int32, device=device).clip(0)
    digits = (keys[..., None] >> shifts) & (_BASE - 1)
    starts = xp.arange(0, DIGIT_COUNTS, 2 * _BASE, device=device)
    return (positive * _BASE)[..., None] + starts + digits


def areas(counts: NDArray[Any], digits: NDArray[Any] | None) -> list[NDArray[Any]]:
    """For `(curves, 2, bins + 1)` counts: the areas, their error bounds, and the part of each bound
    that is not explained by equal scores or by the width of bins that suit the scores."""
    counts = counts.astype(np.float64)
    halves = 2 * counts.sum(axis=2).prod(axis=1)  # A pair that is counted as tied is off by a half.
    lead, tied = _lead(counts[:, 0], counts[:, 1]), counts.prod(axis=1)[:, 1:]  # Two NaNs do tie.
    doubtful = tied.sum(axis=1)
    if digits is None:
        far = max(tied.shape[1] // _FAR, 1)
        unresolved = tied[:, :far].sum(axis=1) + tied[:, -far:].sum(axis=1)
    elif digits.sum() < len(_SHIFTS) * counts.sum():  # Stored by 0.2.0, which had no digits.
        unresolved = 0 * doubtful
    else:
        tables = digits.reshape(len(_SHIFTS), 2, _BASE).astype(np.float64)
        doubtful, lead = np.array(min((doubtful[0], lead[0]), *_refine(tables)))[:, None]
        unresolved = doubtful - tables.prod(axis=1).sum(axis=1).min()  # Equal scores tie in all.
    return [0.5 + lead / halves, doubtful / halves, unresolved / halves]


def _lead(negatives: NDArray[Any], positives: NDArray[Any]) -> Any:
    """The pairs whose positive is in a higher bin, less those where it is in a lower one."""
    through = negatives.cumsum(axis=-1)
    return (positives * (2 * through - negatives - through[..., -1:])).sum(axis=-1)


def _refine(tables: NDArray[Any]) -> list[tuple[float, float]]:
    """After each digit, how many pairs are in doubt, and the `_lead`.

    A digit's bins form groups that share the bits which the digit before also has. A group holds
    the pairs that were tied so far, and some strays from far apart, whose order here means nothing.
    """
    lead = _lead(*np.roll(tables[0], _BASE // 2, axis=-1))  # The negative scores come first.
    tied, strays, all_strays = tables[0].prod(axis=0).sum(), 0.0, 0.0
    found = [(tied, lead)]
    for table, before, shift in zip(tables[1:], _SHIFTS, _SHIFTS[1:], strict=False):
        groups = table.reshape(2, -1, 1 << (before - shift))
        strays += groups.sum(axis=2).prod(axis=0).sum() - tied
        lead, tied = lead + _lead(*groups).sum(), table.prod(axis=0).sum()
        all_strays += strays
        found.append((tied + all_strays, lead))
    return found
