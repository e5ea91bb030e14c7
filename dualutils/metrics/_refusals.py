"""Errors for bad input that an update could not see, and so has counted in its state."""

from dualutils.metrics._reading import PROBABILITY_SLACK


def no_bad_labels(count: int) -> None:
    if count:
        raise ValueError(
            f"{count} labels were not among the classes. If they are padding, pass ignore_index= "
            "or mask="
        )


def no_probabilities(mean_distance: float) -> None:
    """`mean_distance` is that of the rows' sums from 1."""
    if mean_distance < PROBABILITY_SLACK:
        raise ValueError(
            "each row of logits adds up to 1, so they are probabilities, which a second softmax "
            "would flatten. Pass the logits, or the probabilities' log"
        )
