"""A callback for Hugging Face's `Trainer` that keeps an average of the weights."""

import inspect
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dualutils._core.backends import missing_extra as _missing_extra

try:
    import torch
    import transformers
except ModuleNotFoundError as _error:
    raise _missing_extra("dualutils.transformers", "transformers", _error) from _error

from dualutils import checkpoint
from dualutils.torch import _trainers, _weights

__all__ = ["EMACallback"]

# In a subfolder, since model servers load every safetensors file that lies beside the config.
_STATE, _WEIGHTS = Path("ema", "state.safetensors"), Path("ema", "training_weights.safetensors")


class EMACallback(_trainers.AveragingCallback, transformers.TrainerCallback):  # type: ignore[misc]
    """Averages the weights after each optimiser step. The trainer scores and saves the average.

    The model in memory keeps the training weights, unless `load_best_model_at_end` is set. Each
    folder that it is saved to gets two files of `du.checkpoint` to resume from:
    `ema/state.safetensors`, the state dict of `model_ema`, and
    `ema/training_weights.safetensors`, the model's own tensors by name.

    transformers has no event before an evaluation or a save, so the callback wraps its trainer's
    `evaluation_loop` and `save_model`.

    Args:
        ema: A decay, or an average. By default `du.ema.PowerEMA()`.
        buffers: As for `dualutils.torch.ModelEMA`.
        device: Where to keep the average. By default it follows the model.
        trainable_only: Keep nothing for frozen parameters, as with LoRA.

    Attributes:
        model_ema: The `ModelEMA`, once training has begun; else None.
    """

    def on_init_end(self, *_: Any, **__: Any) -> None:
        _attach(_trainer_variables("callbacks")["self"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        variables = _trainer_variables("resume_from_checkpoint")
        _attach(trainer := variables["self"])
        self._module = weakref.ref(_weights.unwrap(trainer.model))
        self._global_step = state.global_step
        self.model_ema = self._build(trainer.model)
        if folder := variables["resume_from_checkpoint"]:
            self._load(folder, trainer.model)
            if (folder / _WEIGHTS).exists():  # In the first releases' folders the model has them.
                _trainers.restore_weights(trainer.model, checkpoint.load(folder / _WEIGHTS))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._update(state, kwargs["model"])

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._missing_from(kwargs["model"]) is not None:
            raise RuntimeError(
                "this Trainer is evaluating the training weights, since EMACallback was added too "
                "late to swap the average in. Pass it as Trainer(callbacks=[callback])"
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._load(state.best_model_checkpoint, kwargs["model"])

    def _update(self, state: Any, model: torch.nn.Module) -> None:
        if self.model_ema is not None and state.global_step > self._global_step:
            self.model_ema.update(model)
            self._global_step = state.global_step

    def _load(self, folder: str, model: torch.nn.Module) -> None:
        assert self.model_ema is not None
        if (folder / _STATE).exists():
            self.model_ema.load_state_dict(checkpoint.load(folder / _STATE))
        else:
            self.model_ema = self._build(model)
            _trainers.warn_of_a_new_average(folder)


def _trainer_variables(argument: str) -> dict[str, Any]:
    """Those of the trainer's method that is calling, and takes `argument`.

    A callback is told neither its trainer nor the checkpoint that it resumes from.
    """
    frame = inspect.currentframe()
    while frame is not None:
        names = frame.f_locals
        if isinstance(names.get("self"), transformers.Trainer) and argument in names:
            return names
        frame = frame.f_back
    raise RuntimeError("EMACallback must be called by a transformers.Trainer")


def _callbacks(trainer: Any) -> list[EMACallback]:
    return [x for x in trainer.callback_handler.callbacks if isinstance(x, EMACallback)]


def _attach(trainer: Any) -> None:
    if len(_callbacks(trainer)) > 1:
        raise ValueError("a Trainer takes one EMACallback; PostHocEMA keeps several averages")
    if trainer.is_deepspeed_enabled:
        raise TypeError("EMACallback does not support DeepSpeed; use DDP or FSDP2")
    _trainers.wrap(trainer, "evaluation_loop", _evaluate, trainer)
    _trainers.wrap(trainer, "save_model", _save, trainer)


def _evaluate(trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for callback in _callbacks(trainer):
        with callback._evaluating(trainer.model, [trainer.optimizer]):
            return loop(*args, **kwargs)
    return loop(*args, **kwargs)


def _save(
    trainer: Any, save: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    folder, model = output_dir or trainer.args.output_dir, trainer.model
    for callback in _callbacks(trainer):
        if (ema := callback._average_of(model)) is None:
            break
        if trainer.is_in_train:  # The checkpoint on SIGTERM comes before this callback's turn.
            callback._update(trainer.state, model)
        # First, so that no checkpoint is ever complete without them.
        files = {_STATE: ema.state_dict(), _WEIGHTS: _trainers.training_weights(ema, model)}
        for name, tree in files.items():
            if (is_sharded := _trainers.has_shards(tree)) or trainer.args.should_save:
                checkpoint.save(folder / name, tree, collective=is_sharded)
        with callback._saving(model):
            return save(output_dir, *args, **kwargs)
    return save(output_dir, *args, **kwargs)
