"""Which elements of a weight an operation sees, after any slices, transposes and reshapes."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Values: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]
Shape: TypeAlias = tuple[int, ...]
_Item = TypeVar("_Item")


def group(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    groups: dict[Any, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def c_strides(shape: Sequence[int]) -> Shape:
    """The strides, in elements, of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class View:
    """Element `[i, j]` of the view is element `axes[0][i] + axes[1][j]` of the flat weight.

    One address for each position along each axis allows any order of rows and of columns, and
    costs far less than one for each element.

    >>> View.whole("w", (2, 3)).transpose((1, 0)).take(0, [2, 0]).addresses().tolist()
    [[2, 5], [0, 3]]
    """

    weight: str
    axes: tuple[Indices, ...]
    offset: int = 0

    @classmethod
    def whole(cls, weight: str, shape: Sequence[int]) -> "View":
        return cls.strided(weight, shape, c_strides(shape), 0)

    @classmethod
    def strided(
        cls, weight: str, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> "View":
        axes = [np.arange(n, dtype=np.int64) * s for n, s in zip(shape, strides, strict=True)]
        return cls(weight, tuple(axes), offset)

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(map(len, self.axes))

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def region(self) -> tuple[str, int, int, int]:
        """The weight, lowest and highest address, and size: the same for any arrangement."""
        lowest = self.offset + sum(int(axis.min()) for axis in self.axes)
        highest = self.offset + sum(int(axis.max()) for axis in self.axes)
        return self.weight, lowest, highest, self.size

    def may_overlap(self, other: "View") -> bool:
        (name, low, high, _), (other_name, other_low, other_high, _) = self.region, other.region
        return name == other_name and low <= other_high and other_low <= high

    def addresses(self) -> Indices:
        return _outer_sum(self.axes).reshape(self.shape) + self.offset

    def transpose(self, order: Sequence[int]) -> "View":
        return View(self.weight, tuple(self.axes[axis] for axis in order), self.offset)

    def take(self, axis: int, positions: slice | Sequence[int] | Indices) -> "View":
        axes = list(self.axes)
        axes[axis] = axes[axis][positions]
        return View(self.weight, tuple(axes), self.offset)

    def flip(self, axes: Sequence[int]) -> "View":
        return functools.reduce(lambda v, axis: v.take(axis, slice(None, None, -1)), axes, self)

    def squeeze(self) -> "View":
        offset = self.offset + sum(int(axis[0]) for axis in self.axes if len(axis) == 1)
        return View(self.weight, tuple(axis for axis in self.axes if len(axis) != 1), offset)

    def merge(self, *groups: Sequence[int]) -> "View":
        """One axis for each group of axes. Every axis must be in a group."""
        axes = tuple(_outer_sum([self.axes[axis] for axis in own]) for own in groups)
        return View(self.weight, axes, self.offset)

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None if the result's addresses are not a sum over its axes."""
        squeezed = self.squeeze()
        old, new, axes = list(squeezed.axes), list(shape), []
        offset = squeezed.offset
        while new:
            sizes, merged = [new.pop(0)], np.zeros(1, np.int64)
            while len(merged) != math.prod(sizes):
                if len(merged) < math.prod(sizes):
                    merged = _outer_sum([merged, old.pop(0)])
                else:
                    sizes.append(new.pop(0))
            offset, merged = offset + int(merged[0]), merged - merged[0]
            parts = [merged[::step][:n] for n, step in zip(sizes, c_strides(sizes), strict=True)]
            if len(parts) > 1 and not np.array_equal(_outer_sum(parts), merged):
                return None
            axes += parts
        return View(self.weight, tuple(axes), offset)

    def read(self, weight: Values) -> Values:
        """The viewed elements, without a copy where each axis is evenly spaced."""
        flat = weight.reshape(-1)
        steps = [np.diff(axis) if len(axis) > 1 else np.zeros(1, int) for axis in self.axes]
        if any((step != step[0]).any() for step in steps):
            return flat[self.addresses()]
        start = self.offset + sum(int(axis[0]) for axis in self.axes)
        return strided(flat, start, self.shape, [int(step[0]) for step in steps])


def strided(flat: Values, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Values:
    """A window on a contiguous array. NumPy refuses one that reaches outside it."""
    size = flat.itemsize
    as_bytes = flat.view(np.uint8)  # bfloat16 has no buffer protocol.
    return np.ndarray(shape, flat.dtype, as_bytes, offset * size, [s * size for s in strides])


def _outer_sum(axes: Sequence[Indices]) -> Indices:
    total = np.zeros(1, np.int64)
    for axis in axes:
        total = np.add.outer(total, axis).reshape(-1)
    return total
