"""Kernels on a batch of logits; `dualutils._core.protocol.losses` has the hooks."""

from typing import Any

import numpy as np

from dualutils_numpy.arrays import writable
from dualutils_numpy.rows import combine_rows

__all__ = [
    "cross_entropy",
    "descend_rows",
    "host_views",
    "label_and_rival",
    "log_softmax",
    "max_rows",
]


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def cross_entropy(logits: Any, temperature: Any, labels: Any) -> tuple[Any, Any]:
    log_p = log_softmax(logits / temperature[:, None])
    return -log_p[np.arange(len(labels)), labels], np.nansum(np.exp(log_p) * log_p, axis=-1)


def label_and_rival(logits: Any, labels: Any) -> tuple[Any, Any]:
    return take_label_and_rival(log_softmax(logits), labels)


def take_label_and_rival(log_p: Any, labels: Any) -> tuple[Any, Any]:
    """`label_and_rival` from log probabilities, which it overwrites."""
    rows = np.arange(len(labels))
    at_label = log_p[rows, labels]
    log_p[rows, labels] = -np.inf
    rivals = log_p.argmax(axis=-1)
    return np.array([at_label, log_p[rows, rivals]]).T, np.array([labels, rivals]).T


def host_views(values: list[Any]) -> None:
    return None


def max_rows(table: Any, ids: Any, rows: Any) -> Any:
    return combine_rows(np.maximum, table, ids, rows)


def descend_rows(
    tables: tuple[Any, Any],
    ids: Any,
    current: Any,
    gradient: Any,
    lr: Any,
    momentum: float,
    bounds: tuple[float, float] | None,
) -> tuple[Any, Any]:
    values, velocity = map(writable, tables)
    moves = np.isfinite(gradient)
    ids = ids[moves]
    velocity[ids] *= momentum
    np.add.at(velocity, ids, gradient[moves])
    new = current[moves] - lr * velocity[ids]
    values[ids] = new if bounds is None else new.clip(*bounds)
    return values, velocity
