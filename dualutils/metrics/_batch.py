"""The work on one batch of logits that several metrics need, done once."""

from typing import NamedTuple

from dualutils._core import numerics
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

# How far from 1 a row of probabilities may add up. bfloat16 rounds each entry by up to 0.4%.
PROBABILITY_SLACK = 0.01


class Softmax(NamedTuple):
    """The probabilities are `odds / total`."""

    highest: Array  # Of the logits, `(..., 1)`. Its odds are 1.
    odds: Array
    total: Array


class Batch:
    """`(..., C)` scores and their `(...)` labels, inside a formula.

    `keys` are numbers in the order of the scores; see `_reading.keep_order`.
    """

    # Plain attributes hold the results, since torch.compile cannot trace cached_property.
    def __init__(self, backend: Backend, scores: Array, labels: Array, keys: Array = None) -> None:
        self.backend, self.labels = backend, labels
        self.scores = backend.stop_gradient(scores)
        self._keys = self.scores if keys is None else keys
        self._ids: tuple[Array, Array] | None = None
        self._at_label: Array = None
        self._highest: Array = None
        self._predicted: Array = None
        self._softmax: Softmax | None = None

    def ids(self) -> tuple[Array, Array]:
        """Labels that are safe to index with, and which were classes. None means all."""
        if self._ids is None:
            classes, seen = self.scores.shape[-1], self.backend.peek(self.labels)
            if seen is not None and (seen.size == 0 or (seen.min() >= 0 and seen.max() < classes)):
                self._ids = self.labels, None
            else:
                clipped = self.labels.clip(0, classes - 1)
                self._ids = clipped, clipped == self.labels
        return self._ids

    def at_label(self) -> Array:
        """Each label's own score, `(..., 1)`."""
        if self._at_label is None:
            self._at_label = self.backend.take_along(self.scores, self.ids()[0][..., None])
        return self._at_label

    def rank(self) -> tuple[Array, Array]:
        """How many classes rank before each label, and where that means anything. None is all."""
        ids, known = self.ids()
        index = ids[..., None]
        plain = self._keys is self.scores
        value = self.at_label() if plain else self.backend.take_along(self._keys, index)
        ahead = self.backend.count_ahead(self._keys, index, value)
        # A NaN at the label is wrong for every k.
        return ahead, numerics.combine_masks(self.is_number(value), known)

    def predicted(self) -> Array:
        """The first class of each row, or the number of classes if the row is all NaN."""
        if self._predicted is None:
            index = self.backend.top_indices(self._keys, 1)
            value = self.backend.take_along(self._keys, index)
            self._highest = value if self._keys is self.scores else None
            self._predicted = numerics.where_valid(
                self.backend, self.is_number(value), index[..., 0], self.scores.shape[-1]
            )
        return self._predicted

    def softmax(self) -> Softmax:
        if self._softmax is None:
            xp, logits = self.backend.xp, self.backend.widen(self.scores)
            if self._highest is None:
                self._highest = xp.max(logits, axis=-1, keepdims=True)
            highest = self.backend.widen(self._highest)
            odds = xp.exp(logits - highest)
            self._softmax = Softmax(highest, odds, xp.sum(odds, axis=-1))
        return self._softmax

    def is_number(self, column: Array) -> Array:
        """Which of `(..., 1)` are not NaN; None if it can be seen for free that all are."""
        seen = self.backend.peek(column)
        return None if seen is not None and (seen == seen).all() else (column == column)[..., 0]

    def distance_from_probabilities(self) -> Array:
        """How far each row's sum is from 1."""
        xp = self.backend.xp
        return xp.abs(xp.sum(self.backend.widen(self.scores), axis=-1) - 1)
