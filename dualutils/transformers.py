"""A callback for Hugging Face's `Trainer` that keeps an average of the weights."""

import functools
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from dualutils._core.backends import missing_extra as _missing_extra

try:
    import torch
    import transformers
except ModuleNotFoundError as _error:
    raise _missing_extra("dualutils.transformers", "transformers", _error) from _error

from dualutils import checkpoint
from dualutils._core import trees
from dualutils.ema import Average, PowerEMA
from dualutils.ema._adapting import as_settings
from dualutils.torch import ModelEMA

__all__ = ["EMACallback"]

# In a subfolder, since model servers load every safetensors file that lies beside the config.
_FILE = Path("ema", "state.safetensors")


class EMACallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Averages the weights after each optimiser step, and evaluates with the average.

    `Trainer.evaluate` and `predict` see the average, during training and after it. The model keeps
    the training weights. Each folder that the trainer saves it to gets `ema/state.safetensors`,
    which `resume_from_checkpoint` and `load_best_model_at_end` restore.

    Args:
        ema: A decay, or an average. By default `du.ema.PowerEMA()`.
        buffers: As for `dualutils.torch.ModelEMA`.
        device: Where to keep the average. By default it follows the model.
        trainable_only: Keep nothing for frozen parameters, as with LoRA.

    Attributes:
        model_ema: The `ModelEMA`, once training has begun; else None.
    """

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

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, resumed_from = _calling_trainer()
        if sum(isinstance(x, EMACallback) for x in trainer.callback_handler.callbacks) > 1:
            raise ValueError("a Trainer takes one EMACallback; PostHocEMA keeps several averages")
        if trainer.is_deepspeed_enabled:
            raise TypeError("EMACallback does not support DeepSpeed; use DDP")
        self.model_ema = self._make(trainer.model)
        if resumed_from is not None:
            self._load(resumed_from, trainer.model)
        if not isinstance(vars(trainer).get("evaluation_loop"), _Wrapped):
            trainer.evaluation_loop = _Wrapped(_evaluate, trainer, trainer.evaluation_loop)
            trainer.save_model = _Wrapped(_save, trainer, trainer.save_model)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self.model_ema is not None
        self.model_ema.update(kwargs["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._load(state.best_model_checkpoint, kwargs["model"])

    def _load(self, folder: str, model: torch.nn.Module) -> None:
        assert self.model_ema is not None
        if (folder / _FILE).exists():
            self.model_ema.load_state_dict(checkpoint.load(folder / _FILE))
            return
        self.model_ema = self._make(model)
        warnings.warn(
            f"{folder} holds no average, so EMACallback starts from its weights", stacklevel=2
        )


def _calling_trainer() -> tuple[Any, str | None]:
    """The trainer that is starting, and the checkpoint that it resumes from.

    A callback is told neither, and has no event before an evaluation or a save.
    """
    frame = inspect.currentframe()
    while frame is not None:
        names = frame.f_locals
        if (
            isinstance(names.get("self"), transformers.Trainer)
            and "resume_from_checkpoint" in names
        ):
            return names["self"], names["resume_from_checkpoint"] or None
        frame = frame.f_back
    raise RuntimeError("EMACallback must be called by transformers.Trainer.train")


class _Wrapped(functools.partial[Any]):
    """A trainer's method that has been given the average."""


def _average_of(trainer: Any) -> ModelEMA | None:
    callbacks = trainer.callback_handler.callbacks
    return next((x.model_ema for x in callbacks if isinstance(x, EMACallback)), None)


def _evaluate(trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (ema := _average_of(trainer)) is None:
        return loop(*args, **kwargs)
    ema.sync_buffers()
    with ema.applied(trainer.model):
        return loop(*args, **kwargs)


def _save(
    trainer: Any, save: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    # First, so that no checkpoint is ever complete without it.
    if (ema := _average_of(trainer)) is not None:
        state = ema.state_dict()
        is_sharded = any(hasattr(x, "device_mesh") for x in trees.flatten(state).values())
        if is_sharded or trainer.args.should_save:
            path = (output_dir or trainer.args.output_dir) / _FILE
            checkpoint.save(path, state, collective=is_sharded)
    return save(output_dir, *args, **kwargs)
