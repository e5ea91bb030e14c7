"""The Inception Score, from sums that can be streamed and merged."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.types import Array
from dualutils.generative._statistics import host_float64


class InceptionScore(NamedTuple):
    """The result of `inception_score`.

    Attributes:
        mean: The mean of the splits' scores, from 1 to the number of classes.
        std: Their standard deviation, over n.
    """

    mean: float
    std: float


class SplitSums(NamedTuple):
    """All that the score needs, with a row for each split."""

    sizes: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    entropies: NDArray[np.float64]


def inception_score(
    probabilities: Array, splits: int = 10, *, shuffle: bool = True
) -> InceptionScore:
    """`exp(mean KL(p || the split's mean p))`, for each of some splits of the rows.

    Args:
        probabilities: `(N, classes)` rows that sum to 1. Not logits.
        splits: How many splits to divide the rows into, at most N.
        shuffle: Deal the rows to the splits by a fixed shuffle, as `evaluate` does. False splits
            them as they come, as other tools do; rows in class order then score near 1.

    Returns:
        The mean of the splits' scores and their standard deviation.

    Raises:
        ValueError: If the rows are not probabilities, or are fewer than `splits`.

    Examples:
        >>> inception_score([[1.0, 0.0], [0.0, 1.0]], splits=1)
        InceptionScore(mean=2.0, std=0.0)
    """
    splits = validation.integer("splits", splits)
    rows = read_probabilities("probabilities", probabilities)
    if len(rows) < splits:
        raise ValueError(f"splits must be at most the {len(rows)} rows given, got {splits}")
    deal = shuffled_splits if validation.flag("shuffle", shuffle) else _consecutive_splits
    return score(sum_by_split(rows, deal(len(rows), splits), splits))


def read_probabilities(name: str, probabilities: Array) -> NDArray[np.float64]:
    rows = host_float64(name, probabilities)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} must have shape (samples, classes), got {rows.shape}")
    if not np.isfinite(rows).all():
        raise ValueError(f"{name} must be finite, got NaN or infinite values")
    # Loose enough for a softmax in bfloat16.
    if (rows < 0).any() or (np.abs(rows.sum(axis=1) - 1) > 0.02).any():
        raise ValueError(
            f"{name} must have rows that sum to 1 with no negative value; apply a softmax to logits"
        )
    return rows


def _consecutive_splits(count: int, splits: int) -> NDArray[np.intp]:
    return np.repeat(np.arange(splits), np.diff(np.arange(splits + 1) * count // splits))


def shuffled_splits(count: int, splits: int) -> NDArray[np.intp]:
    """Each sample's split. NumPy promises that `RandomState` never changes its stream."""
    return np.random.RandomState(0).permutation(_consecutive_splits(count, splits))


def sum_by_split(rows: NDArray[np.float64], split_of_row: NDArray[Any], splits: int) -> SplitSums:
    totals = np.zeros((splits, rows.shape[1]))
    np.add.at(totals, split_of_row, rows)
    sizes = np.bincount(split_of_row, minlength=splits).astype(np.float64)
    entropies = np.bincount(split_of_row, _entropy(rows), minlength=splits).astype(np.float64)
    return SplitSums(sizes, totals, entropies)


def merge(a: SplitSums, b: SplitSums) -> SplitSums:
    return SplitSums(*map(np.add, a, b))


def score(sums: SplitSums) -> InceptionScore:
    # The mean KL divergence is the entropy of the mean, less the mean of the entropies.
    marginals = sums.probabilities / sums.sizes[:, None]
    scores = np.exp(_entropy(marginals) - sums.entropies / sums.sizes)
    return InceptionScore(float(scores.mean()), float(scores.std()))


def _entropy(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    entropy: NDArray[np.float64] = -(rows * np.log(np.where(rows > 0, rows, 1.0))).sum(axis=1)
    return entropy
