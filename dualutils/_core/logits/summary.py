"""What is kept of each row of logits."""

from collections.abc import Callable
from typing import NamedTuple

from dualutils._core.logits.head import Linear
from dualutils._core.trees import replace
from dualutils._core.types import Array


class Summary(NamedTuple):
    """A few numbers for each row of logits. It goes to the losses and metrics in their place.

    Every array has the labels' shape. The floats are float32, or float64 if the logits were. The
    first four have gradients. A masked row is 0 in every field. Where there is no such class, an
    integer field holds `num_classes`.

    Attributes:
        log_prob: The label's log-probability.
        logsumexp: The logarithm of the sum of the row's exponentials.
        entropy: The prediction's entropy, in nats.
        mean_log_prob: The mean log-probability of all classes, which label smoothing needs.
        confidence: The top class's probability.
        sum_of_squares: The sum of the squared probabilities, which the Brier score needs.
        sum_of_logits: The row's sum. It is 1 if probabilities were taken for logits.
        margin: The label's logit minus the rival's.
        predicted: The top class, and the lowest in a tie.
        rank: How many classes come before the label, so 0 where the prediction is right.
        rival: The best class other than the label.
        label: The label itself.
        mask: True for the rows that count.
        classes: Holds `num_classes` as its only key, which `jit` keeps constant.
    """

    log_prob: Array
    logsumexp: Array
    entropy: Array
    mean_log_prob: Array
    confidence: Array
    sum_of_squares: Array
    sum_of_logits: Array
    margin: Array
    predicted: Array
    rank: Array
    rival: Array
    label: Array
    mask: Array
    classes: dict[int, tuple[()]]

    @property
    def num_classes(self) -> int:
        """How many classes the logits had."""
        return count_classes(self)


FIELDS = Summary._fields[:-2]
"""Those that come from the logits."""


def map_arrays(function: Callable[[Array], Array], summary: Summary) -> Summary:
    return replace(
        summary, **{name: function(getattr(summary, name)) for name in (*FIELDS, "mask")}
    )


def count_classes(logits: Array) -> int:
    """Of `(..., C)` logits, a head or a summary. torch 2.7 cannot compile the property."""
    if isinstance(logits, Linear):
        logits = logits.weight.T
    classes: int = next(iter(logits.classes)) if isinstance(logits, Summary) else logits.shape[-1]
    return classes
