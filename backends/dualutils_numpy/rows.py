"""Reading and writing by index; `dualutils._core.protocol.rows` has the hooks."""

from typing import Any

import numpy as np

from dualutils_numpy.arrays import writable

__all__ = [
    "add_product",
    "add_rows",
    "constant",
    "find_bins",
    "last_positions",
    "sum_rows",
    "take_along",
    "take_per_sample",
    "take_rows",
]

_FEW_COLUMNS = 4


def take_along(x: Any, ids: Any) -> Any:
    return np.take_along_axis(x, ids, axis=-1)


def take_rows(table: Any, ids: Any) -> Any:
    return np.take(table, ids, axis=0)


def add_rows(table: Any, ids: Any, rows: Any) -> Any:
    return combine_rows(np.add, table, ids, rows)


def combine_rows(operation: np.ufunc, table: Any, ids: Any, rows: Any) -> Any:
    table = writable(table)
    if table.ndim == 2 and table.shape[1] <= _FEW_COLUMNS:
        for column in range(table.shape[1]):  # `at` is several times faster on vectors.
            operation.at(table[:, column], ids, rows[:, column])
    else:
        operation.at(table, ids, rows)
    return table


def sum_rows(rows: Any, ids: Any, size: int) -> Any:
    return add_rows(np.zeros((size + 1, *rows.shape[1:]), rows.dtype), ids, rows)[:size]


def take_per_sample(x: Any, ids: Any) -> Any:
    return x[np.arange(x.shape[0])[:, None], ids]


def constant(values: tuple[float, ...], like: Any, copies: dict[Any, Any]) -> Any:
    if "numpy" not in copies:
        copies["numpy"] = np.asarray(values, np.float32)
    return copies["numpy"]


def find_bins(edges: Any, x: Any) -> Any:
    return np.searchsorted(edges, x, side="right")


def last_positions(ids: Any, size: int) -> Any:
    positions = np.zeros(size, ids.dtype)
    np.maximum.at(positions, ids, np.arange(ids.shape[0]))
    return positions


def add_product(total: Any, x: Any, y: Any) -> Any:
    return np.add(total, x * y, out=total if total.flags.writeable else None)
