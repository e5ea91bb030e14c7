"""Index arithmetic on a grid of patches."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.backends import load_backend
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData

Grid: TypeAlias = int | tuple[int, int]


class Regions(NamedTuple):
    """The result of `regions`, with a row for each of the W windows on a grid of N cells.

    Attributes:
        inside: `(W, size**2)`: the window's cells, row by row.
        outside: `(W, N - size**2)`: the cells beside it, then those above, then those below.
    """

    inside: NDArray[np.int64]
    outside: NDArray[np.int64]


def read_grid(grid: Any) -> tuple[int, int]:
    if not isinstance(grid, (tuple, list)):
        side = validation.integer("grid", grid)
        return side, side
    if len(grid) != 2:
        raise ValueError(f"grid must be a side or (height, width), got {grid!r}")
    return validation.integer("grid[0]", grid[0]), validation.integer("grid[1]", grid[1])


def read_window(name: str, size: Any, grid: tuple[int, int]) -> int:
    side = validation.integer(name, size)
    if side > min(grid):
        raise ValueError(f"{name} must fit the {grid[0]} x {grid[1]} grid, got {side}")
    return side


def fine_indices(indices: ArrayT | HostData, grid: Grid, ratio: int = 2) -> ArrayT:
    """The patches that cover some cells of a coarse grid, on a finer one.

    Args:
        indices: `(..., K)` cells of the coarse grid.
        grid: The coarse grid's side, or its `(height, width)`.
        ratio: How many fine patches lie along one side of a cell.

    Returns:
        `(..., ratio**2 * K)` indices: every cell's top left patch, then every cell's next one, and
        so on.

    Raises:
        IndexError: If an index on the host is outside the grid. Traced or on an accelerator it
            gives negative indices, which `take` turns into NaN.

    >>> fine_indices([[0, 3]], grid=2).tolist()
    [[0, 10, 1, 11, 4, 14, 5, 15]]
    """
    backend, (ids,) = dispatch(indices=indices)
    validation.require_kind(backend, "indices", ids, "int")
    height, width = read_grid(grid)
    ratio = validation.integer("ratio", ratio)
    if ids.ndim == 0:
        raise ValueError("indices must have shape (..., K), got a scalar")
    validation.require_in_range(backend, "indices", indices, height * width)
    return cast(
        ArrayT, _fine_indices(backend, backend.as_index(ids), grid=(height, width), ratio=ratio)
    )


@formula(per_sample=True)
def _fine_indices(backend: Backend, ids: Array, *, grid: tuple[int, int], ratio: int) -> Array:
    xp = backend.xp
    height, width = grid
    corners = ids * ratio + (ids // width) * (ratio * width * (ratio - 1))
    corners = xp.where((ids >= 0) & (ids < height * width), corners, -ratio * ratio * width)
    steps = _count_to(backend, ratio, ids)
    offsets = xp.reshape(steps[:, None] * (ratio * width) + steps, (ratio * ratio, 1))
    return _join_last_axes(backend, corners[..., None, :] + offsets)


def regions(grid: Grid, size: int) -> Regions:
    """The cells inside and outside each square window of a grid.

    Args:
        grid: The grid's side, or its `(height, width)`.
        size: The window's side.

    Returns:
        Two read-only NumPy tables, whose rows are the windows, numbered row by row. `outside` is in
        the order of `select_region`'s `rest`.

    >>> inside, outside = regions((2, 3), 2)
    >>> inside.tolist(), outside.tolist()
    ([[0, 1, 3, 4], [1, 2, 4, 5]], [[2, 5], [0, 3]])
    """
    shape = read_grid(grid)
    return _regions(shape, read_window("size", size, shape))


@functools.lru_cache(maxsize=16)
def _regions(grid: tuple[int, int], size: int) -> Regions:
    windows = np.arange(math.prod(side - size + 1 for side in grid))[:, None]
    inside, outside = window_cells(load_backend("numpy"), windows, grid, size)
    tables = Regions(inside, np.concatenate(outside, axis=1))
    for table in tables:
        table.flags.writeable = False  # Every caller gets the same arrays.
    return tables


def window_cells(
    backend: Backend, windows: Array, grid: tuple[int, int], size: int
) -> tuple[Array, list[Array]]:
    """The cells inside each of `(B, 1)` numbered windows, and in two parts those outside.

    Arithmetic, as a table of all windows grows with the fourth power of the grid's side and would
    have to be brought to each device.
    """
    xp = backend.xp
    height, width = grid
    first = windows // (width - size + 1) * width  # The first cell of the window's top row.
    left = (windows % (width - size + 1))[:, :, None]
    cells = _count_to(backend, height * width, windows)
    band = xp.reshape(first + cells[: size * width], (windows.shape[0], size, width))
    beside = xp.where(cells[: width - size] < left, band[..., : width - size], band[..., size:])
    above, below = cells[: (height - size) * width], cells[size * width :]
    outside = [_join_last_axes(backend, beside), xp.where(above < first, above, below)]
    return _join_last_axes(backend, band[..., :size] + left), outside


def _count_to(backend: Backend, stop: int, like: Array) -> Array:
    return backend.xp.arange(stop, dtype=like.dtype, device=backend.device(like))


def _join_last_axes(backend: Backend, x: Array) -> Array:
    return backend.xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
