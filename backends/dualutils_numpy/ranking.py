"""Ordering the entries of a row; `dualutils._core.protocol.ranking` has the hooks."""

from typing import Any

import numpy as np

from dualutils_numpy.arrays import kind, widen
from dualutils_numpy.rows import take_along

__all__ = ["top_indices"]


def top_indices(x: Any, k: int) -> Any:
    if k == 1 and not (x != x).any():
        return np.argmax(widen(x) if kind(x) == "float" else x, axis=-1, keepdims=True)
    # An ascending sort puts NaN last. `~` reverses integers without overflowing.
    reversed_order = -widen(x) if kind(x) == "float" else ~x
    if not 0 < 4 * k < x.shape[-1]:
        order = np.argsort(reversed_order, axis=-1, kind="stable")
        return order if k >= x.shape[-1] else order[..., :k].copy()
    # A partition is right wherever the leaders are distinct numbers; sort only the other rows.
    leaders = np.argpartition(reversed_order, k, axis=-1)[..., : k + 1]
    leaders = take_along(leaders, np.argsort(take_along(reversed_order, leaders), axis=-1))
    values = take_along(reversed_order, leaders)
    unsettled = ~(values[..., :-1] < values[..., 1:]).all(axis=-1)
    leaders[unsettled] = np.argsort(reversed_order[unsettled], axis=-1, kind="stable")[..., : k + 1]
    return leaders[..., :k]
