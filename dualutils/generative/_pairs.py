"""What the scores over all pairs of two feature sets share: checks, and blocks of rows.

A pair of blocks makes one tile of the matrix of all pairs, and only one tile exists at a time.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.backends import load_backend
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative._statistics import require_same_dim

BLOCK_ROWS = 1024  # Enough for a matrix product's full speed, and a tile still fits the cache.
BLOCK_MULTIPLE = 8
PADDING = -1

# Outside this range of magnitudes, float32 cannot hold the features' squares or sixth powers.
_FLOAT32_SAFE = (1e-9, 1e5)


def read_sets(real: Array, fake: Array, at_least: int) -> tuple[Backend, Array, Array]:
    """Two checked sets, in one dtype that is wide enough for them."""
    backend, (real, fake) = dispatch(real=real, fake=fake)
    real, real_size = _read_set(backend, "real", real, at_least)
    fake, fake_size = _read_set(backend, "fake", fake, at_least)
    require_same_dim("real", real.shape[1], "fake", fake.shape[1])
    dtype, (low, high) = backend.xp.result_type(real, fake), _FLOAT32_SAFE
    if any(size and not low <= size <= high for size in (real_size, fake_size)):
        real, fake = backend.to_numpy(real), backend.to_numpy(fake)
        backend, dtype = load_backend("numpy"), np.float64
    real, fake = (backend.xp.astype(rows, dtype, copy=False) for rows in (real, fake))
    return backend, real, fake


def _read_set(backend: Backend, name: str, rows: Array, at_least: int) -> tuple[Array, float]:
    """The rows as floats, and their largest magnitude."""
    validation.require_real(backend, name, rows)
    if rows.ndim != 2 or rows.shape[0] < at_least or rows.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (samples, features) with at least {at_least} samples, "
            f"got {tuple(rows.shape)}"
        )
    rows = backend.widen(backend.stop_gradient(rows))
    largest = float(_largest_magnitude(backend, rows))
    if not math.isfinite(largest):
        raise ValueError(f"{name} must be finite, got NaN or infinite features")
    return rows, largest


@formula()
def _largest_magnitude(backend: Backend, rows: Array) -> Array:
    xp = backend.xp
    # XLA's max and min may skip a NaN.
    return xp.where(xp.any(xp.isnan(rows)), math.nan, xp.maximum(xp.max(rows), -xp.min(rows)))


def split(ids: NDArray[np.intp]) -> NDArray[np.intp]:
    """Row numbers as `(blocks, size)`. `PADDING` fills the end, so that JAX compiles one shape."""
    blocks = math.ceil(len(ids) / BLOCK_ROWS)
    size = math.ceil(len(ids) / (blocks * BLOCK_MULTIPLE)) * BLOCK_MULTIPLE
    return np.pad(ids, (0, blocks * size - len(ids)), constant_values=PADDING).reshape(blocks, size)


@formula()
def mean_row(backend: Backend, rows: Array) -> Array:
    return backend.xp.mean(rows, axis=0)


def centred_block(backend: Backend, rows: Array, ids: Array, centre: Array) -> Array:
    """`rows[ids] - centre`, with zeros for padding. Small values keep products accurate."""
    valid = ids != PADDING
    return (backend.take_rows(rows, ids * valid) - centre) * valid[:, None]
