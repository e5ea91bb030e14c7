"""Squared distances between features: quick bounds, exact values, and kth nearest neighbours.

A matrix product gives distances quickly, but rounded, so it is used for a lower and an upper
bound. Rows that the bounds cannot decide are done again on the host, first with float64 bounds
and then by subtracting the features themselves. So every backend reaches the same answer.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core.backends import load_backend
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative import _pairs

# Distances were seen to be off by up to 5 of these units: eps times the sum of the squared norms.
_ROUNDING_UNITS = 32
_SPARE_NEIGHBOURS = 2
_EXACT_PAIRS_AT_ONCE = 64


class Points(NamedTuple):
    """A block of a set."""

    ids: Array
    rows: Array  # Less the centre.
    low: Array  # A lower bound on their squared norms. Padding is infinitely far away.
    slack: Array  # The distance from there to an upper bound.


class _Neighbours(NamedTuple):
    """For each point of a block, those with the lowest bounds so far, in ascending order."""

    ids: Array
    bounds: Array


def block(backend: Backend, rows: Array, ids: NDArray[np.intp], centre: Array) -> Points:
    return _points(backend, rows, backend.adopt("ids", ids, rows), centre)


@formula()
def _points(backend: Backend, rows: Array, ids: Array, centre: Array) -> Points:
    xp, centred = backend.xp, _pairs.centred_block(backend, rows, ids, centre)
    norms, limits = xp.sum(centred * centred, axis=1), xp.finfo(centred.dtype)
    underflow = 2 * centred.shape[1] * float(limits.smallest_normal)
    error = norms * (_ROUNDING_UNITS * float(limits.eps)) + underflow
    return Points(ids, centred, xp.where(ids == _pairs.PADDING, math.inf, norms - error), 2 * error)


def lower_bounds(backend: Backend, a: Points, b: Points) -> Array:
    return (a.low[:, None] + b.low) - 2 * backend.matmul(a.rows, b.rows.T)


def bounds(backend: Backend, a: Points, b: Points) -> tuple[Array, Array]:
    lower = lower_bounds(backend, a, b)
    return lower, lower + (a.slack[:, None] + b.slack)


def exact(
    a: NDArray[Any], i: NDArray[Any], b: NDArray[Any], j: NDArray[Any]
) -> NDArray[np.float64]:
    """Between `a[i]` and `b[j]`. Equal pairs give equal bits, so ties are ties."""
    distances = np.empty(len(i))
    for part in _runs(np.arange(len(i)), _EXACT_PAIRS_AT_ONCE):
        gaps = np.subtract(a[i[part]], b[j[part]], dtype=np.float64)
        distances[part] = np.square(gaps, out=gaps).sum(axis=1)
    return distances


def host_tiles(
    a: NDArray[Any], a_ids: NDArray[np.intp], b: NDArray[Any], b_ids: NDArray[np.intp]
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp], NDArray[Any], NDArray[Any]]]:
    """For each tile: its rows of `a`, its rows of `b`, and their bounds in float64."""
    host = load_backend("numpy")
    for rows in _runs(a_ids, _pairs.BLOCK_ROWS):
        centre = a[rows].mean(axis=0, dtype=np.float64)
        points = block(host, a, rows, centre)
        for columns in _runs(b_ids, _pairs.BLOCK_ROWS):
            yield rows, columns, *bounds(host, points, block(host, b, columns, centre))


def _runs(ids: NDArray[np.intp], size: int) -> Iterator[NDArray[np.intp]]:
    return (ids[start : start + size] for start in range(0, len(ids), size))


def squared_radii(backend: Backend, rows: Array, host: NDArray[Any], k: int) -> NDArray[np.float64]:
    """Each row's distance to its kth nearest neighbour. `host` holds `rows` too."""
    # The nearest is the point itself.
    count = min(k + 1 + _SPARE_NEIGHBOURS, len(rows))
    ids, lowest = _likely_neighbours(backend, rows, count)
    distances = exact(host, np.arange(len(rows)).repeat(count), host, ids.ravel())
    radii = np.sort(distances.reshape(-1, count), axis=1)[:, k]
    # No other point is nearer than the last candidate's lower bound.
    (unsure,) = np.nonzero(radii > np.maximum(lowest[:, -1], 0))
    if len(unsure) and count < len(rows):
        radii[unsure] = _radii_on_host(host, unsure, k)[unsure]
    return radii


