"""Counts, means and centred sums of squares that can be merged without losing digits.

A mean is kept in two parts, as `origin + offset`. The origin lies among the rows, so differences
from it are small and keep their digits however large the mean is beside the spread.
"""

from typing import NamedTuple

from dualutils._core import tallies
from dualutils._core.protocol import Backend
from dualutils._core.types import Array


class Moments(NamedTuple):
    """Of rows of width D, in groups of any shape G. Every field of an empty group is 0."""

    tally: Array  # Of G.
    origin: Array  # (*G, D)
    offset: Array  # (*G, D)
    squares: Array  # (*G, D), or (*G, D, D) for the products of all pairs of columns.


def sizes(backend: Backend, moments: Moments) -> Array:
    """The counts, `(*G, 1)`, in the dtype of the means."""
    tally = backend.xp.astype(moments.tally, moments.origin.dtype)
    return tallies.approximate(backend, tally)[..., None]


def divide(backend: Backend, total: Array, size: Array) -> Array:
    """`total / size`, where a size below 1 goes with a total of 0."""
    return total / backend.xp.where(size < 1, 1.0, size)


def merge(backend: Backend, a: Moments, b: Moments, *, donate: bool = False) -> Moments:
    """Join two sets of rows (Chan, Golub and LeVeque 1979), in the dtype of `a`.

    With `donate`, the result is written into `a`.
    """
    xp = backend.xp
    size_a, size_b = sizes(backend, a), sizes(backend, b)
    share = divide(backend, size_b, size_a + size_b)
    origin, offset, squares = [x if donate else backend.copy(x) for x in tuple(a)[1:]]

    def add(total: Array, x: Array, weight: Array) -> Array:
        x, weight = [xp.astype(y, total.dtype, copy=False) for y in (x, weight)]
        return backend.add_product(total, x, weight)

    origin = add(origin, b.origin, size_a == 0)
    gap = (b.origin - origin) + (b.offset - offset)
    offset = add(offset, gap, share)
    weighted_gap = gap * (size_a * share)
    if squares.ndim > gap.ndim:
        weighted_gap, gap = weighted_gap[..., :, None], gap[..., None, :]
    squares += xp.astype(b.squares, squares.dtype, copy=False)
    squares = add(squares, weighted_gap, gap)
    return Moments(tallies.merge(backend, a.tally, b.tally), origin, offset, squares)
