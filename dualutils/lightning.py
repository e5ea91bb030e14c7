"""A Lightning callback that keeps an average of the weights."""

import contextlib
import functools
import warnings
import weakref
from typing import Any, Literal

from dualutils._core.backends import missing_extra as _missing_extra

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as _error:
    raise _missing_extra("dualutils.lightning", "lightning", _error) from _error

import torch

from dualutils._core.arrays import convert
from dualutils.ema import Average, PowerEMA
from dualutils.ema._adapting import as_settings
from dualutils.torch import ModelEMA

__all__ = ["EMACallback"]


class EMACallback(pl.Callback):
    """Averages the weights after each optimiser step, and evaluates with the average.

    Validation, testing and prediction see the average. The module and a checkpoint's
    "state_dict" keep the training weights; the average is in the checkpoint's callback states.

    Args:
        ema: A decay, or an average. By default `du.ema.PowerEMA()`.
        buffers: As for `dualutils.torch.ModelEMA`.
        device: Where to keep the average. By default it follows the module.
        trainable_only: Keep nothing for frozen parameters.

    Attributes:
        model_ema: The `ModelEMA`, once training has begun or a checkpoint is in use; else None.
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
        self._module: weakref.ref[pl.LightningModule] | None = None
        self._global_step = 0  # When the average last moved.
        self._loaded: dict[str, Any] | None = None  # Waits for the module to be set up.
        self._is_prepared = False
        self._evaluation: contextlib.ExitStack | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise TypeError("EMACallback does not support DeepSpeed; use DDP")
        if self._module is not None and self._module() is not pl_module:
            self.model_ema = None
        self._module, self._is_prepared = weakref.ref(pl_module), False
        savers = trainer.checkpoint_callbacks if stage == "fit" else []
        if any(getattr(saver, "save_weights_only", False) for saver in savers):
            warnings.warn(
                "ModelCheckpoint(save_weights_only=True) leaves out the average that EMACallback "
                "evaluates, and saves only the training weights. Save whole checkpoints",
                stacklevel=2,
            )

    def _prepare(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Take up the checkpoint of this run, now that the module is sharded and on its device."""
        if self._is_prepared:
            return
        if self._loaded is not None:
            self.model_ema = self._build(module)
            with torch.inference_mode(False):
                self.model_ema.load_state_dict(self._loaded["ema"])
            self._global_step, self._loaded = self._loaded["global_step"], None
        else:
            self._global_step = trainer.global_step
            if trainer.ckpt_path is not None:
                self.model_ema = None
                warnings.warn(
                    f"{trainer.ckpt_path} holds no average, so EMACallback starts from its weights",
                    stacklevel=2,
                )
        self._is_prepared = True

    def _build(self, module: pl.LightningModule) -> ModelEMA:
        with torch.inference_mode(False):  # Lightning evaluates in it, and training may follow.
            return self._make(module)

    def _update(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        # The count stands still while gradients accumulate.
        if self.model_ema is not None and trainer.global_step > self._global_step:
            self.model_ema.update(module)
        self._global_step = trainer.global_step

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._prepare(trainer, pl_module)
        self.model_ema = self.model_ema or self._build(pl_module)
        # A checkpoint may have been taken between an optimiser step and this callback's turn.
        self._update(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        self._update(trainer, pl_module)

    def _start_evaluation(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._prepare(trainer, pl_module)
        if self.model_ema is not None:
            if trainer.world_size > 1:
                self.model_ema.sync_buffers()
            self._apply(pl_module)
        elif not trainer.sanity_checking and trainer.ckpt_path is None:
            warnings.warn(
                "EMACallback has no average of this module, so its own weights are evaluated. "
                "Pass ckpt_path= if it was trained in another process",
                stacklevel=2,
            )

    def _apply(self, module: pl.LightningModule) -> None:
        assert self.model_ema is not None
        self._evaluation = contextlib.ExitStack()
        self._evaluation.enter_context(self.model_ema.applied(module))

    def _end_evaluation(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_end = on_test_end = on_predict_end = on_exception = _end_evaluation

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._evaluation is not None:  # The module holds the average just now.
            self._end_evaluation()
            checkpoint["state_dict"] = convert(
                trainer.strategy.lightning_module_state_dict(), "torch"
            )
            self._apply(pl_module)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self.model_ema is None:
            return self._loaded or {}
        return {"ema": self.model_ema.state_dict(), "global_step": self._global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded, self._is_prepared = state_dict, False

    def __getstate__(self) -> dict[str, Any]:
        # The spawning strategies pickle their callbacks.
        return {**vars(self), "_module": None}
