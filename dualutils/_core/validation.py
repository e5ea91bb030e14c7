"""Argument checks shared by the topics. Each error names the argument, what came, and the fix."""

import inspect
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from dualutils._core.backends import imported
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, Kind

_State = TypeVar("_State")
_Choice = TypeVar("_Choice", bound=str)

KEEP_THE_SCALARS = (
    "To leave out a result's arrays, pass {k: x for k, x in result.items() if np.ndim(x) == 0}"
)

_KIND_NAMES = {"bool": "boolean", "int": "integer", "float": "floating-point", "complex": "complex"}


def shown(name: str, value: Any) -> str:
    """A setting of the wrong type, for its error. `jax.jit` makes a tracer of a right one."""
    if any(kind.__name__ == "Tracer" for kind in type(value).__mro__):
        return f"a traced value. Give jit static_argnames={name!r}, or close over the setting"
    return repr(value)


def qualified_type(value: Any) -> str:
    """Both frameworks have a `Sequential`, a `Linear` and a `Module`."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """A whole-number setting, as a Python int."""
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {shown(name, value)}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite setting in [low, high], or in (low, high] with `above`, as a Python float."""
    if isinstance(value, bool) or not isinstance(value, (int, float, np.integer, np.floating)):
        raise TypeError(f"{name} must be a number, got {shown(name, value)}")
    if not (low <= value <= high and -math.inf < value < math.inf) or (above and value == low):
        interval = f"{'(' if above else '['}{low}, {high}]"
        raise ValueError(f"{name} must be a finite number in {interval}, got {value}")
    return float(value)


def positive_interval(name: str, value: Any) -> tuple[float, float]:
    """A `(low, high)` setting with 0 < low <= high."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (low, high), got {value!r}")
    low = number(f"{name}[0]", value[0], 0, above=True)
    return low, number(f"{name}[1]", value[1], low)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {shown(name, value)}")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[_Choice]) -> _Choice:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {tuple(options)}, got {value!r}")
    return cast(_Choice, value)


def set_fields(settings: Any, **checked: Any) -> None:
    """Store checked values on a frozen dataclass, so that it is hashable whatever was passed."""
    for name, value in checked.items():
        object.__setattr__(settings, name, value)


def require_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def require_state(name: str, state: Any, kind: type[_State]) -> _State:
    if not isinstance(state, kind):
        raise TypeError(
            f"{name} must be the {kind.__name__} that init() or an update returned, got "
            f"{type(state).__name__}. To restore one from a checkpoint, load it with like="
        )
    return state


def refuse_summary(what: str) -> NoReturn:
    raise TypeError(
        f"{what} needs the logits themselves, but got their Summary, which keeps only a few "
        "numbers of each row"
    )


def require_kind(backend: Backend, name: str, x: Array, *kinds: Kind) -> None:
    if x is None:
        raise TypeError(f"{name} must be an array, got None")
    # An empty list has no dtype of its own, so an empty array passes as any.
    if backend.kind(x) not in kinds and 0 not in x.shape:
        expected = " or ".join([_KIND_NAMES[kind] for kind in kinds])
        raise TypeError(f"{name} must have a dtype that is {expected}, got {x.dtype}")


def require_real(backend: Backend, name: str, x: Array) -> None:
    require_kind(backend, name, x, "float", "int", "bool")


def sample_shape(backend: Backend, logits: Array, min_classes: int = 1) -> tuple[int, ...]:
    """Check `(..., C)` logits and return their leading shape."""
    require_kind(backend, "logits", logits, "float", "int")
    if logits.ndim == 0 or logits.shape[-1] < min_classes:
        raise ValueError(
            f"logits must have shape (..., classes) with at least {min_classes} "
            f"{'class' if min_classes == 1 else 'classes'}, got {tuple(logits.shape)}"
        )
    return tuple(logits.shape[:-1])


def per_sample(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    """One value per sample: `shape`, or that with a last axis of 1. Never broadcasts."""
    if tuple(x.shape) == shape:
        return x
    if tuple(x.shape) == (*shape, 1):
        return x[..., 0]
    raise ValueError(
        f"{name} must have one value per sample, shape {shape} or {(*shape, 1)}, "
        f"got {tuple(x.shape)}"
    )


def sample_ids(backend: Backend, name: str, ids: Array, shape: tuple[int, ...]) -> Array:
    """One class label or index per sample, as the backend's index integer."""
    require_kind(backend, name, ids, "int")
    return backend.as_index(per_sample(name, ids, shape))


def as_mask(backend: Backend, mask: Array) -> Array:
    """Booleans. Of integers, as in an attention mask or segment ids, all but 0 count."""
    require_kind(backend, "mask", mask, "bool", "int")
    if backend.kind(mask) == "bool":
        return mask
    if mask.ndim == 1 and (values := backend.peek(mask)) is not None and _are_indices(values):
        raise ValueError(
            "mask looks like indices of samples, but needs a flag for each. Index the batch with "
            "it; or, if these are segment ids, pass mask != 0"
        )
    return mask != 0


def _are_indices(values: NDArray[Any]) -> bool:
    """Segment ids are few, or else they rise, and seldom count up from a single 0."""
    if not max(len(values) // 2, 2) < values.max(initial=0) < len(values):
        return False
    ids = values[values != 0]
    return bool((ids[1:] < ids[:-1]).any() or (values == np.arange(len(values))).all())


def sample_mask(backend: Backend, mask: Array, shape: tuple[int, ...]) -> Array:
    """Spread a mask over samples of `shape`, aligned with their leading axes. None stays None."""
    if mask is None:
        return None
    mask = as_mask(backend, mask)
    given = tuple(mask.shape)
    leading = given[:-1] if given[-1:] == (1,) and given != shape[: len(given)] else given
    if leading != shape[: len(leading)] or (given and shape and not leading):
        raise ValueError(f"mask must match the leading axes of the samples, {shape}, got {given}")
    xp = backend.xp
    if given == shape:
        return mask
    return xp.broadcast_to(xp.reshape(mask, leading + (1,) * (len(shape) - len(leading))), shape)


def require_in_range(backend: Backend, name: str, ids: Any, size: int, mask: Any = None) -> None:
    """Raise `IndexError` for an unmasked id outside [0, size), if that can be seen for free.

    Pass the caller's own `ids` and `mask`, after their shapes have been checked: host data can
    still be read when its converted copy is traced or on an accelerator.
    """
    values = backend.peek(ids)
    if values is None or values.size == 0 or (values.min() >= 0 and values.max() < size):
        return
    position = first_unmasked(backend, (values < 0) | (values >= size), mask)
    if position is not None:
        raise IndexError(f"{name} must be in [0, {size}), got {values.reshape(-1)[position]}")


def first_unmasked(backend: Backend, bad: NDArray[np.bool_], mask: Any) -> int | None:
    """The flat position of the first bad value that counts, if any and if `mask` can be read."""
    if not bad.any():
        return None
    if mask is not None:
        counted = backend.peek(mask)
        if counted is None:
            return None
        bad = bad.reshape(counted.size, -1) & (counted.reshape(-1, 1) != 0)
    return int(bad.argmax()) if bad.any() else None


_warned: set[Hashable] = set()


def warn_once(key: Hashable, message: str) -> None:
    """Warn at the caller's own line, the first time for each `key`. A step may call this."""
    torch = imported.torch
    if (torch is not None and torch.compiler.is_compiling()) or key in _warned:
        return
    _warned.add(key)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("dualutils"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
