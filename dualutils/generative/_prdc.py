"""Precision, recall, density and coverage, a tile of pairs at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative import _distances, _pairs
from dualutils.generative._distances import Points
from dualutils.generative._networks._vision import full_precision


class PRDC(NamedTuple):
    """The result of `prdc`. Precision and density measure fidelity, the other two diversity.

    Attributes:
        precision: The share of fake points that lie in some real point's ball.
        recall: The share of real points that lie in some fake point's ball.
        density: The mean number of real balls that a fake point lies in, over k. It can pass 1.
        coverage: The share of real points whose ball holds a fake point.
    """

    precision: float
    recall: float
    density: float
    coverage: float


class _Balls(NamedTuple):
    """A whole set on the host."""

    rows: NDArray[Any]
    radii: NDArray[np.float64]  # Squared.


class _Counts(NamedTuple):
    """For each real point, what the distances' upper and lower bounds say."""

    surely_holds: Array  # How many fake points its ball holds.
    maybe_holds: Array
    surely_recalled: Array  # Whether it lies in a fake point's ball.
    maybe_recalled: Array


def prdc(real: Array, fake: Array, k: int = 5) -> PRDC:
    """Precision, recall, density and coverage of `fake` against `real`.

    Each point has an open ball that reaches to its kth nearest neighbour in its own set. The work
    is done on the features' device, and the counts are those of exact float64 distances.

    Args:
        real: `(N, dim)` features, more than `k`.
        fake: `(M, dim)` features, more than `k`.
        k: The neighbour that sets a ball's radius.

    Returns:
        The four scores.

    Raises:
        ValueError: If a set is too small or not finite, or the two differ in `dim`.

    Examples:
        >>> prdc([[0.0], [1.0], [2.0], [3.0]], [[0.4], [0.6]], k=1)
        PRDC(precision=1.0, recall=0.0, density=2.0, coverage=0.5)
    """
    k = validation.integer("k", k)
    backend, real, fake = _pairs.read_sets(real, fake, at_least=k + 1)
    with full_precision(real):
        real_balls, fake_balls = _balls(backend, real, k), _balls(backend, fake, k)
        counts, precise = _count(backend, real, real_balls.radii, fake, fake_balls.radii)
    holds, recalled = _recount_on_host(counts, precise, real_balls, fake_balls)
    scores = precise.mean(), recalled.mean(), holds.sum() / (k * len(fake)), (holds > 0).mean()
    return PRDC(*map(float, scores))


def _balls(backend: Backend, rows: Array, k: int) -> _Balls:
    host = backend.to_numpy(rows)
    return _Balls(host, _distances.squared_radii(backend, rows, host, k))


def _count(
    backend: Backend,
    real: Array,
    real_radii: NDArray[np.float64],
    fake: Array,
    fake_radii: NDArray[np.float64],
) -> tuple[_Counts, NDArray[np.bool_]]:
    """The counts, and which fake points are surely in a real ball, on the host."""
    centre = _pairs.mean_row(backend, real)

    def block(rows: Array, radii: NDArray[Any], ids: NDArray[np.intp]) -> tuple[Points, Array]:
        # A lower bound can be negative, but nothing lies in an open ball of radius 0.
        limits = np.where(radii[ids] > 0, radii[ids], -math.inf).astype(f"f{rows.dtype.itemsize}")
        return _distances.block(backend, rows, ids, centre), backend.adopt("radii", limits, rows)

    columns = [block(fake, fake_radii, ids) for ids in _pairs.split(np.arange(len(fake)))]
    precise = [backend.adopt("flags", np.zeros(len(columns[0][1]), bool), fake)] * len(columns)
    found = []
    for ids in _pairs.split(np.arange(len(real))):
        rows = block(real, real_radii, ids)
        zeros = [np.zeros(len(ids), dtype) for dtype in (np.int64, np.int64, bool, bool)]
        counts = _Counts(*[backend.adopt("counts", x, real) for x in zeros])
        for j, column in enumerate(columns):
            counts, precise[j] = _count_tile(backend, counts, precise[j], *rows, *column)
        found.append(counts)
    fields = [_distances.join(backend, list(x), len(real)) for x in zip(*found, strict=True)]
    return _Counts(*fields), _distances.join(backend, precise, len(fake)).copy()


@formula()
def _count_tile(
    backend: Backend,
    counts: _Counts,
    precise: Array,
    real: Points,
    real_radii: Array,
    fake: Points,
    fake_radii: Array,
) -> tuple[_Counts, Array]:
    xp = backend.xp
    lower, upper = _distances.bounds(backend, real, fake)
    inside = upper < real_radii[:, None]
    counts = _Counts(
        counts.surely_holds + xp.count_nonzero(inside, axis=1),
        counts.maybe_holds + xp.count_nonzero(lower < real_radii[:, None], axis=1),
        counts.surely_recalled | xp.any(upper < fake_radii, axis=1),
        counts.maybe_recalled | xp.any(lower < fake_radii, axis=1),
    )
    return counts, precise | xp.any(inside, axis=0)


def _recount_on_host(
    counts: _Counts, precise: NDArray[np.bool_], real: _Balls, fake: _Balls
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The true `holds` and `recalled`, with the rows redone whose bounds disagree.

    Completes `precise` in place.
    """
    holds, recalled = counts.surely_holds.astype(np.int64), counts.surely_recalled.copy()
    (unsure,) = np.nonzero((holds != counts.maybe_holds) | (recalled != counts.maybe_recalled))
    holds[unsure] = 0
    tiles = _distances.host_tiles(real.rows, unsure, fake.rows, np.arange(len(fake.rows)))
    for rows, columns, lower, upper in tiles:
        radii = np.stack(np.broadcast_arrays(real.radii[rows, None], fake.radii[columns]))
        i, j = np.nonzero(((np.maximum(lower, 0) < radii) & (radii <= upper)).any(axis=0))
        upper[i, j] = _distances.exact(real.rows, rows[i], fake.rows, columns[j])
        in_real_ball, in_fake_ball = upper < radii
        holds[rows] += in_real_ball.sum(axis=1)
        precise[columns] |= in_real_ball.any(axis=0)
        recalled[rows] |= in_fake_ball.any(axis=1)
    return holds, recalled
