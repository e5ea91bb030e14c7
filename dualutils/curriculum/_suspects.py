"""Which samples the audit lists, from their means over the run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_PRIOR_SHARE = 0.75  # All of it would clear a rare label that the model confidently contradicts.
_ALWAYS_LISTED = 0.03
_DEVIATIONS = 3.0
_NORMAL_QUARTILE = 0.6745  # In standard deviations.


def look_wrong(
    at_label: NDArray[Any], at_rival: NDArray[Any], label: NDArray[Any], rival: NDArray[Any]
) -> NDArray[np.bool_]:
    """From each sample's mean log probability, and class, of the label and of its rival."""
    margin, counts = at_label - at_rival, 1 + np.bincount(label, minlength=rival.max(initial=0) + 1)
    # The model favours the commoner class, which is no evidence against a rare label.
    spared = margin + _PRIOR_SHARE * np.log(counts[rival] / counts[label]).clip(0)
    contradicted: NDArray[np.bool_] = spared < 0
    if not contradicted.any() or not (margin > 0).any():
        return contradicted
    # If about as many margins lie as far above the usual one, the negative ones may be only the
    # tail of the hard samples. The list is then cut to the share that looks wrong.
    if (margin > 2 * np.median(margin[margin > 0])).sum() < contradicted.sum() / 2:
        return contradicted
    confidence = np.maximum(at_label, at_rival)
    error = contradicted[confidence >= np.median(confidence)].mean()
    share = min(max(2 * error, _ALWAYS_LISTED), 1)
    listed: NDArray[np.bool_] = contradicted & (
        spared <= np.quantile(spared, share, method="higher")
    )
    return listed


def find_outliers(margin: NDArray[Any], labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The sequences that are far harder than the rest, and those that are far easier.

    A model gets most tokens of good text wrong, so a margin's sign alone says nothing. Unlike
    the loss, the margin is not extreme while the model is untrained, so one epoch will do.
    """
    # The densest half shows the clean samples, even where many are bad.
    ordered, half = np.sort(margin), len(margin) // 2
    widths = ordered[half:] - ordered[: len(margin) - half]
    usual = np.median(ordered[widths.argmin() :][: half + 1])
    # A short sequence's mean is noisier. The counts include repeated visits, so only their ratios
    # are used, and the share of that noise is fitted: by Student's t, which outliers move little.
    room = np.sqrt(1 + 4.0 ** np.arange(-3, 3)[:, None] * np.median(labels) / labels)
    gaps, reach = abs(margin - usual), np.inf
    for _ in range(3):  # Each round leaves out the outliers that widened the last one's spread.
        spread = np.median((gaps / room)[:, gaps <= reach], axis=1, keepdims=True)
        deviations = room * spread.clip(1e-6) / _NORMAL_QUARTILE
        misfit = np.log(deviations) + 2 * np.log1p((gaps / deviations) ** 2 / 3)
        reach = _DEVIATIONS * deviations[misfit.sum(1).argmin()]
    return margin < np.minimum(usual - reach, 0), margin > np.maximum(usual + reach, 0)
