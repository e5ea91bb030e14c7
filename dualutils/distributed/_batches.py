"""Shuffled training batches that are a function of the step.

The shuffle is a keyed permutation, worked out only at the positions that are asked for. It uses
integer arithmetic alone, as NumPy's generators may change between versions. Saved steps rely on
it, so its results must never change.
"""

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.arrays import read_step
from dualutils._core.order import Order
from dualutils._core.types import Array
from dualutils.distributed._group import rank, world_size

_Words: TypeAlias = NDArray[np.uint64]
_Batch: TypeAlias = tuple[NDArray[np.int64], NDArray[np.uint32]]

_ROUNDS = 12
_MIN_SIDE = 8  # A Feistel network on a smaller square mixes too slowly.
_SAMPLES_AT_ONCE = 4096
_LIMIT = 2**62


class _Batches(Iterator[_Batch]):
    """An iterator whose length is the number of batches left. `start` is its next step."""

    def __init__(
        self, batches: Iterator[_Batch], start: int, left: int | None, order: Order
    ) -> None:
        self._batches, self.start, self._left, self._order = batches, start, left, order

    def __next__(self) -> _Batch:
        if self._left == 0:
            raise StopIteration
        if self._left is not None:
            self._left -= 1
        self.start += 1
        return next(self._batches)

    def __len__(self) -> int:
        if self._left is None:
            raise TypeError("with epochs=None the batches never end, and have no length")
        return self._left

    def __bool__(self) -> bool:
        return self._left != 0


def train_batches(
    n: int,
    global_batch_size: int,
    *,
    seed: int = 0,
    start: int | Array = 0,
    epochs: int | None = None,
) -> _Batches:
    """This process's share of each training step's batch, with a seed for each sample.

    Each epoch is a fresh shuffle of `n // global_batch_size` steps; the remainder is left out.
    The shares of a step, joined in rank order, depend only on the arguments and the step. So a
    run resumes with `start=step`, on any framework and any number of processes. Neither time nor
    memory grows with `n` or `start`.

    Args:
        n: The number of samples in the dataset.
        global_batch_size: Samples in a step, over all processes. The number of processes must
            divide it.
        seed: Chooses the shuffles and the samples' seeds. Pass the same one on every process.
        start: The first step to yield, which is the number of steps already taken. It may be any
            backend's scalar.
        epochs: Stop after this many epochs, counted from step 0. None never stops.

    Returns:
        An iterator of NumPy `(indices, seeds)`, int64 and uint32, each of shape
        `(global_batch_size // world_size(),)`. A sample has a new seed in every epoch, for its
        random augmentation. With `epochs`, its `len` is the number of steps left.

    Raises:
        ValueError: If a batch is larger than the dataset, or cannot be shared out evenly.

    >>> [indices.tolist() for indices, seeds in train_batches(5, 2, epochs=2)]
    [[3, 4], [1, 0], [4, 1], [3, 0]]
    >>> [indices.tolist() for indices, seeds in train_batches(5, 2, epochs=2, start=3)]
    [[3, 0]]
    """
    n = _count("n", n, 1)
    batch_size = _count("global_batch_size", global_batch_size, 1)
    start = _count("start", read_step("start", start), 0)
    if validation.integer("seed", seed, minimum=0) >= 2**64:
        raise ValueError(f"seed must be below 2**64, got {seed}")
    if batch_size > n:
        raise ValueError(f"global_batch_size must be at most n, {n}, got {batch_size}")
    share, extra = divmod(batch_size, world_size())
    if extra:
        raise ValueError(
            f"global_batch_size must be a multiple of the {world_size()} processes, "
            f"got {batch_size}"
        )
    batches = generate(n, batch_size, int(seed), start, rank() * share, share)
    order = Order(n, batch_size, int(seed))
    if epochs is None:
        return _Batches(batches, start, None, order)
    stop = _count("epochs", epochs, 0) * (n // batch_size)
    return _Batches(batches, start, max(stop - start, 0), order)


def _count(name: str, value: int, minimum: int) -> int:
    if validation.integer(name, value, minimum) >= _LIMIT:
        raise ValueError(f"{name} must be below 2**62, got {value}")
    return int(value)


def generate(
    n: int, batch_size: int, seed: int, start: int, offset: int, share: int
) -> Iterator[_Batch]:
    """Without end, `share` samples of each step's batch, from its position `offset`."""
    run_key = _hash(np.zeros(1, np.uint64), np.array([seed], np.uint64))
    columns = np.arange(offset, offset + share, dtype=np.uint64)
    steps_at_once = max(_SAMPLES_AT_ONCE // share, 1)
    for first in itertools.count(start, steps_at_once):
        steps = np.arange(steps_at_once, dtype=np.uint64) + np.uint64(first)
        epoch, row = np.divmod(steps, np.uint64(n // batch_size))
        keys = np.repeat(_hash(run_key, epoch), share)
        positions = (row[:, None] * np.uint64(batch_size) + columns).reshape(-1)
        indices = _shuffle(positions, keys, n)
        seeds = _hash(~keys, indices) >> np.uint64(32)
        yield from zip(
            indices.astype(np.int64).reshape(-1, share),
            seeds.astype(np.uint32).reshape(-1, share),
            strict=True,
        )


def _shuffle(positions: _Words, keys: _Words, n: int) -> _Words:
    """Where each key's permutation of range(n) sends its position.

    A Feistel network permutes a square that holds range(n). A value that falls outside the range
    goes through it again ("cycle walking"), which keeps the map one to one.
    """
    side = np.uint64(max(math.isqrt(n) + 1, _MIN_SIDE))
    values, pending = positions.copy(), np.arange(len(positions))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        pending_keys = keys[pending]
        for round_number in range(_ROUNDS):
            noise = _hash(pending_keys, right + np.uint64(round_number << 32)) >> np.uint64(1)
            left, right = right, (left + noise) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= np.uint64(n)]
    return values


def _hash(keys: _Words, counters: _Words) -> _Words:
    """Output number `counter` of the SplitMix64 generator that was seeded with `key`."""
    x = keys + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
