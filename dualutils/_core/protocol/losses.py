"""Kernels on a batch of logits, and on the per-sample tables that follow a loss."""

from typing import Any, Protocol

from dualutils._core.types import Array


class Losses(Protocol):
    def log_softmax(self, x: Array) -> Array:
        """Along the last axis."""

    def cross_entropy(
        self, logits: Array, temperature: Array, labels: Array
    ) -> tuple[Array, Array]:
        """Each row's `-log p[label]` and `sum(p * log p)`, for `p = softmax(logits / temperature)`.

        `logits` are `(N, C)`, and the rest `(N,)`. Only the first result has a gradient, and only
        in `logits`. A `p` of 0 adds 0.
        """

    def label_and_rival(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        """For `(N, C)` logits, each row's label and its best other class, the lowest in a tie.

        Returns their log probabilities, with no gradient, and their ids. Both are `(N, 2)`.
        C is at most 2**24.
        """

    def host_views(self, values: list[Any]) -> list[Any] | None:
        """`values` with each array as a writable NumPy view, if that is possible and faster."""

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
        """
