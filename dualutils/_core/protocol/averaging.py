"""Kernels that move a whole model's averages at once."""

from collections.abc import Sequence
from typing import Any, Protocol

from dualutils._core.types import Array


class Averaging(Protocol):
    def counter(self, value: Any) -> Array:
        """An int32 step counter, kept where reading it never waits for an accelerator."""

    def read_counter(self, counter: Array, like: Array) -> int | None:
        """The count, if it is free to read. Raises if a graph for `like` would freeze it."""

    def blend(
        self,
        averages: Sequence[Array],
        targets: Sequence[Array],
        weight: float | Array,
        due: bool | Array,
        donate: bool,
    ) -> list[Array]:
        """Move float averages `weight` of the way to their targets, and copy all other targets.

        A `weight` of 1 copies exactly, even over a NaN. Nothing moves if `due` is false. An
        infinity that the target shares stays. Each average keeps its dtype and sharding.
        """
