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
            if isinstance(part, Nnx) and "opt_state" in vars(part.value)
        ]
        self.count, self._idle, self._has_stepped = 0, 0, False
        self._stepped = dict.fromkeys(self._torch, False)  # In the step under way.
        self._stepped_last = self._stepped.copy()
        self._marks: list[Any] = []

    def watch(self) -> list[Callable[[], None]]:
        return [objects().watch(x, self._hook(name)) for name, x in self._torch.items()]

    def begin_step(self) -> None:
        self._stepped, self._marks = dict.fromkeys(self._torch, False), self._counters()

    def seen(self) -> bool:
        """Whether an optimiser has stepped since `begin_step`."""
        marks = zip(self._marks, self._counters(), strict=True)
        return any(self._stepped.values()) or any(old is not new for old, new in marks)

    def end_step(self) -> None:
        self._stepped_last, stepped = self._stepped, any(self._stepped.values())
        self.count += stepped
        self._has_stepped |= stepped
        self._idle = 0 if stepped else self._idle + 1

    def are_accumulating(self) -> bool:
        """Whether torch holds gradients that no state dict has. optax keeps its own in a state."""
        if not 0 < self._idle < _MAX_ACCUMULATION:
            return False
        return self._has_stepped or any(map(_has_gradients, self._torch.values()))

    def state_dict(self) -> dict[str, Any]:
        gradients = {
            name: objects().gradients(optimizer)
            for name, optimizer in self._torch.items()
            if self._idle < _MAX_ACCUMULATION and not self._stepped_last[name]
            if _has_gradients(optimizer)
        }
        return {"updates": self.count, "gradients": gradients}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self._idle = state["updates"], int(bool(state["gradients"]))
        for name, values in state["gradients"].items():
            objects().set_gradients(self._torch[name], values)

    def _hook(self, name: str) -> Callable[..., None]:
        # A plain function, which `torch.compile` can trace inside the optimiser's step.
        def stepped(*_: object) -> None:
            self._stepped[name] = True

        return stepped

    def _counters(self) -> list[Any]:
        return [trees.open_node(optimizer.step)[1][0] for optimizer in self._nnx]  # type: ignore[index]


def _has_gradients(optimizer: Any) -> bool:
    return any(x.grad is not None for group in optimizer.param_groups for x in group["params"])
