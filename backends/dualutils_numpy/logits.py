"""The pass over the logits; `dualutils._core.protocol.logits` has the hooks."""

from typing import Any

import numpy as np

from dualutils_numpy.rows import take_along as pick

__all__ = [
    "add_at",
    "block_size",
    "log_softmax",
    "pick",
    "put",
    "summarize",
    "uses_kernel",
]


def summarize(reference: Any, *batch: Any) -> tuple[Any, ...]:
    results: tuple[Any, ...] = reference.forward(*batch)
    return results


def uses_kernel(logits: Any) -> bool:
    return False


def block_size(logits: Any, *others: Any) -> int:
    return 2**17


def put(x: Any, ids: Any, value: Any) -> Any:
    np.put_along_axis(x, ids, value, axis=-1)
    return x


def add_at(x: Any, ids: Any, values: Any) -> Any:
    return put(x, ids, pick(x, ids) + values)


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
