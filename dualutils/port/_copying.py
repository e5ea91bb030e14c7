"""Copying a large array into another layout at close to the speed of memory."""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dualutils.port._views import Values

_SMALL = 2**18
_STRIP = 128
_THREADS = min(os.cpu_count() or 1, 4)


def copy(target: Values, source: Values) -> None:
    """`target[...] = source`, where either may be transposed."""
    if target.size < _SMALL:
        target[...] = source
        return
    order = np.argsort(-np.abs(source.strides)).tolist()
    inner = int(np.argmin(np.abs(target.strides)))
    is_transpose = inner != order[-1]
    if is_transpose:
        order.insert(0, order.pop(order.index(inner)))
    target, source = target.transpose(order), source.transpose(order)
    share = -(-len(target) // _THREADS)
    parts = [slice(start, start + share) for start in range(0, len(target), share)]
    function = _copy_in_strips if is_transpose else functools.partial(np.copyto, casting="unsafe")
    with ThreadPoolExecutor(_THREADS) as pool:  # NumPy releases the GIL while it copies.
        list(pool.map(lambda part: function(target[part], source[part]), parts))


def _copy_in_strips(target: Values, source: Values) -> None:
    """Rows whose length is a power of two compete for the same cache lines; padded ones do not."""
    length = math.prod(source.shape[1:])
    rows = np.empty((min(_STRIP, len(source)), length + 16), source.dtype)[:, :length]
    buffer = rows.reshape(-1, *source.shape[1:])
    for start in range(0, len(source), _STRIP):
        strip = source[start : start + _STRIP]
        buffer[: len(strip)] = strip
        target[start : start + _STRIP] = buffer[: len(strip)]
