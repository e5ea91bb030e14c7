"""Per-sample tables; `dualutils._core.protocol.tables` has the hooks."""

from typing import Any

import numpy as np

from dualutils_numpy.arrays import writable
from dualutils_numpy.rows import combine_rows

__all__ = ["descend_rows", "host_views", "max_rows", "outlive", "review_epoch"]


def host_views(values: list[Any]) -> None:
    return None


def outlive(rows: Any) -> Any:
    return rows


def review_epoch(tables: Any, numbers: Any) -> bool:
    return False


def max_rows(table: Any, ids: Any, rows: Any) -> Any:
    return combine_rows(np.maximum, table, ids, rows)


def descend_rows(
    tables: tuple[Any, Any],
    ids: Any,
    current: Any,
    gradient: Any,
    lr: Any,
    momentum: float,
    bounds: tuple[float, float] | None,
) -> tuple[Any, Any]:
    values, velocity = map(writable, tables)
    moves = np.isfinite(gradient)
    ids = ids[moves]
    velocity[ids] *= momentum
    np.add.at(velocity, ids, gradient[moves])
    new = current[moves] - lr * velocity[ids]
    values[ids] = new if bounds is None else new.clip(*bounds)
    return values, velocity
