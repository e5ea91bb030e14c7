"""Moving a whole model's averages at once; `dualutils._core.protocol.averaging` has the hooks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils_numpy.arrays import kind, writable

__all__ = ["blend", "counter", "read_counter"]


def counter(value: Any) -> NDArray[np.int32]:
    return np.asarray(value, np.int32)


def read_counter(counter: Any, like: Any) -> int:
    return int(counter)


def _gap(average: Any, target: Any) -> Any:
    try:
        with np.errstate(invalid="raise"):  # Finds inf - inf with no pass of its own.
            return target - average
    except FloatingPointError:
        return np.where(np.isinf(average), 0, target - average)


@np.errstate(all="ignore")
def blend(
    averages: Sequence[Any], targets: Sequence[Any], weight: Any, due: Any, donate: bool
) -> list[Any]:
    results = [writable(average) if donate else np.array(average) for average in averages]
    if due:
        for average, target in zip(results, targets, strict=True):
            if weight != 1 and kind(average) in ("float", "complex"):
                average += float(weight) * _gap(average, target.astype(average.dtype, copy=False))
            else:
                average[...] = target
    return results
