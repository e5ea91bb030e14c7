"""Copying a tree's arrays to host memory of our own, as fast as the machine allows."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils.checkpoint import _dtypes
from dualutils.checkpoint._encoding import Leaf

_ALIGNMENT = 64
_PIECE_BYTES = 2**24
_MAX_THREADS = 8

_Copy = tuple[NDArray[Any], NDArray[Any]]


def take(leaves: Sequence[Leaf], pending: Iterator[Leaf]) -> list[NDArray[np.uint8]]:
    """Each leaf's bytes, in memory that nothing else refers to.

    `pending` yields the same leaves, so that after a failure the caller knows which are left.
    """
    sizes = [leaf.tensor.size if leaf.hooks.fetch_is_view(leaf.array) else 0 for leaf in leaves]
    starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
    # One block for all that must be copied: it can have huge pages, and is freed at once.
    block = np.empty(starts[-1], np.uint8)
    contents: list[NDArray[np.uint8]] = []
    copies: list[_Copy] = []
    for leaf, size, start in zip(pending, sizes, starts, strict=False):
        if size == 0:
            contents.append(leaf.fetch())
            continue
        contents.append(block[start : start + size])
        values = leaf.hooks.fetch(leaf.array)
        target = contents[-1].view(_dtypes.little_endian(values.dtype)).reshape(values.shape)
        if leaf.hooks.is_local(leaf.array):
            copies += _cut(target, values)
        else:  # Keeping each gathered array until the end would double the memory.
            target[...] = values
    _copy_in_threads(copies, min(block.size // _PIECE_BYTES, os.cpu_count() or 1, _MAX_THREADS))
    return contents


def _cut(target: NDArray[Any], values: NDArray[Any]) -> list[_Copy]:
    """Pieces along the first axis, so that threads can share one large array."""
    pieces = target.nbytes // _PIECE_BYTES
    if pieces < 2 or target.ndim == 0:
        return [(target, values)]
    return list(zip(np.array_split(target, pieces), np.array_split(values, pieces), strict=True))


def _copy_in_threads(copies: list[_Copy], threads: int) -> None:
    # One core cannot use all of the memory's bandwidth. An exiting interpreter starts no pool.
    if threads < 2 or not threading.main_thread().is_alive():
        _copy(copies)
        return
    with ThreadPoolExecutor(threads) as pool:
        by_size = sorted(copies, key=lambda copy: -copy[0].nbytes)
        list(pool.map(_copy, [by_size[i::threads] for i in range(threads)]))


def _copy(copies: list[_Copy]) -> None:
    for target, values in copies:
        target[...] = values
