"""Kernels that move a whole model's averages at once."""

from collections.abc import Sequence
from typing import Any, Protocol

from dualutils._core.types import Array


class Averaging(Protocol):
    def counter(self, value: Any) -> Array:
        """An int32 step counter, kept where reading it never waits for an accelerator."""

    def blend(
        self,
        averages: Sequence[Array],
        targets: Sequence[Array],
        weight: float | Array | None,
        due: Array | None,
        donate: bool,
    ) -> list[Array]:
        """Move float averages `weight` of the way to their targets, and copy all other targets.

        With no `weight`, copy all. Nothing moves if `due` is false. Each average keeps its
        dtype and sharding.
        """
