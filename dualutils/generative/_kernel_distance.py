"""The kernel distance (KID), a tile of pairs at a time."""

from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from dualutils._core import validation
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative import _pairs
from dualutils.generative._networks._vision import full_precision


class KernelDistance(NamedTuple):
    """The result of `kernel_distance`.

    Attributes:
        mean: The KID: the mean of the subsets' estimates. It can be negative.
        std: Their standard deviation, over n. It is 0 if all rows were used at once.
    """

    mean: float
    std: float


class _Block(NamedTuple):
    rows: Array  # Less the centre.
    along: Array  # Each of those rows' dot product with the centre, over dim.


class _Subset(NamedTuple):
    blocks: list[_Block]
    size: int


def kernel_distance(
    real: Array, fake: Array, *, subsets: int = 100, subset_size: int | None = 1000, seed: int = 0
) -> KernelDistance:
    """KID: the unbiased squared MMD between two sets, with the kernel `(x·y/dim + 1)³`.

    It runs on the features' device, and float32 stays accurate however large their mean is.

    Args:
        real: `(N, dim)` features, at least 2.
        fake: `(M, dim)` features, at least 2.
        subsets: How many estimates to average.
        subset_size: The rows drawn from each set for an estimate, or all of a smaller set.
            None makes one estimate from all rows.
        seed: Chooses the draws, which are the same on every backend.

    Returns:
        The mean of the estimates and their standard deviation.

    Raises:
        ValueError: If a set is too small or not finite, or the two differ in `dim`.

    Examples:
        >>> kernel_distance([[0.0], [0.0]], [[1.0], [1.0]])
        KernelDistance(mean=7.0, std=0.0)
    """
    subsets = validation.integer("subsets", subsets)
    if subset_size is not None:
        subset_size = validation.integer("subset_size", subset_size, 2)
    random = np.random.RandomState(validation.integer("seed", seed, 0))
    backend, real, fake = _pairs.read_sets(real, fake, at_least=2)
    if subset_size is None or subset_size >= max(len(real), len(fake)):
        subsets, subset_size = 1, None
    centre = _pairs.mean_row(backend, real)

    def draw(rows: Array) -> _Subset:
        ids = random.permutation(len(rows))[:subset_size] if subset_size else np.arange(len(rows))
        parts = [backend.adopt("ids", part, rows) for part in _pairs.split(ids)]
        return _Subset([_block(backend, rows, part, centre) for part in parts], len(ids))

    with full_precision(real):
        estimates = [_squared_mmd(backend, draw(real), draw(fake), centre) for _ in range(subsets)]
    return KernelDistance(float(np.mean(estimates)), float(np.std(estimates)))


def _squared_mmd(backend: Backend, x: _Subset, y: _Subset, centre: Array) -> float:
    totals = []
    # The kernel is symmetric, so within a set only the tiles on and above the diagonal are made.
    within_x, within_y = (combinations_with_replacement(z.blocks, 2) for z in (x, y))
    for tiles in (within_x, within_y, product(x.blocks, y.blocks)):
        sums = (_kernel_sums(backend, a, b, centre, diagonal=a is b) for a, b in tiles)
        totals.append(sum(sums, start=next(sums)))
    xx, yy, xy = (float(backend.to_numpy(total).sum(dtype=np.float64)) for total in totals)
    n, m = x.size, y.size
    return 2 * (xx / (n * (n - 1)) + yy / (m * (m - 1)) - xy / (n * m))


@formula()
def _block(backend: Backend, rows: Array, ids: Array, centre: Array) -> _Block:
    centred = _pairs.centred_block(backend, rows, ids, centre)
    return _Block(centred, backend.matmul(centred, centre) / centre.shape[0])


@formula()
def _kernel_sums(backend: Backend, a: _Block, b: _Block, centre: Array, *, diagonal: bool) -> Array:
    """Row sums of `k(x, y) - k(x, c) - k(c, y) + k(c, c)`, with each distinct pair counted once.

    The terms with the centre `c` cancel in the MMD. They are also nearly all of the kernel, so
    taking them out by algebra saves the digits that the cancellation would cost.
    """
    xp, dim = backend.xp, centre.shape[0]
    # x·y/dim + 1 = base + p + q + g.
    base, p, q = xp.sum(centre * centre) / dim + 1, a.along[:, None], b.along
    g = backend.matmul(a.rows, b.rows.T) / dim
    s = (base + p) + q
    kernel = g * (3 * s * (s + g) + g * g) + (3 * p) * q * (base + s)
    if not diagonal:
        return xp.sum(kernel, axis=1)
    ids = xp.arange(q.shape[0], device=backend.device(q))
    return xp.sum(xp.where(ids[:, None] < ids, kernel, 0.0), axis=1)
