"""Kernels on a batch of logits."""

from typing import Protocol

from dualutils._core.types import Array


class Losses(Protocol):
    def log_softmax(self, x: Array) -> Array:
        """Along the last axis."""

    def entropy(self, log_p: Array) -> Array:
        """`-sum(p * log_p)` along the last axis, with no gradient. A `p` of 0 adds 0."""
