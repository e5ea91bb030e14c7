"""Seeing the optimisers step, to tell when a loop is accumulating gradients."""

from collections.abc import Callable, Mapping
from typing import Any

from dualutils._core import trees
from dualutils.run._parts import Nnx, Part, objects

# A step that a CUDA graph replays is not seen, and must not hold up the saves for good.
_MAX_ACCUMULATION = 1024


class Updates:
    """`count` is the number of the loop's steps in which a torch optimiser has stepped."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._torch = {name: part.value for name, part in parts.items() if part.kind == "optimizer"}
        self._nnx = [
            part.value
            for part in parts.values()
            if isinstance(part, Nnx) and hasattr(part.value, "opt_state")
        ]
        self.count, self._idle, self._stepped = 0, 0, False
        self._has_stepped = False
        self._marks: list[Any] = []

    def watch(self) -> list[Callable[[], None]]:
        # A plain function, which `torch.compile` can trace inside the optimiser's step.
        def stepped(*_: object) -> None:
            self._stepped = True

        return [objects().watch(optimizer, stepped) for optimizer in self._torch.values()]

    def begin_step(self) -> None:
        self._stepped, self._marks = False, self._counters()

    def seen(self) -> bool:
        """Whether an optimiser has stepped since `begin_step`."""
        marks = zip(self._marks, self._counters(), strict=True)
        return self._stepped or any(old is not new for old, new in marks)

    def end_step(self) -> None:
        self.count += self._stepped
        self._has_stepped |= self._stepped
        self._idle = 0 if self._stepped else self._idle + 1

    def are_accumulating(self) -> bool:
        """Whether torch holds gradients that no state dict has. optax keeps its own in a state."""
        if not 0 < self._idle < _MAX_ACCUMULATION:
            return False
        groups = [group for optimizer in self._torch.values() for group in optimizer.param_groups]
        return self._has_stepped or any(x.grad is not None for g in groups for x in g["params"])

    def state_dict(self) -> dict[str, Any]:
        holding = self._torch if self.are_accumulating() else {}
        gradients = {name: objects().gradients(optimizer) for name, optimizer in holding.items()}
        return {"updates": self.count, "gradients": gradients}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self._idle = state["updates"], int(bool(state["gradients"]))
        for name, values in state["gradients"].items():
            objects().set_gradients(self._torch[name], values)

    def _counters(self) -> list[Any]:
        return [trees.open_node(optimizer.step)[1][0] for optimizer in self._nnx]  # type: ignore[index]
