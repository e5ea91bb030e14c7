"""A training loader's place in the data, as a function of Lightning's count of batches.

Counting deliveries would not do: Lightning reads ahead, and its tuners train and then rewind.
"""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

from dualutils._core.order import Order
from dualutils.torch import _trainers


def fit_loop_of(loader: Any) -> Any:
    """The calling Lightning loop that trains on `loader`, or None. No hook tells a loader."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_filename.endswith("fit_loop.py"):
            loop = frame.f_locals.get("self")
            loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
            if any(x is loader for x in loaders):
                return loop
    return None


def carried(loop: Any) -> int:
    """The batches before a stop, which Lightning counts against the loader's length."""
    progress = loop.epoch_loop.batch_progress
    return progress.current.processed if loop.restarting and not progress.is_last_batch else 0


class Place:
    def __init__(self, start: int, stop: int | None, order: Order) -> None:
        self.start, self._stop, self._order = start, stop, order
        self.progress: Any = None
        self._offset = 0

    @property
    def step(self) -> int:
        return int(self.progress.total.processed + self._offset)

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "batches": self.progress.total.processed}

    def follow(self, loop: Any, loader: Any) -> int:
        """The next step, given the loop's count and any checkpoint that it has loaded."""
        progress, step = loop.epoch_loop.batch_progress, None
        if progress is not self.progress:
            self.progress, step = progress, self.start or carried(loop)
            _trainers.wrap(loop, "on_load_checkpoint", _set_up_again, loop)
        # Lightning hands these over only after it has taken the length, and only in mid-epoch.
        stateful = (x for x in loop._combined_loader.flattened if hasattr(x, "load_state_dict"))
        for each, state in zip(stateful, loop._combined_loader_states_to_load, strict=False):
            if each is loader and self._goes_on_from(state, loop):
                step = state["step"]
        if step is not None:
            self._offset = step - progress.total.processed
        return self.step

    def _goes_on_from(self, state: dict[str, int], loop: Any) -> bool:
        count = self.progress.total.processed
        if not state["step"] or state.get("batches", count) != count:
            return False
        if carried(loop):
            self._order.require_same(state)
            return True
        # Between epochs, the script may have gone on to other data.
        is_used_up = self._stop is not None and state["step"] >= self._stop
        is_new = is_used_up and loop.trainer.reload_dataloaders_every_n_epochs
        return self._order.is_same(state) and not is_new


def _set_up_again(loop: Any, load: Callable[..., None], *arguments: Any) -> None:
    """`estimated_stepping_batches` makes Lightning start on the data before it is restored."""
    loop._combined_loader = None
    load(*arguments)
