"""Precision, recall, density and coverage, a block of rows at a time.

A matrix product gives distances quickly, but rounded. The few comparisons that rounding could
decide are made again on the host, in float64, so every backend counts the same pairs.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative import _pairs

# Distances were seen to be off by up to 5 of these units: eps times the sum of the squared norms.
_DOUBT = 32
_SPARE_NEIGHBOURS = 2


class PRDC(NamedTuple):
    """Precision and density measure fidelity; recall and coverage measure diversity."""

    precision: float
    recall: float
    density: float
    coverage: float


class _Points(NamedTuple):
    """Centred rows and their squared norms. Small norms keep the product's distances accurate."""

    rows: Array
    norms: Array


def prdc(real: Array, fake: Array, k: int = 5) -> PRDC:
    """Precision, recall, density and coverage of `fake` against `real`, both `(N, dim)`.

    Each point has an open ball that reaches to its kth nearest neighbour in its own set.

    >>> prdc([[0.0], [1.0], [2.0], [3.0]], [[0.4], [0.6]], k=1)
    PRDC(precision=1.0, recall=0.0, density=2.0, coverage=0.5)
    """
    k = validation.integer("k", k)
    backend, real, fake = _pairs.read_sets(real, fake, at_least=k + 1)
    host_real, host_fake = backend.to_numpy(real), backend.to_numpy(fake)
    real_radii, fake_radii = _squared_radii(backend, real, k), _squared_radii(backend, fake, k)
    points = _centre(backend, real, real), _centre(backend, fake, real)

    def inside(ids: NDArray[np.intp], measured: Any, radii: NDArray[np.float64]) -> NDArray[Any]:
        limits = backend.adopt("radii", radii.astype(host_real.dtype), real)
        sure, doubtful = (backend.to_numpy(x) for x in _screen(backend, measured, limits))
        i, j = np.nonzero(doubtful)
        settled = sure.copy()
        exact = _exact_distances(host_real, ids[i], host_fake, j)
        settled[i, j] = exact < np.broadcast_to(radii, sure.shape)[i, j]
        return settled

    balls_around_fake, recalled, covered = np.zeros(len(fake), np.int64), 0, 0
    for ids in _pairs.blocks(len(real)):
        measured = _distances(backend, points[0], backend.adopt("ids", ids, real), points[1])
        in_real_ball = inside(ids, measured, real_radii[ids, None])
        balls_around_fake += in_real_ball.sum(axis=0)
        covered += int(in_real_ball.any(axis=1).sum())
        recalled += int(inside(ids, measured, fake_radii).any(axis=1).sum())
    precision, density = (balls_around_fake > 0).mean(), balls_around_fake.mean() / k
    return PRDC(float(precision), recalled / len(real), float(density), covered / len(real))


def _squared_radii(backend: Backend, rows: Array, k: int) -> NDArray[np.float64]:
    points, host = _centre(backend, rows, rows), backend.to_numpy(rows)
    # The nearest is the point itself.
    count, radii = min(k + 1 + _SPARE_NEIGHBOURS, len(rows)), []
    for ids in _pairs.blocks(len(rows)):
        nearest = _nearest(backend, points, backend.adopt("ids", ids, rows), count=count)
        exact = _exact_distances(host, ids.repeat(count), host, backend.to_numpy(nearest).ravel())
        radii.append(np.sort(exact.reshape(-1, count), axis=1)[:, k])
    return np.concatenate(radii)


def _exact_distances(
    a: NDArray[Any], i: NDArray[Any], b: NDArray[Any], j: NDArray[Any]
) -> NDArray[np.float64]:
    """Squared, between `a[i]` and `b[j]`."""
    parts = [np.square(a[i[n]].astype(np.float64) - b[j[n]]).sum(1) for n in _pairs.blocks(len(i))]
    return np.concatenate(parts)


@formula()
def _centre(backend: Backend, rows: Array, around: Array) -> _Points:
    rows = rows - backend.xp.mean(around, axis=0)
    return _Points(rows, backend.xp.sum(rows * rows, axis=1))


@formula()
def _distances(backend: Backend, a: _Points, ids: Array, b: _Points) -> tuple[Array, Array]:
    """Squared, from some rows of `a` to all of `b`, and how far rounding may have moved them."""
    norms = backend.take_rows(a.norms, ids)[:, None] + b.norms
    distances = norms - backend.matmul(2 * backend.take_rows(a.rows, ids), b.rows.T)
    return distances, norms * (_DOUBT * float(backend.xp.finfo(norms.dtype).eps))


@formula()
def _nearest(backend: Backend, points: _Points, ids: Array, *, count: int) -> Array:
    return backend.top_indices(-_distances(backend, points, ids, points)[0], count)


@formula()
def _screen(backend: Backend, measured: tuple[Array, Array], radii: Array) -> tuple[Array, Array]:
    """Which pairs are surely inside, and which are too close to call."""
    distances, doubt = measured
    excess = distances - radii
    return excess < -doubt, (backend.xp.abs(excess) <= doubt) & (radii > 0)
