"""Reading one number from any backend, without waiting for an accelerator."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dualutils._core import validation
from dualutils._core.backends import backend_of, is_array
from dualutils._core.probes import Reading, probes_for

Scalar = float | Reading

# Meters run outside compiled code, so a cache by type is safe here.
readers: dict[type, Callable[[Any], Scalar]] = {}


def start_reading(name: str, value: Any) -> Scalar:
    """`value` as a float, or as a `Reading` if its device has not computed it yet."""
    if type(value) not in readers:
        readers[type(value)] = _find_reader(name, value)
    try:
        return readers[type(value)](value)
    except (TypeError, ValueError, RuntimeError) as error:
        if np.prod(value.shape) != 1:
            raise ValueError(f"{name} must be a scalar, got shape {tuple(value.shape)}") from None
        if backend_of(value).kind(value) in ("complex", "other"):
            raise TypeError(f"{name} must be a real number, got dtype {value.dtype}") from None
        error.add_note(f"This happened while reading {name}.")
        raise


def start_reading_all(values: Mapping[str, Any]) -> dict[str, Scalar]:
    try:
        return {name: start_reading(name, value) for name, value in values.items()}
    except ValueError as error:
        if all(math.prod(getattr(x, "shape", ())) == 1 for x in values.values()):
            raise
        raise ValueError(f"{error}. {validation.KEEP_THE_SCALARS}") from None


def finish_reading(scalar: Scalar) -> float:
    return scalar if isinstance(scalar, float) else scalar.result()


def has_arrived(scalar: Scalar) -> bool:
    return isinstance(scalar, float) or scalar.ready()


def _find_reader(name: str, value: Any) -> Callable[[Any], Scalar]:
    if is_array(value):
        return probes_for(backend_of(value).name).read_scalar
    if isinstance(value, (int, float)):
        return float
    raise TypeError(f"{name} must be a number or a scalar array, got {type(value).__name__}")
