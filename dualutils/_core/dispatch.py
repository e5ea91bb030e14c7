"""Choosing the backend for a call, bringing its arguments there, and running its formula."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from dualutils._core.backends import framework_of, get_backend, load_backend
from dualutils._core.logits import head
from dualutils._core.logits.summary import Summary
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])


def decide(values: Iterable[tuple[str, Any]]) -> tuple[Backend, list[tuple[str, Array]]]:
    """The backend of some named values, and those among them that are its own arrays."""
    decided = None
    natives: list[tuple[str, Array]] = []
    for name, value in values:
        framework = None if value is None else framework_of(value)
        if framework is None:
            if isinstance(value, (list, tuple)):
                inner = [(name, array) for array in _arrays_inside(value)]
                if inner:
                    backend, natives = decide(natives + inner)
                    decided = backend.name
            continue
        if decided is not None and framework != decided:
            raise TypeError(
                f"{natives[0][0]} is a {decided} array but {name} is a {framework} array; "
                "move one with dualutils.convert"
            )
        decided = framework
        natives.append((name, value))
    return load_backend(decided or get_backend()), natives


def dispatch(**arguments: Any) -> tuple[Backend, list[Any]]:
    """Find the backend, and return the arguments as its arrays, on one device.

    Each argument is an array, host data, None, or a state (a NamedTuple of these).
    """
    values = list(arguments.values())
    if values and (framework := framework_of(values[0])):
        backend = load_backend(framework)
        if _all_like(backend, values[1:], type(values[0]), backend.device(values[0])):
            return backend, values
    arguments = {name: _unboxed(value) for name, value in arguments.items()}
    backend, natives = decide(arguments.items())
    if natives:
        # An array on an accelerator leads, and those on the host follow it.
        natives = [x for x in natives if backend.can_follow(natives[0][1], x[1])] + natives
        first, like = natives[0]
        for name, array in natives[1:]:
            if not backend.can_follow(array, like):
                require_device(name, backend.device(array), first, backend.device(like))
    return backend, [_bring(backend, name, value, natives) for name, value in arguments.items()]


def _unboxed(value: Any) -> Any:
    """The array in an NNX variable, which would otherwise pass for host data."""
    if isinstance(value, head.Linear):
        return head.Linear(*[_unboxed(x) for x in value])
    unbox = getattr(type(value), "__jax_array__", None)
    return unbox(value) if callable(unbox) else value


def _all_like(backend: Backend, values: Any, kind: type, device: Any) -> bool:
    """Whether nothing needs converting, as on every step of a usual training loop."""
    for value in values:
        if type(value) is kind:
            if backend.device(value) != device:
                return False
        elif value is not None and not (
            _is_state(value) and _all_like(backend, value, kind, device)
        ):
            return False
    return True


def require_device(name: str, device: Any, other_name: str, other_device: Any) -> None:
    if device != other_device:
        raise ValueError(
            f"{name} is on {device} but {other_name} is on {other_device}; expected one device. "
            "Pass like= when you create a state or an array"
        )


def _is_state(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _arrays_inside(items: Any) -> list[Array]:
    # A long list of plain numbers is the common case, so its first item speaks for the rest.
    if not _is_state(items) and len(items) > 64 and isinstance(items[0], (int, float, np.generic)):
        return []
    found = []
    for item in items:
        if isinstance(item, (list, tuple)):
            found += _arrays_inside(item)
        elif item is not None and framework_of(item) is not None:
            found.append(item)
    return found


def _bring(backend: Backend, name: str, value: Any, natives: list[tuple[str, Array]]) -> Any:
    if value is None:
        return None
    if framework_of(value) is not None:
        like = natives[0][1]
        return value if backend.device(value) == backend.device(like) else backend.move(value, like)
    if isinstance(value, Summary):
        raise TypeError(
            f"{name} is a Summary, but this call needs an array: the logits themselves, or one of "
            "the summary's fields"
        )
    if type(value) is tuple and len(value) == 2 and isinstance(value[1], Summary):
        raise TypeError(
            f"{name} is the pair (loss, summary) that cross_entropy returns. Unpack it, and pass "
            "one of the two"
        )
    if isinstance(value, head.Linear):
        arrays = [_bring(backend, name, x, natives) for x in value[:3]]
        return head.logits_of(backend, head.read(backend, arrays, value.softcap))
    if _is_state(value):
        return type(value)(*[_bring(backend, name, field, natives) for field in value])
    if isinstance(value, (list, tuple)) and _arrays_inside(value):
        rows = [_bring(backend, name, item, natives) for item in value]
        if any(row.shape != rows[0].shape for row in rows):
            shapes = [tuple(row.shape) for row in rows]
            raise ValueError(f"{name} must hold arrays of one shape, got {shapes}")
        return backend.xp.stack(rows)
    wide = any(array.dtype == backend.xp.float64 for _, array in natives)
    return backend.adopt(name, value, natives[0][1] if natives else None, narrow=not wide)


def formula(*, per_sample: bool = False) -> Callable[[_Function], _Function]:
    """Mark `f(backend, *arrays, **settings)` as a kernel, which JAX compiles as one program.

    Positional arguments are arrays, None, or trees of them. Keyword-only arguments are hashable
    settings. If the setting `donate` is true, the first array argument is given up.

    The body may ignore sharding. On an Explicit mesh its results are replicated, or with
    `per_sample` they keep the sharding of the leading axes that they share with an argument.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def run(backend: Backend, *arrays: Any, **settings: Any) -> Any:
            compiled = backend.compile(function, per_sample, settings.get("donate", False))
            return compiled(backend, *arrays, **settings)

        return cast(_Function, run)

    return decorate


def write_tables(
    function: Callable[..., Any], backend: Backend, tables: Any, *arrays: Any, **settings: Any
) -> Any:
    """`function(backend, tables, *arrays, **settings)`, which gives up and returns `tables`.

    Where NumPy can reach their memory it does the work: on one value for each row of a batch, it
    costs a fraction of what torch does.
    """
    views = backend.host_views([*tables, *arrays])
    if views is None:
        return function(backend, tables, *arrays, **settings)
    with np.errstate(all="ignore"):
        function(load_backend("numpy"), views[: len(tables)], *views[len(tables) :], **settings)
    return tables
