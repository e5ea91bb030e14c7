"""The base of modules that own one of the library's NamedTuple states."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dualutils._core.types import Across

_State = TypeVar("_State", bound=tuple[Any, ...])


class StatefulModule(nn.Module, Generic[_State]):
    """Holds a flat state as buffers, so that it moves, saves and loads with the model."""

    def __init__(self, init: Callable[[Tensor], _State], across: Across) -> None:
        super().__init__()
        self.across, self._init = across, init
        state: Any = init(torch.empty(0))
        self._state_type = type(state)
        for name, value in state._asdict().items():
            self.register_buffer(name, value)

    @property
    def state(self) -> _State:
        """The current state. Its tensors are the module's own buffers, and change in place."""
        state: _State = self._state_type(*[getattr(self, f) for f in self._state_type._fields])
        return state

    def reset_parameters(self) -> None:
        """Forget what was learned. Call it after `to_empty`, if the module was made on "meta"."""
        like = next(self.buffers(recurse=False), None)
        if like is not None:
            self._store(self._init(like))

    def _store(self, state: _State) -> None:
        for name, buffer, value in zip(self._state_type._fields, self.state, state, strict=True):
            if value is buffer:
                continue
            if value.device == buffer.device:
                # In place, so that DDP, torch.compile and CUDA graphs keep seeing the same tensors.
                buffer.copy_(value)
            else:
                # The state has followed a batch to its device. Staying saves two copies a step.
                setattr(self, name, _outside_inference_mode(value))

    def _require_across_in_a_job(self) -> None:
        running = self.across is None and dist.is_available() and dist.is_initialized()
        if running and dist.get_world_size() > 1:
            raise ValueError(
                f"{type(self).__name__} is training in {dist.get_world_size()} processes with "
                'across=None, so their states would drift apart. Pass across="data" to share one '
                "state, or across=False to keep one for each process"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow the model to another device, but not to another dtype.
        def keep_dtype(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call]
        return self


def _outside_inference_mode(x: Tensor) -> Tensor:
    """`x` as a tensor that later training steps may write to."""
    if torch.compiler.is_compiling() or not x.is_inference():
        return x
    with torch.inference_mode(False):
        return x.clone()
