"""Choosing the patches to refine. Ties go to the lowest index, and NaN ranks last."""

import math
from typing import Generic, NamedTuple

import numpy as np

from dualutils._core import validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.tokens import _grid


class Selection(NamedTuple, Generic[ArrayT]):
    """Patch indices. In each row, `kept` and `rest` together hold each of the N patches once.

    Attributes:
        kept: `(B, K)`: the patches to refine, by falling attention.
        rest: `(B, N - K)`: the others.
    """

    kept: ArrayT
    rest: ArrayT


def select_top(attention: ArrayT | HostData, keep: float) -> Selection[ArrayT]:
    """Split the patches into the most attended and the rest, both by falling attention.

    Args:
        attention: `(B, N)`, without class or register tokens.
        keep: The share to keep, in (0, 1]. That is `ceil(keep * N)` patches.

    >>> kept, rest = select_top([[0.1, 0.4, 0.1, 0.4]], keep=0.5)
    >>> kept.tolist(), rest.tolist()
    ([[1, 3]], [[0, 2]])
    """
    backend, attention = _read_attention(attention)
    return _select_top(backend, attention, count=_kept_count(keep, attention.shape[1]))


@formula(per_sample=True)
def _select_top(backend: Backend, attention: Array, *, count: int) -> Selection:
    ranked = backend.top_indices(attention, attention.shape[1])
    return Selection(ranked[:, :count], ranked[:, count:])


def select_region(
    attention: ArrayT | HostData, region: int, keep: float, *, grid: _grid.Grid | None = None
) -> Selection[ArrayT]:
    """Keep the most attended cells of the most attended square window.

    Args:
        attention: `(B, N)`, without class or register tokens.
        region: The window's side, in cells.
        keep: The share of the window to keep, in (0, 1]. That is `ceil(keep * region**2)` cells.
        grid: The grid's side, or its `(height, width)`. By default, the square of N cells.

    Returns:
        The kept cells, and the rest: those beside the window, the rows above it, the rows below
        it, and then its own leftovers by falling attention.

    >>> kept, rest = select_region([[0, 0, 0, 0, 1, 4, 0, 2, 3]], region=2, keep=0.75)
    >>> kept.tolist(), rest.tolist()
    ([[5, 8, 7]], [[3, 6, 0, 1, 2, 4]])
    """
    backend, attention = _read_attention(attention)
    shape = _fit_grid(grid, attention.shape[1])
    region = _grid.read_window("region", region, shape)
    count = _kept_count(keep, region * region)
    return _select_region(backend, attention, grid=shape, region=region, count=count)


@formula(per_sample=True)
def _select_region(
    backend: Backend, attention: Array, *, grid: tuple[int, int], region: int, count: int
) -> Selection:
    attention = backend.stop_gradient(attention)
    best = backend.top_indices(_window_sums(backend, attention, grid, region), 1)
    inside, outside = _grid.window_cells(backend, best, grid, region)
    order = backend.top_indices(backend.take_along(attention, inside), region * region)
    ranked = backend.take_along(inside, order)
    return Selection(ranked[:, :count], backend.xp.concat([*outside, ranked[:, count:]], axis=1))


def _window_sums(backend: Backend, attention: Array, grid: tuple[int, int], region: int) -> Array:
    """Added in one fixed order. Pooling rounds differently on each backend, and so breaks ties."""
    xp = backend.xp
    batch, rows, columns = attention.shape[0], grid[0] - region + 1, grid[1] - region + 1
    cells = xp.reshape(xp.astype(attention, xp.float32, copy=False), (batch, *grid))
    strips = sum([cells[:, i : i + rows] for i in range(1, region)], cells[:, :rows])
    sums = sum([strips[..., i : i + columns] for i in range(1, region)], strips[..., :columns])
    return xp.reshape(sums, (batch, rows * columns))


def _read_attention(attention: Array) -> tuple[Backend, Array]:
    backend, (attention,) = dispatch(attention=attention)
    validation.require_real(backend, "attention", attention)
    if attention.ndim != 2 or attention.shape[1] == 0:
        raise ValueError(
            "attention must have shape (batch, patches) with at least one patch, "
            f"got {tuple(attention.shape)}"
        )
    return backend, attention


def _fit_grid(grid: _grid.Grid | None, patches: int) -> tuple[int, int]:
    height, width = _grid.read_grid(int(patches**0.5) if grid is None else grid)
    extra = patches - height * width
    if extra == 0:
        return height, width
    expected = "a square grid" if grid is None else f"the {height} x {width} grid"
    advice = "Pass grid=(height, width), counted in patches"
    if extra > 0:
        advice += f"; or, if class or register tokens were left in, attention[:, {extra}:]"
    raise ValueError(
        f"attention has {patches} entries for each sample, which does not fit {expected}. "
        f"The usual cause is a class token. {advice}"
    )


def _kept_count(keep: float, total: int) -> int:
    """`ceil(keep * total)`, forgiving the rounding in `keep`: as floats, 0.28 * 25 exceeds 7."""
    fraction = validation.number("keep", keep, 0, 1, above=True)
    slack = 1e-7 if isinstance(keep, np.float32) else 1e-12
    return math.ceil(fraction * total * (1 - slack))
