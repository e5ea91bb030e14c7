"""NumPy arrays to and from a checkpoint. See `dualutils._core.storage.Storage`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils_numpy import arrays


def describe(x: Any) -> tuple[np.dtype[Any], tuple[int, ...], None]:
    if hasattr(x, "mask") and np.ma.is_masked(x):
        raise TypeError("a masked array's data and mask must be saved as two arrays")
    array = np.asarray(x)
    return array.dtype, array.shape, None


def is_readable(x: Any) -> bool:
    return True


def is_local(x: Any) -> bool:
    return True


def fetch(x: Any) -> NDArray[Any]:
    return np.asarray(x)


def fetch_is_view(x: Any) -> bool:
    return True


def wrap_on_host(values: NDArray[Any], key_impl: str | None) -> NDArray[Any]:
    return values


def place(values: NDArray[Any], like: Any) -> Any:
    return values[()] if isinstance(like, np.generic) else values


def spell_constant(value: Any) -> tuple[str, str] | None:
    if isinstance(value, np.dtype) and arrays.find_dtype(value.name) is not None:
        return "dtype", value.name
    return None


def find_constant(kind: str, text: str) -> Any:
    return arrays.find_dtype(text) if kind == "dtype" else None
