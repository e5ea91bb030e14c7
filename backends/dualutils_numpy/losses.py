"""Kernels on a batch of logits; `dualutils._core.protocol.losses` has the hooks."""

from typing import Any

import numpy as np

__all__ = ["entropy", "log_softmax"]


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def entropy(log_p: Any) -> Any:
    return -np.nansum(np.exp(log_p) * log_p, axis=-1)
