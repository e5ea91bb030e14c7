"""Packing arrays into one buffer, so that a call makes one collective however many it has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core.processes import OPENING_BYTES, failing_together, running

_ALIGNMENT = 64
_SMALL_BYTES = 1 << 20

Bytes = NDArray[np.uint8]


def barrier() -> None:
    """Wait until every process has called this."""
    with failing_together("barrier"):
        pass


def offsets(sizes: Sequence[int]) -> list[int]:
    """Where each part starts in a buffer, aligned for any dtype; then where the last one ends."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
    return starts


def buffer_size(sizes: Sequence[int]) -> int:
    # JAX compiles a program for each size, so small buffers come in few.
    size = offsets(sizes)[-1]
    return size if size > _SMALL_BYTES else max(OPENING_BYTES, 1 << (size - 1).bit_length())


def pack(arrays: Sequence[NDArray[Any]], size: int) -> Bytes:
    parts = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays]
    if len(parts) == 1 and len(parts[0]) == size:
        return parts[0]
    buffer = np.zeros(size, np.uint8)
    for start, part in zip(offsets([len(part) for part in parts]), parts, strict=False):
        buffer[start : start + len(part)] = part
    return buffer


def all_gather(arrays: Sequence[NDArray[Any]], size: int) -> Bytes:
    """Every rank's packed arrays, a row each, in memory that is not the arrays' own."""
    group, buffer = running(), pack(arrays, size)
    if group is None or group.size() == 1:
        return buffer[None].copy()
    return group.all_gather_bytes(buffer)


def describe(dtype: np.dtype[Any], tag: str | None, shape: Sequence[Any]) -> str:
    return f"{tag or dtype}[{', '.join(map(str, shape))}]"
