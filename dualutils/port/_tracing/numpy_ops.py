"""NumPy versions of JAX's common primitives.

Matching reruns small parts of the Flax model many times, and JAX would compile each primitive for
each shape. Anything missing here runs in JAX, as does the final verification.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import special

from dualutils.port._views import Values

Params = Mapping[str, Any]

_SAME_NAME = ("abs", "add", "cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "square", "tanh")
_OPERATORS = ("eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(np, name) for name in _SAME_NAME},
    "and": np.bitwise_and,
    "erf": special.erf,
    "erfc": special.erfc,
    "logistic": special.expit,
    "max": np.maximum,
    "min": np.minimum,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "convert_element_type": lambda x: x,  # Every result is cast to its dtype anyway.
    "div": lambda x, y: np.true_divide(x, y),  # The cast truncates integers, as XLA does.
    "select_n": lambda which, *cases: np.choose(which.astype(np.intp), cases),
}


def _broadcast(params: Params, x: Values) -> Values:
    new = [i for i in range(len(params["shape"])) if i not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, new), params["shape"])


def _dot(params: Params, x: Values, y: Values) -> Values:
    (x_inner, y_inner), (x_batch, y_batch) = params["dimension_numbers"]
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_inner, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_inner, *y_batch)]

    def matrices(array: Values, *groups: Any) -> Values:
        sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(sizes)

    product = matrices(x, x_batch, x_free, x_inner) @ matrices(y, y_batch, y_inner, y_free)
    shape = [x.shape[axis] for axis in (*x_batch, *x_free)] + [y.shape[axis] for axis in y_free]
    return np.reshape(product, shape)


def slices(params: Params) -> tuple[slice, ...]:
    steps = params["strides"] or [1] * len(params["start_indices"])
    return tuple(map(slice, params["start_indices"], params["limit_indices"], steps))


_WITH_PARAMS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda p, *parts: np.concatenate(parts, p["dimension"]),
    "integer_pow": lambda p, x: x ** p["y"],
    "matmul": _dot,
    "reduce_max": lambda p, x: x.max(tuple(p["axes"])),
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"]), np.result_type(x, np.int64)),
    "reshape": lambda p, x: x.transpose(p.get("dimensions") or range(x.ndim)).reshape(
        p["new_sizes"]
    ),
    "rev": lambda p, x: np.flip(x, tuple(p["dimensions"])),
    "slice": lambda p, x: x[slices(p)],
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
}


def find(op: str, params: Params) -> Callable[..., Any] | None:
    """The function of a primitive's operands, if there is one here."""
    if op in _WITH_PARAMS:
        return functools.partial(_WITH_PARAMS[op], params)
    return _ELEMENTWISE.get(op)
