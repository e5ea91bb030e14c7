"""What the trainers' callbacks share: the average is what a trainer scores, and what it saves."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

import dualutils_torch as backend
from dualutils._core import trees
from dualutils.ema import Average, PowerEMA
from dualutils.ema._adapting import as_settings
from dualutils.torch import _weights
from dualutils.torch._ema import ModelEMA


class AveragingCallback:
    """The base of both `EMACallback`s. Its attributes' names are in pickles."""

    _module: weakref.ref[nn.Module] | None = None  # The model that `model_ema` belongs to.
    _global_step = 0  # The trainer's, when the average last moved.

    def __init__(
        self,
        ema: float | Average | None = None,
        *,
        buffers: Literal["copy", "average"] | None = None,
        device: torch.device | str | None = None,
        trainable_only: bool = False,
    ) -> None:
        self.model_ema: ModelEMA | None = None
        settings = PowerEMA() if ema is None else as_settings(ema)
        self._make = functools.partial(
            ModelEMA, ema=settings, buffers=buffers, device=device, trainable_only=trainable_only
        )

    def _build(self, model: nn.Module) -> ModelEMA:
        with torch.inference_mode(False):  # Lightning evaluates in it, and training may follow.
            return self._make(model)

    def _average_of(self, model: nn.Module) -> ModelEMA | None:
        is_own = self._module is None or self._module() is _weights.unwrap(model)
        return self.model_ema if is_own else None

    def _missing_from(self, model: nn.Module) -> ModelEMA | None:
        """The model's average, unless the user has put one in already."""
        ema = self._average_of(model)
        return None if ema is None or ema._is_in(model) else ema

    @contextlib.contextmanager
    def _evaluating(self, model: nn.Module, optimizers: Iterable[Any]) -> Iterator[None]:
        """The model computes with the average in here. Every process must enter."""
        if (ema := self._missing_from(model)) is None:
            yield
            return
        ema.sync_buffers()
        with (
            contextlib.ExitStack() as afterwards,
            _recording_modes(optimizers) as calls,
            ema.applied(model),
        ):
            calls.clear()  # The swap's own changes of mode are no part of the run.
            try:
                yield
            finally:
                for call in reversed(calls):
                    afterwards.callback(call)

    @contextlib.contextmanager
    def _saving(self, model: nn.Module) -> Iterator[None]:
        """The model's state dict is the average in here.

        Nothing is written to the live tensors, since a signal may ask for a checkpoint between a
        forward and a backward pass.
        """
        if (ema := self._missing_from(model)) is None:
            yield
            return
        slots, values = ema._values_for(model, None)
        stand_ins: dict[int, Tensor] = {}  # So that tied weights stay tied.
        with contextlib.ExitStack() as undo:
            for name, value in values.items():
                slot, live = slots[name], slots[name].tensor
                # A quantised weight has no average, and its class may know how to save it.
                is_quantised = slot.is_parameter and backend.kind(live) not in ("float", "complex")
                if is_quantised or value.shape != live.shape:
                    continue
                value = value.detach().to(live.device, live.dtype)
                value = nn.Parameter(value, live.requires_grad) if slot.is_parameter else value
                table: Any = slot.owner._parameters if slot.is_parameter else slot.owner._buffers
                undo.callback(table.__setitem__, slot.key, live)
                table[slot.key] = stand_ins.setdefault(id(live), value)
            yield

    def __getstate__(self) -> dict[str, Any]:
        # Lightning's spawning strategies pickle their callbacks.
        return {**vars(self), "_module": None}


@contextlib.contextmanager
def _recording_modes(optimizers: Iterable[Any]) -> Iterator[list[Callable[[], Any]]]:
    """List the calls of `train` and `eval`, and do not make them.

    Those of a schedule-free optimiser move the weights, and are meant for the training weights.
    """
    calls: list[Callable[[], Any]] = []
    methods = [(x, name, getattr(x, name, None)) for x in optimizers for name in ("train", "eval")]
    with contextlib.ExitStack() as undo:
        for optimizer, name, method in methods:
            if callable(method):
                undo.callback(setattr, optimizer, name, method)
                setattr(optimizer, name, functools.partial(calls.append, method))
        yield calls


def training_weights(ema: ModelEMA, model: nn.Module) -> dict[str, Tensor]:
    """The model's own tensors that a saved average stands in for. They are not copies."""
    _weights.reshard(model)
    own = ema._set_aside or {name: slot.tensor for name, slot in _weights.slots(model).items()}
    return {name: own[name].detach() for name in ema.state_dict()["average"] if name in own}


def restore_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Put what `training_weights` gave into a model that has loaded the average."""
    _weights.reshard(model)
    slots = [(slot, weights[n]) for n, slot in _weights.slots(model).items() if n in weights]
    _weights.write([(slot, _weights.shard_like(x, slot.tensor)) for slot, x in slots])


def has_shards(tree: Any) -> bool:
    return any(map(_weights.is_dtensor, trees.flatten(tree).values()))


def warn_of_a_new_average(checkpoint: Any) -> None:
    message = f"{checkpoint} holds no average, so EMACallback starts from its weights"
    warnings.warn(message, stacklevel=3)


class Wrapped(functools.partial[Any]):
    """A trainer's method, with a function around it."""


def wrap(owner: Any, name: str, function: Callable[..., Any], trainer: Any) -> None:
    """Make `owner.name(...)` call `function(trainer, method, ...)`, where a trainer has no hook."""
    if not isinstance(method := getattr(owner, name), Wrapped):
        setattr(owner, name, Wrapped(function, trainer, method))
