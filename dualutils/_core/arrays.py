"""The top-level calls that create, move and differentiate arrays."""

import contextlib
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from dualutils._core import trees, validation
from dualutils._core.backends import (
    FRAMEWORKS,
    BackendName,
    backend_for,
    backend_of,
    is_array,
    load_backend,
)
from dualutils._core.dispatch import decide, dispatch
from dualutils._core.images import clip_to_uint8
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData, Tree


def asarray(
    x: Any, *, backend: BackendName | None = None, like: Array = None, dtype: Any = None
) -> Array:
    """Make `x` an array of `backend`, or one on `like`'s backend and device.

    With neither, a tensor or JAX array stays where it is and other data goes to the default
    backend. On torch and JAX, host float64 becomes float32 unless `like` is float64.

    Args:
        x: Any backend's array, or numbers: a scalar, nested lists or a pandas column.
        backend: Where the result goes.
        like: An array whose backend and device the result takes.
        dtype: A name such as "bfloat16", or any framework's dtype. Floats are clipped to uint8.

    >>> asarray([1.0, 2.0], backend="torch")
    tensor([1., 2.])
    """
    holds_arrays = len(decide([("x", x)])[1]) > 0
    if holds_arrays:
        source, (x,) = dispatch(x=x)
    target = source if holds_arrays and like is backend is None else backend_for(like, backend)
    if not holds_arrays:
        wide = dtype is not None or (like is not None and like.dtype == target.xp.float64)
        x = target.adopt("x", x, narrow=not wide)
    elif target is not source:
        x = _convert_leaf("x", x, target, copy=True)
    if dtype is not None:  # Before the move: some devices refuse float64.
        x = _cast(target, x, _find_dtype(target, dtype))
    return x if like is None else target.move(x, like)


def _cast(backend: Backend, x: Array, dtype: Any) -> Array:
    xp = backend.xp
    if dtype == xp.uint8 and backend.kind(x) == "float":
        return clip_to_uint8(backend, backend.widen(x))
    return xp.astype(x, dtype, copy=False)


def _find_dtype(backend: Backend, dtype: Any) -> Any:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    name = {"float": "float32", "int": "int64"}.get(name, name).removeprefix("torch.")
    found = backend.find_dtype(name)
    if found is None:
        raise TypeError(f"dtype must be a number type that {backend.name} has, got {dtype!r}")
    return found


def to_numpy(x: Any) -> NDArray[Any]:
    """Copy `x` to a NumPy array, bit for bit. bfloat16 uses the `ml_dtypes` type.

    Args:
        x: Any backend's array, on any device, or numbers. Waits for the device.

    >>> to_numpy(asarray([1.5], backend="jax", dtype="bfloat16")).dtype.name
    'bfloat16'
    """
    if decide([("x", x)])[1]:
        backend, (x,) = dispatch(x=x)
        return np.array(backend.to_numpy(x))
    return np.array(load_backend("numpy").adopt("x", x))


def namespace(*arrays: Tree) -> Any:
    """The array API module for `arrays`, to write a function once for every backend.

    Args:
        *arrays: Arrays, or trees of them. Without a tensor or JAX array, the default backend's.

    >>> x = asarray([3.0, 4.0], backend="torch")
    >>> xp = namespace(x)
    >>> xp.sqrt(xp.sum(x * x))
    tensor(5.)
    """
    leaves = trees.flatten(arrays)
    return decide([(f"argument {path[0]}", leaf) for path, leaf in leaves.items()])[0].xp


def convert(tree: Tree, backend: BackendName, *, copy: bool = True) -> Tree:
    """Move every array in `tree` to `backend`, without its gradient. Other leaves are kept.

    Dtypes are kept, but for JAX without x64: float64 becomes float32, and an integer that does
    not fit 32 bits raises. Copies from another framework are made through the host.

    Args:
        tree: Arrays in dicts, lists, tuples, dataclasses, Namespaces or JAX pytree nodes.
        backend: Where the arrays go.
        copy: False shares memory, and so the device, where it can. Do not write to it then.

    >>> convert({"weight": np.ones(2, np.float32), "name": "head"}, "torch")
    {'weight': tensor([1., 1.]), 'name': 'head'}
    """
    target = load_backend(backend)

    def move(path: trees.Path, leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        return _convert_leaf(trees.describe("tree", path), leaf, target, copy)

    return trees.map_leaves(move, tree)


def _convert_leaf(name: str, x: Array, target: Backend, copy: bool) -> Array:
    source = backend_of(x)
    if source is target:
        return target.copy(x) if copy else target.stop_gradient(x)
    if source.kind(x) == "other":
        raise TypeError(f"{name} has dtype {x.dtype}, which {target.name} does not have")
    if not copy and _can_share(source, x, target):
        exported = source.to_dlpack(x)
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
            if exported is not None:
                return target.xp.from_dlpack(exported)
    host = source.to_numpy(x)
    return target.adopt(name, np.array(host) if copy else host)


def _can_share(source: Backend, x: Array, target: Backend) -> bool:
    # NumPy shares host memory without DLPack. JAX would cut 64-bit values without a word.
    if source.name not in FRAMEWORKS or target.name not in FRAMEWORKS:
        return False
    dtype = target.find_dtype(str(x.dtype).removeprefix("torch."))
    return dtype is not None and dtype.itemsize == x.dtype.itemsize


def scale_gradient(x: ArrayT | HostData, rate: float | Array) -> ArrayT:
    """Return exactly `x`, and multiply the gradient that flows back through it by `rate`.

    Args:
        x: A floating-point array of any shape.
        rate: A number, or a scalar array so that a schedule does not recompile the step.

    >>> x = asarray([2.0], backend="torch").requires_grad_()
    >>> scale_gradient(x, -0.5).sum().backward()
    >>> x.grad
    tensor([-0.5000])
    """
    backend, (x, rate) = dispatch(x=x, rate=rate)
    validation.require_kind(backend, "x", x, "float")
    validation.require_kind(backend, "rate", rate, "int", "float")
    if rate.ndim != 0:
        raise ValueError(f"rate must be a scalar, got shape {tuple(rate.shape)}")
    return cast(ArrayT, backend.scale_gradient(x, backend.stop_gradient(backend.widen(rate))))


def read_step(name: str, value: Any) -> int:
    """A count of steps, given as an integer or as any backend's scalar. Waits for the device."""
    if not isinstance(value, (int, float)):
        with contextlib.suppress(TypeError, ValueError):
            value = to_numpy(value).item()
    return validation.integer(name, value, minimum=0)
