"""Kernels that read and write by index. Indices are the result of `as_index`, and in range.

The array API's own `take` and `take_along_axis` first wrap negative indices, which costs torch
three more operations each.
"""

from typing import Any, Protocol

from dualutils._core.types import Array


class Rows(Protocol):
    def take_along(self, x: Array, ids: Array) -> Array:
        """`take_along_axis` on the last axis."""

    def take_rows(self, table: Array, ids: Array) -> Array:
        """`table[ids]`, for 1-D `ids`."""

    def add_rows(self, table: Array, ids: Array, rows: Array) -> Array:
        """`table[ids] += rows` with every repeat counted, in place if possible."""

    def sum_rows(self, rows: Array, ids: Array, size: int) -> Array:
        """A new table of `size` sums of rows, by id. Rows whose id is `size` are left out."""

    def take_per_sample(self, x: Array, ids: Array) -> Array:
        """`x[b, ids[b]]` for each sample b of `(B, N, ...)`, by `(B, K)` ids."""

    def constant(self, values: tuple[float, ...], like: Array, copies: dict[Any, Array]) -> Array:
        """A float32 vector beside `like`, made once for each device and kept in `copies`.

        The caller owns `copies`, as a captured CUDA graph needs the vector for as long as it runs.
        """

    def find_bins(self, edges: Array, x: Array) -> Array:
        """How many of the rising `edges` are at most each of `x`. NaN may get any such count."""

    def last_positions(self, ids: Array, size: int) -> Array:
        """Where each of `range(size)` last occurs in the 1-D `ids`; 0 if it does not."""

    def add_product(self, total: Array, x: Array, y: Array) -> Array:
        """`total += x * y` for arrays of one dtype, in place if possible."""
