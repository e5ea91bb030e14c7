"""Kernels on the tables that hold a few numbers for each sample of a dataset."""

from collections.abc import Sequence
from typing import Any, Protocol

from dualutils._core.types import Array


class Tables(Protocol):
    def host_views(self, values: list[Any]) -> list[Any] | None:
        """`values` with each array as a writable NumPy view, if that is possible and faster."""

    def outlive(self, rows: Array) -> Array:
        """`rows` from a table that is about to be written over, safe for a backward pass to read.

        Raises if activation checkpointing is repeating the call, as the table has moved on.
        """

    def review_epoch(self, tables: Sequence[Array], numbers: Sequence[float]) -> bool:
        """Run a kernel of the curriculum's `review_if_due` in place. False if there is none."""

    def max_rows(self, table: Array, ids: Array, rows: Array) -> Array:
        """`table[ids] = max(table[ids], rows)` with every repeat counted, in place if possible."""

    def descend_rows(
        self,
        tables: tuple[Array, Array],
        ids: Array,
        current: Array,
        gradient: Array,
        lr: Array,
        momentum: float,
        bounds: tuple[float, float] | None,
    ) -> tuple[Array, Array]:
        """Momentum SGD on 1-D `(values, velocity)`, in place if possible. `gradient` is given up.

        `current` is `values[ids]`. A row whose gradient is not finite is left out. Each entry
        that another row names takes one step on the sum of their gradients, and is then clamped.
        It is a hook because each backend skips rows in its own way; one formula was slower on all.
        """
