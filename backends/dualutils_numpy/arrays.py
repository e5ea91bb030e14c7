"""Conversion and dtypes. The other backends read host data through `adopt` too."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


def adopt(name: str, value: Any, like: Any = None, *, narrow: bool = False) -> NDArray[Any]:
    # NumPy has no reason to give up float64, so `narrow` is for the other backends.
    if type(value) is not np.ndarray and hasattr(value, "filled") and np.ma.is_masked(value):
        raise TypeError(f"{name} is a masked array; pass its data, and its valid rows as mask=")
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if kind(array) == "other":
        raise TypeError(
            f"{name} must hold numbers, got {type(value).__name__} with dtype {array.dtype}"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_dlpack(x: Any) -> None:
    # The other backends' `adopt` shares host memory where they can.
    return None


def to_numpy(x: Any) -> NDArray[Any]:
    return np.asarray(x)


def peek(x: Any) -> NDArray[Any] | None:
    return adopt("the argument", x)


def device(x: Any) -> None:
    return None


def can_follow(x: Any, like: Any) -> bool:
    return False


def move(x: Any, like: Any) -> Any:
    return x


def kind(x: Any) -> Literal["bool", "int", "float", "complex", "other"]:
    code, name = x.dtype.kind, x.dtype.type.__name__
    if code == "f" or name.startswith(("bfloat", "float")):
        return "float"
    if code in "iu":
        return "int"
    if code == "c":
        return "complex"
    return "bool" if code == "b" else "other"


def find_dtype(name: str) -> np.dtype[Any] | None:
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        return None
    return None if kind(np.empty(0, dtype)) == "other" else dtype


def widen(x: Any) -> Any:
    return x if x.dtype.kind in "fc" and x.dtype.itemsize >= 4 else x.astype(np.float32)


def as_index(x: Any) -> Any:
    return x.astype(np.int64, copy=False)


def copy(x: Any) -> NDArray[Any]:
    return np.array(x)


def matmul(a: Any, b: Any) -> Any:
    return a @ b


def writable(x: Any) -> Any:
    return x if x.flags.writeable else np.array(x)
