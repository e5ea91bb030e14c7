"""What the scores over all pairs of two feature sets share: checks, and blocks of rows."""

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.dispatch import dispatch
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative._statistics import require_same_dim

_BLOCK_ROWS = 256


def read_sets(real: Array, fake: Array, at_least: int) -> tuple[Backend, Array, Array]:
    backend, (real, fake) = dispatch(real=real, fake=fake)
    for name, rows in [("real", real), ("fake", fake)]:
        validation.require_real(backend, name, rows)
        if rows.ndim != 2 or rows.shape[0] < at_least or rows.shape[1] == 0:
            raise ValueError(
                f"{name} must have shape (samples, features) with at least {at_least} samples, "
                f"got {tuple(rows.shape)}"
            )
        if not backend.xp.all(backend.xp.isfinite(rows)):
            raise ValueError(f"{name} must be finite, got NaN or infinite features")
    require_same_dim("real", real.shape[1], "fake", fake.shape[1])
    real, fake = (backend.widen(backend.stop_gradient(rows)) for rows in (real, fake))
    dtype = backend.xp.result_type(real, fake)
    real, fake = (backend.xp.astype(rows, dtype, copy=False) for rows in (real, fake))
    return backend, real, fake


def blocks(count: int) -> list[NDArray[np.intp]]:
    """The row numbers of each block."""
    return np.split(np.arange(count), range(_BLOCK_ROWS, count, _BLOCK_ROWS))
