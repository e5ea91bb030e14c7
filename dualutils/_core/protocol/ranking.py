"""Kernels that order the entries of a row. Ties go to the lowest index, and NaN ranks last."""

from typing import Protocol

from dualutils._core.types import Array


class Ranking(Protocol):
    def top_indices(self, x: Array, k: int) -> Array:
        """The k first along the last axis: highest value, then lowest index, with NaN last.

        An accelerator sorts a row only if all of it is asked for. The result is no view of a
        much larger array.
        """
