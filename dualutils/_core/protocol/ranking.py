"""Kernels that order the entries of a row. Ties go to the lowest index, and NaN ranks last."""

from typing import Protocol

from dualutils._core.types import Array


class Ranking(Protocol):
    def top_indices(self, x: Array, k: int) -> Array:
        """The k first along the last axis: highest value, then lowest index, with NaN last."""

    def count_ahead(self, x: Array, index: Array, value: Array) -> Array:
        """How many of `(..., C)` rank before `value`, which is at `index`; both are `(..., 1)`."""
