"""Working through the logits a block of rows at a time, in arrays that every block reuses.

On a CPU, an operation that writes to new memory takes four times as long as one that does not.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from dualutils._core.protocol import Backend
from dualutils._core.types import Array

Index = tuple[Any, ...]


def split(shape: tuple[int, ...], size: int | None) -> Iterator[Index]:
    """Indices of whole rows, in order, about `size` logits each. Any strides give views."""
    if size is None or len(shape) == 1 or math.prod(shape) <= size:
        yield ()
    elif len(shape) > 2 and math.prod(shape[1:]) > size:
        for index in range(shape[0]):
            yield from ((index, *inner) for inner in split(shape[1:], size))
    else:
        # A reduction shares its rows among the threads, so there are at least two.
        step = max(size // math.prod(shape[1:]), 2 if len(shape) == 2 else 1)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))


def take(arrays: list[Array], index: Index) -> list[Array]:
    return [x if x is None or len(index) == 0 else x[index] for x in arrays]


class Scratch:
    """Named arrays of a block's shape. Unless they are `reused`, every result is a new array."""

    def __init__(self, backend: Backend, reused: bool) -> None:
        self._backend, self._reused = backend, reused
        self._arrays: dict[str, Array] = {}

    def lend(self, name: str, array: Array) -> None:
        self._arrays[name] = array

    def _get(self, name: str, like: Array, dtype: Any) -> Array:
        array = self._arrays.get(name)
        if array is None or array.shape != like.shape or array.dtype != dtype:
            array = self._arrays[name] = self._backend.xp.empty_like(like, dtype=dtype)
        return array

    def run(
        self, name: str, operation: Callable[..., Array], x: Array, *others: Any, dtype: Any = None
    ) -> Array:
        """`operation(x, *others)`, in the shape of `x`, and in its dtype unless one is given."""
        if self._reused:
            return operation(x, *others, out=self._get(name, x, dtype or x.dtype))
        result = operation(x, *others)
        return result if dtype is None else self._backend.xp.astype(result, dtype)

    def copy(self, name: str, x: Array, dtype: Any) -> Array:
        if not self._reused:
            return self._backend.xp.astype(x, dtype, copy=True)
        array = self._get(name, x, dtype)
        array[...] = x
        return array

    def widen(self, name: str, x: Array) -> Array:
        xp = self._backend.xp
        return x if x.dtype in (xp.float32, xp.float64) else self.copy(name, x, xp.float32)
