"""Histograms of scores that merge by addition, and the area under the ROC curve that they give.

Fixed bins suit logits and probabilities. For scores of any other offset and scale, each score's
bits are also cut into overlapping digits, with a histogram for each. The first digit orders the
scores roughly, and each later one orders the pairs that the one before left tied. So the bins
follow the scores, although no state depends on where they lie. The digits are float32's, so wider
scores add a histogram of fingerprints, which shows whether those that share all digits are equal.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core.protocol import Backend
from dualutils._core.types import Array

_LOGIT_SCALE = 4.0  # Half of the bins beyond each end of [0, 1] lie within this distance of it.
_LOWEST = float(np.finfo(np.float32).min)
_BASE, _SHIFTS = 4096, (20, 13, 6, 0)
_DIGITS_END, _FINGERPRINTS = 2 * len(_SHIFTS) * _BASE, 509  # A prime, so that every bit counts.
DIGIT_COUNTS = _DIGITS_END + 2 * _FINGERPRINTS


def find_bins(backend: Backend, scores: Array, bins: int, *, are_probabilities: bool) -> Array:
    """Bins from 1 that never fall as the score rises, and 0 for NaN.

    Half are for [0, 1], by fourth roots that spread out probabilities near either end. A quarter
    are for each side of it. Roots and quotients round alike everywhere, as logarithms do not.
    """
    xp, inside = backend.xp, scores.clip(0, 1)
    place = xp.sqrt(xp.sqrt(inside)) - xp.sqrt(xp.sqrt(1 - inside))
    if not are_probabilities:
        beyond = scores - inside
        place = place + xp.copysign(1 - _LOGIT_SCALE / (_LOGIT_SCALE + abs(beyond)), beyond)
    position = (place * (bins / 4) + (bins / 2 + 1)).clip(1, bins)
    return backend.as_index(xp.nan_to_num(position))


def find_fingerprints(backend: Backend, scores: Array) -> Array:
    """Small integers that are equal where the scores are; None if float32 holds the scores."""
    if backend.kind(scores) == "float" and scores.dtype.itemsize == 8:
        return abs(scores).view(backend.xp.int64) % _FINGERPRINTS
    is_wide = backend.kind(scores) == "int" and scores.dtype.itemsize >= 4
    return backend.as_index(scores) % _FINGERPRINTS if is_wide else None


def find_digits(backend: Backend, scores: Array, positive: Array, fingerprints: Array) -> Array:
    """On a new last axis, each score's place in the histogram of each digit, for its label."""
    xp = backend.xp
    scores = xp.astype(scores, xp.float32, copy=False)
    bits, device = xp.nan_to_num(scores, nan=_LOWEST).view(xp.int32), backend.device(scores)
    keys = xp.where(bits < 0, -(2**31) - bits, bits)  # These rise with the scores, and -0 is 0.
    # `_SHIFTS`, with no upload.
    shifts = xp.arange(20, -2, -7, dtype=xp.int32, device=device).clip(0)
    digits = (keys[..., None] >> shifts) & (_BASE - 1)
    starts = xp.arange(0, _DIGITS_END, 2 * _BASE, device=device)
    places = (positive * _BASE)[..., None] + starts + digits
    if fingerprints is None:
        return places
    return xp.concat([places, (2 * fingerprints + positive + _DIGITS_END)[..., None]], axis=-1)


def areas(counts: NDArray[Any], digits: NDArray[Any] | None) -> list[NDArray[Any]]:
    """For `(curves, 2, bins + 1)` counts: the areas, their error bounds, and the part of each bound
    that is not explained by equal scores or by the width of bins that suit the scores."""
    counts = counts.astype(np.float64)
    halves = 2 * counts.sum(axis=2).prod(axis=1)  # A pair that is counted as tied is off by a half.
    lead, tied = _lead(counts[:, 0], counts[:, 1]), counts.prod(axis=1)[:, 1:]  # Two NaNs do tie.
    doubtful = tied.sum(axis=1)
    # A state that 0.2.0 stored has counts without digits.
    if digits is None or digits[:_DIGITS_END].sum() < len(_SHIFTS) * counts.sum():
        # Where scores spread evenly over neighbouring bins, a bin's pairs fall either way alike.
        unresolved = (-np.diff(tied, 2, prepend=0, append=0) / 2).clip(0).sum(axis=1)
    else:
        tables = digits[:_DIGITS_END].reshape(len(_SHIFTS), 2, _BASE).astype(np.float64)
        wide = digits[_DIGITS_END:].reshape(-1, 2).astype(np.float64)
        doubtful, lead = np.array(min((doubtful[0], lead[0]), *_refine(tables)))[:, None]
        differing = wide.sum(axis=0).prod() - wide.prod(axis=1).sum()
        # Equal scores tie in every histogram.
        unresolved = doubtful - min(*tables.prod(axis=1).sum(axis=1), halves[0] / 2 - differing)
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
