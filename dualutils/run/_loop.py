"""Where a run is in its loop over the data, and whether a resumed loop goes on from there."""

from collections.abc import Mapping
from typing import Any

from dualutils._core.order import Order


class Loop:
    """The latest call of `Run.steps`, in this process or before the checkpoint."""

    def __init__(self) -> None:
        self.is_resuming = False  # The checkpoint's loop is still the latest.
        self._began = 0
        self._length: int | None = None
        self._end: int | None = None
        self._order: Order | None = None
        self._unfinished: Mapping[str, int] = {}  # The order that the checkpoint stopped in.

    def notes(self, step: int) -> dict[str, Any]:
        """What a checkpoint at `step` records."""
        notes: dict[str, Any] = {"loop": [self._began, self._length]}
        if self._order is not None and step != self._end:
            notes["order"] = self._order._asdict()
        return notes

    def resume(self, notes: Mapping[str, Any]) -> None:
        (self._began, self._length), self.is_resuming = notes["loop"], True
        self._unfinished = notes.get("order") or {}

    def has_ended(self, step: int) -> bool:
        return self._length == step - self._began

    def is_repeated(self, batches: Any, length: int | None, step: int, could_know: bool) -> bool:
        """Whether `batches` begin anew. `could_know` says if the script had a way to the step."""
        start = getattr(batches, "start", getattr(getattr(batches, "sampler", None), "start", None))
        if step in (0, start):
            return False
        is_same = self._began != step and length is not None and length == self._length
        return start == 0 or not could_know or (is_same and not self.has_ended(step))

    def take_order(self, batches: Any, step: int, end: int | None) -> None:
        order = getattr(getattr(batches, "sampler", batches), "_order", None)
        self._order, self._end = order if isinstance(order, Order) else None, end
        # A loop with no step left may be an earlier phase, so it is judged at the block's end.
        if end != step:
            self.require_same_order()
        if self._order is None or self._order.is_same(self._unfinished):
            self._unfinished = {}

    def require_same_order(self) -> None:
        if self._order is not None:
            self._order.require_same(self._unfinished)

    def begin(self, step: int, length: int | None) -> None:
        self._began, self._length, self.is_resuming = step, length, False

    def end(self, step: int) -> None:
        self._end = step
        if self._length is None:
            self._length = step - self._began
