"""What a user's editor must see. `tests/core/test_types.py` checks this file, and never runs it.

Each `type: ignore` marks a mistake: the check fails if the comment turns out to be unneeded.
"""

from typing import Any, assert_type

import jax
import numpy as np
import torch

import dualutils as du
import dualutils.torch


def results_follow_their_arguments(logits: torch.Tensor, scores: jax.Array) -> None:
    assert_type(du.metrics.topk_accuracy(logits, [0, 1]), torch.Tensor)
    assert_type(du.metrics.topk_accuracy(scores, np.arange(2), k=(1, 5)), jax.Array)
    assert_type(du.metrics.topk_accuracy([[0.0, 1.0]], [1]), Any)
    assert_type(du.metrics.topk(logits, 2).indices, torch.Tensor)
    assert_type(du.metrics.auroc(scores, [0, 1]), jax.Array)
    assert_type(du.tokens.select_top(scores, 0.5).kept, jax.Array)
    assert_type(du.tokens.class_attention([logits]), torch.Tensor)
    assert_type(du.imbalance.weighted_loss(logits, [1.0], kind="mse"), torch.Tensor)
    assert_type(du.scale_gradient(logits, -1.0), torch.Tensor)
    du.metrics.topk_accuracy(logits, [0]).block_until_ready()  # type: ignore[attr-defined]


def states_have_names(logits: torch.Tensor) -> None:
    curriculum = du.curriculum.DataParameters(num_instances=2, instance_lr=0.1)
    loss, state = curriculum.step(curriculum.init(), logits, [0], [1])
    assert_type(loss, torch.Tensor)
    assert_type(state, du.curriculum.CurriculumState)
    assert_type(du.metrics.Mean().init(), du.metrics.MeanState)
    assert_type(du.metrics.TopKAccuracy().init(), du.metrics.AccuracyState)
    assert_type(du.generative.Moments(2).init(), du.generative.MomentsState)


def choices_are_checked(x: torch.Tensor, model: torch.nn.Module) -> None:
    du.set_backend("torch")
    du.set_backend("pytorch")  # type: ignore[arg-type]
    du.convert(x, "flax")  # type: ignore[arg-type]
    du.imbalance.weighted_loss(x, x, kind="L2")  # type: ignore[arg-type]
    du.imbalance.lds_weights(x, [0, 1], reweight="sqrt")  # type: ignore[arg-type]
    du.imbalance.kernel_window("gauss")  # type: ignore[arg-type]
    du.distributed.all_reduce(x, "avg", across="data")  # type: ignore[arg-type]
    du.checkpoint.Manager("runs", best=("loss", "lowest"))  # type: ignore[arg-type]
    dualutils.torch.ModelEMA(model, buffers="mean")  # type: ignore[arg-type]
