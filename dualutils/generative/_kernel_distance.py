"""The kernel distance (KID), a block of rows at a time."""

from typing import NamedTuple

import numpy as np

from dualutils._core import validation
from dualutils._core.dispatch import formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative import _pairs


class KernelDistance(NamedTuple):
    """The mean of the subsets' estimates, and their standard deviation over n."""

    mean: float
    std: float


def kernel_distance(
    real: Array, fake: Array, *, subsets: int = 100, subset_size: int | None = 1000, seed: int = 0
) -> KernelDistance:
    """KID: the unbiased squared MMD between two `(N, dim)` sets, with kernel `(x·y/dim + 1)³`.

    It is estimated on `subsets` draws of `subset_size` rows from each set (all of a smaller one),
    the same on every backend. `subset_size=None` uses all rows, once. It can be negative.

    >>> kernel_distance([[0.0], [0.0]], [[1.0], [1.0]])
    KernelDistance(mean=7.0, std=0.0)
    """
    subsets = validation.integer("subsets", subsets)
    if subset_size is not None:
        subset_size = validation.integer("subset_size", subset_size, 2)
    random = np.random.RandomState(validation.integer("seed", seed, 0))
    backend, real, fake = _pairs.read_sets(real, fake, at_least=2)
    if subset_size is None or subset_size >= max(len(real), len(fake)):
        return KernelDistance(_squared_mmd(backend, real, fake), 0.0)

    def draw(rows: Array) -> Array:
        ids = backend.adopt("ids", random.permutation(len(rows))[:subset_size], rows)
        return _take(backend, rows, ids)

    estimates = [_squared_mmd(backend, draw(real), draw(fake)) for _ in range(subsets)]
    return KernelDistance(float(np.mean(estimates)), float(np.std(estimates)))


def _squared_mmd(backend: Backend, x: Array, y: Array) -> float:
    def mean_kernel(a: Array, b: Array, *, distinct: bool) -> float:
        total = 0.0
        for ids in _pairs.blocks(len(a)):
            sums = _kernel_sums(backend, a, backend.adopt("ids", ids, a), b, skip_self=distinct)
            total += float(backend.to_numpy(sums).sum(dtype=np.float64))
        return total / (len(a) * (len(b) - distinct))

    within = mean_kernel(x, x, distinct=True) + mean_kernel(y, y, distinct=True)
    return within - 2 * mean_kernel(x, y, distinct=False)


@formula()
def _kernel_sums(backend: Backend, a: Array, ids: Array, b: Array, *, skip_self: bool) -> Array:
    xp = backend.xp
    t = backend.matmul(backend.take_rows(a, ids), b.T) / b.shape[1]
    # (t + 1)³ less its constant 1, which cancels in the MMD and would only cost digits.
    kernel = t * (3 + t * (3 + t))
    if skip_self:
        columns = xp.arange(b.shape[0], device=backend.device(b))
        kernel = xp.where(ids[:, None] == columns, 0.0, kernel)
    return xp.sum(kernel, axis=1)


@formula()
def _take(backend: Backend, rows: Array, ids: Array) -> Array:
    return backend.take_rows(rows, ids)
