"""Counts that stay exact far past 2**31 with only int32, which is all JAX has by default."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core.backends import backend_of
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

# Two low digits, and their carry, must fit an int32.
_LOW_BITS = 30
LOW_MASK = (1 << _LOW_BITS) - 1


def zeros(*shape: int) -> NDArray[np.int32]:
    """A tally of `shape`. Its extra first axis holds the high digit, then the low one."""
    return np.zeros((2, *shape), np.int32)


def add(backend: Backend, tally: Array, counts: Array, *, few: bool = False) -> Array:
    """Add one batch's counts, an integer array. They are `few` if none is above `LOW_MASK`."""
    xp = backend.xp
    if few or counts.dtype == xp.int64:
        # With room for the carry, this takes a third fewer operations.
        low = counts + tally[1]
        digits = xp.stack([(low >> _LOW_BITS) + tally[0], low & LOW_MASK])
        return xp.astype(digits, xp.int32, copy=False)
    digits = xp.stack([counts >> _LOW_BITS, counts & LOW_MASK])
    return merge(backend, tally, xp.astype(digits, xp.int32))


def merge(backend: Backend, a: Array, b: Array) -> Array:
    total = a + b
    return backend.xp.stack([total[0] + (total[1] >> _LOW_BITS), total[1] & LOW_MASK])


def approximate(backend: Backend, tally: Array) -> Array:
    """The counts in float32, for use inside a step."""
    digits = backend.widen(tally)
    return digits[0] * float(1 << _LOW_BITS) + digits[1]


def read_array(tally: Array) -> Any:
    """The exact counts, as NumPy int64. Waits for the device."""
    high, low = backend_of(tally).to_numpy(tally).astype(np.int64)
    return (high << _LOW_BITS) + low


def read(tally: Array) -> Any:
    """The exact counts, as a Python int or lists of them. Waits for the device."""
    return read_array(tally).tolist()
