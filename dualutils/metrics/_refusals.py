"""Errors for bad input that an update could not see, and so has counted in its state."""

from dualutils._core.labels import ARE_PROBABILITIES, PROBABILITY_SLACK

SIGNED_LABELS = "For labels of -1 and 1, pass labels > 0"


def no_bad_labels(count: int, *, binary: bool = False) -> None:
    if count:
        raise ValueError(
            f"{count} labels were not among the classes. If they are padding, pass ignore_index= "
            "or mask=" + (f". {SIGNED_LABELS}" if binary else "")
        )


def no_probabilities(mean_distance: float) -> None:
    """`mean_distance` is that of the rows' sums from 1."""
    if mean_distance < PROBABILITY_SLACK:
        raise ValueError(ARE_PROBABILITIES)


def no_probability_rows(rows: int, samples: int) -> None:
    """`rows` of the `samples` added up to 1, which a few rows of logits do by chance."""
    if rows > samples / 2:
        raise ValueError(ARE_PROBABILITIES)