def _likely_neighbours(backend: Backend, rows: Array, count: int) -> list[NDArray[Any]]:
    centre, parts = _pairs.mean_row(backend, rows), _pairs.split(np.arange(len(rows)))
    blocks = [block(backend, rows, ids, centre) for ids in parts]
    shape = (parts.shape[1], count)
    nobody = np.zeros(shape, np.intp), np.full(shape, math.inf, f"f{rows.dtype.itemsize}")
    found = [_Neighbours(*[backend.adopt("neighbours", x, rows) for x in nobody])] * len(blocks)
    # Distances are symmetric, so a tile above the diagonal serves its rows and its columns.
    for i, a in enumerate(blocks):
        found[i], _ = _visit(backend, a, a, found[i], None)
        for j in range(i + 1, len(blocks)):
            found[i], found[j] = _visit(backend, a, blocks[j], found[i], found[j])
    return [join(backend, list(field), len(rows)) for field in zip(*found, strict=True)]


def join(backend: Backend, parts: list[Array], count: int) -> NDArray[Any]:
    """Per-block results as one host array, without the padding."""
    return backend.to_numpy(backend.xp.concat(parts))[:count]


@formula()
def _visit(
    backend: Backend, a: Points, b: Points, of_a: _Neighbours, of_b: _Neighbours | None
) -> tuple[_Neighbours, Any]:
    tile = lower_bounds(backend, a, b)
    of_a = _keep_nearest(backend, of_a, tile, b.ids)
    return of_a, None if of_b is None else _keep_nearest(backend, of_b, tile.T, a.ids)


def _keep_nearest(backend: Backend, known: _Neighbours, tile: Array, ids: Array) -> _Neighbours:
    xp, (size, count) = backend.xp, known.ids.shape
    # Ranking costs far more than a minimum. So rank groups of columns by their minima, and then
    # only the members of the best groups, which hold the best columns.
    members = _pairs.BLOCK_MULTIPLE
    groups = tile.shape[1] // members
    minima = xp.min(xp.reshape(tile, (size, members, groups)), axis=1)
    best = backend.top_indices(-minima, min(count, groups))
    offsets = xp.arange(members, device=backend.device(tile)) * groups
    columns = xp.reshape(best[:, :, None] + offsets, (size, -1))
    new_ids = xp.reshape(backend.take_rows(ids, xp.reshape(columns, (-1,))), columns.shape)
    all_ids = xp.concat([known.ids, new_ids], axis=1)
    all_bounds = xp.concat([known.bounds, backend.take_along(tile, columns)], axis=1)
    kept = backend.top_indices(-all_bounds, count)
    return _Neighbours(backend.take_along(all_ids, kept), backend.take_along(all_bounds, kept))


def _radii_on_host(host: NDArray[Any], ids: NDArray[np.intp], k: int) -> NDArray[np.float64]:
    nearest = np.full((len(host), k + 1), math.inf)
    for rows, columns, lower, upper in host_tiles(host, ids, host, _first_copies(host, k + 1)):
        reach = np.partition(np.hstack([nearest[rows], upper]), k)[:, k, None]
        i, j = np.nonzero(lower <= reach)
        distances = np.full_like(lower, math.inf)
        distances[i, j] = exact(host, rows[i], host, columns[j])
        nearest[rows] = np.partition(np.hstack([nearest[rows], distances]), k)[:, : k + 1]
    return nearest[:, k]


def _first_copies(host: NDArray[Any], most: int) -> NDArray[np.intp]:
    """The rows' numbers, with `most` of any that repeats: a collapsed generator makes thousands."""
    from xxhash import xxh3_128_intdigest

    seen: collections.Counter[int] = collections.Counter()
    kept = []
    for number, row in enumerate(host):
        digest = xxh3_128_intdigest(row.tobytes())
        seen[digest] += 1
        if seen[digest] <= most:
            kept.append(number)
    return np.array(kept)
