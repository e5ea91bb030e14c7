"""Kernels on a batch of logits; `dualutils._core.protocol.losses` has the hooks."""

import torch
from torch import Tensor

__all__ = ["entropy", "log_softmax"]


def log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


def entropy(log_p: Tensor) -> Tensor:
    log_p = log_p.detach()
    # softmax rather than exp, which is twice as slow on some CPUs.
    return -log_p.softmax(-1).mul_(log_p).nansum(-1)
