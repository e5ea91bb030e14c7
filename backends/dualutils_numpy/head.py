"""A linear head, a chunk of rows at a time; `dualutils._core.protocol.head` has the hooks."""

import math
from typing import Any

import numpy as np

__all__ = ["product_dtype", "summarize_head", "whole_layer"]

# Each chunk reads and writes the weight's whole gradient, so it needs enough rows to hide that.
_CPU_ROWS, _DEVICE_BYTES_PER_CLASS = 1024, 8192
_FEWEST_LOGITS = 2**22


def most_rows(classes: int, bytes_per_logit: int, on_cpu: bool) -> int:
    """How many rows one device takes at a time."""
    rows = _CPU_ROWS if on_cpu else _DEVICE_BYTES_PER_CLASS // bytes_per_logit
    return max(rows, _FEWEST_LOGITS // classes)


def even_stretch(length: int, most: int) -> int:
    """The length of the fewest equal chunks, so that the last is not a small remainder."""
    return max(math.ceil(length / max(math.ceil(length / max(most, 1)), 1)), 1)


def product_dtype(x: Any) -> Any:
    return x.dtype


def whole_layer(*arrays: Any) -> tuple[Any, ...]:
    return arrays


def summarize_head(reference: Any, head: Any, rows: Any, slopes: Any) -> tuple[Any, Any]:
    shape = rows[0].shape
    hidden = head.hidden.reshape(rows[0].size, head.hidden.shape[-1])
    step, found = most_rows(len(head.weight), hidden.itemsize, True), []
    for start in range(0, max(len(hidden), 1), step):
        chunk = slice(start, start + step)
        with np.errstate(invalid="ignore"):  # A masked row may hold anything.
            logits = reference.logits_of(head._replace(hidden=hidden[chunk]))
        found.append(reference.forward(logits, *[x if x is None else x.flat[chunk] for x in rows]))
    return [np.concatenate(x).reshape(shape) for x in zip(*found, strict=True)][:-2], None
