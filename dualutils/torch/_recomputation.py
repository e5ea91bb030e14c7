"""Activation checkpointing calls a module a second time, from inside the backward pass."""

import collections
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_REMEMBERED = 256


def is_recomputing() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _is_inside_a_checkpoint() -> bool:
    """While one is being recomputed, only a nested one has a call on the stack."""
    places = (
        (x.f_globals.get("__name__"), x.f_code.co_name) for x, _ in traceback.walk_stack(None)
    )
    return ("torch.utils.checkpoint", "checkpoint") in places


class _Call(NamedTuple):
    position: int  # Autograd's count of its nodes when the call was made.
    recorded: bool  # The reentrant mode makes its first pass without gradients.
    value: Any


class Memory:
    """What a module's latest calls took from its state, for when they are made again."""

    def __init__(self) -> None:
        self._calls: collections.deque[_Call] = collections.deque(maxlen=_REMEMBERED)
        self._region: tuple[int, int] | None = None
        self._repeats = 0
        self._logits: Callable[[], Any] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()

    @staticmethod
    def position() -> int:
        """Take this before a call, and give it to `keep` after."""
        return int(torch._C._autograd._get_sequence_nr())

    def keep(self, position: int, value: Any) -> None:
        self._calls.append(_Call(position, torch.is_grad_enabled(), value))

    def was_just_given(self, logits: Any) -> bool:
        """Whether the last call had this very output of a model."""
        if not isinstance(logits, torch.Tensor) or logits.grad_fn is None:
            return False
        last, self._logits = self._logits(), weakref.ref(logits)
        return last is logits

    def recall(self, owner: str) -> Any:
        """The value of the call that is being recomputed, by the node whose backward asked."""
        if _is_inside_a_checkpoint():
            raise RuntimeError(f"{owner} is inside nested checkpoints. Keep only one around it")
        node = torch._C._current_autograd_node()
        region = torch._C._current_graph_task_id(), node._sequence_nr()
        self._repeats = self._repeats + 1 if region == self._region else 0
        self._region = region
        # The reentrant mode has one node, made just before its calls. In the other mode, the
        # first node to need a tensor is the call's own, or a later one.
        later = [call for call in self._calls if call.position > region[1]]
        if "Checkpoint" in node.name() and later and not later[0].recorded:
            is_whole = len(later) < len(self._calls) or len(later) < _REMEMBERED
            found = later[self._repeats : self._repeats + 1] if is_whole else []
        else:
            earlier = self._calls.copy() if self._repeats == 0 else []
            found = [call for call in earlier if call.position <= region[1]][-1:]
        if not found:
            raise RuntimeError(
                f"{owner} is being recomputed, and cannot tell for which of its calls. Give each "
                f"call a checkpoint of its own, and make at most {_REMEMBERED} before backward()"
            )
        return found[0].value
