"""How a file names dtypes: NumPy's way in the tree, and safetensors' way in its table."""

import functools
import json
import re
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

_SAFETENSORS = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
}
# Other writers use these too. Format 1 stores them as bytes.
_READ_ONLY = {
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "complex64": ("C64", 8),
}
ITEM_SIZES = dict((_SAFETENSORS | _READ_ONLY).values())
_NUMPY_NAMES = {code: name for name, (code, _) in (_SAFETENSORS | _READ_ONLY).items()}


def from_safetensors(code: str) -> np.dtype[Any]:
    """`F4` is read with a byte for each value. An unknown code has no values to read."""
    return parse(_NUMPY_NAMES.get(code, "float4_e2m1fn" if code == "F4" else "uint8"))


def as_tensor(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The safetensors dtype and shape. Other dtypes become bytes along a new last axis."""
    known = _SAFETENSORS.get(dtype.name)
    return (known[0], shape) if known else ("U8", (*shape, dtype.itemsize))


def little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative and np.little_endian else dtype.newbyteorder("<")


@functools.lru_cache
def spell(dtype: np.dtype[Any]) -> str:
    """Raises `TypeError` unless `parse` would give the dtype back."""
    try:
        if dtype.names is not None:
            text = json.dumps(dtype_to_descr(dtype))
        else:
            text = dtype.str if issubclass(dtype.type, np.flexible) else dtype.name
        if little_endian(parse(text)) == dtype:
            return text
    except (TypeError, ValueError):
        pass
    raise TypeError(f"values of dtype {dtype} are not plain bytes, and would need pickle")


@functools.lru_cache
def parse(text: str) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    if text.startswith("[["):
        dtype = descr_to_dtype(json.loads(text))
    elif re.fullmatch(r"bool|[a-z]+\d\w*(\[\w+\])?|(date|time)\w+|[<|][SUV]\d+", text):
        dtype = np.dtype(getattr(ml_dtypes, text, text))
    else:
        raise ValueError(f"unknown dtype {text!r}")
    # A file's bytes must never be taken for pointers.
    if dtype.hasobject or dtype.itemsize == 0 or dtype.shape:
        raise ValueError(f"unusable dtype {text!r}")
    return little_endian(dtype)
