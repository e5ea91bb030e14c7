"""A Lightning callback that keeps an average of the weights."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from dualutils._core.backends import missing_extra as _missing_extra

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as _error:
    raise _missing_extra("dualutils.lightning", "lightning", _error) from _error

import torch
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from dualutils._core import trees
from dualutils.torch import _trainers, _weights

__all__ = ["EMACallback"]


class EMACallback(_trainers.AveragingCallback, pl.Callback):
    """Averages the weights after each optimiser step. The trainer scores and saves the average.

    The module in memory keeps the training weights, and a checkpoint's "state_dict" is the
    average. To resume from, a whole checkpoint has this callback's state: "ema", the state dict
    of `model_ema`; "weights", the module's own tensors by name; and "global_step". In a folder
    of shards that state follows the optimisers' states, at the index "shards".

    With several optimisers the average moves once for each batch in which any of them steps.
    What an evaluation does to the module's buffers is undone when it ends.

    Args:
        ema: A decay, or an average. By default `du.ema.PowerEMA()`.
        buffers: As for `dualutils.torch.ModelEMA`.
        device: Where to keep the average. By default it follows the module.
        trainable_only: Keep nothing for frozen parameters.

    Attributes:
        model_ema: The `ModelEMA`, once training has begun or a checkpoint is in use; else None.
    """

    _loaded: dict[str, Any] | None = None  # Waits for the module to be frozen and on its device.
    _is_prepared = False
    _has_stepped = False
    _evaluation: contextlib.ExitStack | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise TypeError("EMACallback does not support DeepSpeed; use DDP or FSDP2")
        if stage == "fit" and _callbacks(trainer, pl.callbacks.ModelPruning):
            raise TypeError(
                "EMACallback cannot average across ModelPruning, which replaces and resets "
                "weights. Use torch.nn.utils.prune before fit, or after model_ema.copy_to(module)"
            )
        self.model_ema = self._average_of(pl_module)
        self._module, self._is_prepared = weakref.ref(pl_module), False
        # No hook of a callback is called for a checkpoint of the weights alone.
        _trainers.wrap(trainer.strategy, "lightning_module_state_dict", _state_dict, trainer)

    def _prepare(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Take up the checkpoint that was loaded: before the run, or by a tuner within it."""
        if self._loaded is not None:
            if self.model_ema is None or not self._is_prepared:
                self.model_ema = self._build(module)
            with torch.inference_mode(False):
                self.model_ema.load_state_dict(self._loaded["ema"])
            self._global_step, self._loaded = self._loaded["global_step"], None
        elif not self._is_prepared:
            self._global_step = trainer.global_step
            if trainer.ckpt_path is not None:
                self.model_ema = None
        self._is_prepared = True

    def _update(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._prepare(trainer, module)
        # The count stands still while gradients accumulate.
        if self.model_ema and (self._has_stepped or trainer.global_step > self._global_step):
            self.model_ema.update(module)
        self._global_step, self._has_stepped = max(self._global_step, trainer.global_step), False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._update(trainer, pl_module)  # The first releases could save before a step's update.
        if self.model_ema is None:
            self.model_ema = self._build(pl_module)
            if trainer.ckpt_path is not None and trainer.global_step:
                _trainers.warn_of_a_new_average(trainer.ckpt_path)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        # Lightning does not count the steps of `optimizers(use_pl_optimizer=False)`.
        for optimizer in [] if pl_module.automatic_optimization else trainer.optimizers:
            hooks = getattr(optimizer, "_optimizer_step_post_hooks", None)
            if hooks is not None and self._note_step not in hooks.values():
                optimizer.register_step_post_hook(self._note_step)

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        self._update(trainer, pl_module)

    def _start_evaluation(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._prepare(trainer, pl_module)
        wrappers = pl_module.optimizers()
        optimizers = [
            *trainer.optimizers,
            *(wrappers if isinstance(wrappers, list) else [wrappers]),
        ]
        self._evaluation = contextlib.ExitStack()
        self._evaluation.enter_context(self._evaluating(pl_module, optimizers))

    def _end_evaluation(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_end = on_test_end = on_predict_end = on_exception = _end_evaluation

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # The main process gets only the module's weights back from a spawned one.
        is_spawned = isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)
        if is_spawned and self.model_ema and self.model_ema._step:
            self.model_ema.copy_to(pl_module)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if (ema := self._average_of(pl_module)) is None:
            checkpoint["callbacks"].pop(self.state_key, None)
            return
        state = {**self.state_dict(), "weights": _trainers.training_weights(ema, pl_module)}
        if _trainers.has_shards(checkpoint["state_dict"]):
            # Lightning writes the optimisers' shards, but only the main process's callbacks.
            checkpoint["optimizer_states"].append(state)
            state = {"shards": len(checkpoint["optimizer_states"]) - 1}
        elif _trainers.has_shards(state):
            state = trees.map_leaves(lambda _, x: _whole(x, trainer.is_global_zero), state)
        checkpoint["callbacks"][self.state_key] = state

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = checkpoint["callbacks"].pop(self.state_key, None)  # Or Lightning would copy it.
        if state is None or (trainer.world_size > 1 and _trainers.has_shards(state)):
            return  # The first releases saved only the main process's shards.
        if "shards" in state and "optimizer_states" in checkpoint:  # Consolidated into one file.
            state = checkpoint["optimizer_states"].pop(state["shards"])
        elif "shards" in state:
            state = self._read_shards(trainer, pl_module, f"optimizer_{state['shards']}")
        _trainers.restore_weights(pl_module, state.get("weights", {}))
        self.load_state_dict(state)

    def _read_shards(self, trainer: pl.Trainer, module: pl.LightningModule, key: str) -> Any:
        from torch.distributed.checkpoint.state_dict_loader import load

        ema = self._build(module)
        weights = _trainers.training_weights(ema, module)
        states = {key: {"ema": ema.state_dict(), "global_step": 0, "weights": weights}}
        load(states, checkpoint_id=trainer.ckpt_path)
        return states[key]

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self.model_ema is None:
            return self._loaded or {}
        return {"ema": self.model_ema.state_dict(), "global_step": self._global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = {key: state_dict[key] for key in ("ema", "global_step")}
        self._has_stepped = False


def _callbacks(trainer: Any, kind: type) -> list[Any]:
    return [x for x in trainer.callbacks if isinstance(x, kind)]


def _state_dict(trainer: pl.Trainer, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    module = trainer.lightning_module
    for callback in _callbacks(trainer, EMACallback):
        if callback._module is not None and callback._module() is module:
            # Another callback may save between a step and this one's turn.
            (callback._update if trainer.training else callback._prepare)(trainer, module)
            with callback._saving(module):
                return read()
    return read()


def _whole(x: Any, is_kept: bool) -> Any:
    """Every process helps to gather a tensor, and only the one that writes it keeps it."""
    if not _weights.is_dtensor(x):
        return x
    whole = x.full_tensor()
    return whole.cpu() if is_kept else None
