"""The list of backends, and which of them is the default. No other file lists them.

These calls run inside `torch.compile(fullgraph=True)`, which traces `import` statements and
`threading.local`, but not `importlib`, `ContextVar` or caches keyed by type.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, cast, get_args

import numpy as np

from dualutils._core.protocol import Backend
from dualutils._core.types import Array

BackendName: TypeAlias = Literal["torch", "jax", "numpy"]

BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
FRAMEWORKS = tuple(name for name in BACKENDS if name != "numpy")
"""The backends that have devices, gradients and process groups, in order of preference."""

PACKAGES: dict[BackendName, tuple[str, ...]] = {
    "numpy": ("numpy",),
    "torch": ("torch",),
    "jax": ("jax", "jaxlib"),
}
"""What each backend needs installed."""


class _Imported:
    """`sys.modules` by attribute. Given the dict itself, `torch.compile` walks every module."""

    torch: Any = None
    jax: Any = None


imported = _Imported()
imported.__dict__ = sys.modules


def load_backend(name: str) -> Backend:
    try:
        if name == "torch":
            import dualutils_torch

            return dualutils_torch
        if name == "jax":
            import dualutils_jax

            return dualutils_jax
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in PACKAGES[cast(BackendName, name)]:
            raise
        raise missing_extra(f"the {name} backend", name, error) from error
    if name == "numpy":
        import dualutils_numpy

        return dualutils_numpy
    raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")


def framework_of(value: Any) -> BackendName | None:
    """Name the framework that made `value`, if one did, without importing any."""
    torch = imported.torch
    if torch is not None and isinstance(value, torch.Tensor):
        return "torch"
    jax = imported.jax
    # torch.compile cannot put a NumPy array through jax.Array's own instance check.
    if jax is not None and not isinstance(value, np.ndarray) and isinstance(value, jax.Array):
        return "jax"
    return None


def open_registered_node(node: Any) -> tuple[list[Any], list[Any], Callable[[Any], Any]] | None:
    """One level of a container that a framework knows, such as Flax's. None for anything else."""
    if imported.jax is None:
        return None
    from dualutils_jax.transforms import open_pytree_node

    return open_pytree_node(node)


def load_hooks(name: str, part: str) -> Any:
    """A backend's submodule of hooks for one topic. Not for use inside a compiled step."""
    return importlib.import_module(f"dualutils_{load_backend(name).name}.{part}")


def imported_frameworks() -> list[BackendName]:
    return [name for name in FRAMEWORKS if getattr(imported, name) is not None]


def installed_backends() -> list[BackendName]:
    """NumPy, then each framework that is installed, without importing any."""
    return ["numpy", *[name for name in FRAMEWORKS if importlib.util.find_spec(name)]]


def missing_extra(feature: str, extra: str, error: ImportError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"{feature} needs {error.name}, which is not installed. "
        f"Install dualutils with its '{extra}' extra: dualutils[{extra}]",
        name=error.name,
    )


def backend_of(value: Any) -> Backend:
    """The backend that `value` is on now, whatever the default."""
    return load_backend(framework_of(value) or "numpy")


def is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) or framework_of(value) is not None


def backend_for(like: Array = None, backend: str | None = None) -> Backend:
    """The backend for a call that creates arrays."""
    if like is None:
        return load_backend(get_backend() if backend is None else backend)
    if not is_array(like):
        raise TypeError(f"like must be a tensor or an array, got {type(like).__name__}")
    found = backend_of(like)
    if backend is not None and backend != found.name:
        raise ValueError(f"backend is {backend!r}, but like is a {found.name} array; pass only one")
    return found


class _Override(threading.local):
    name: BackendName | None = None


_override = _Override()
_chosen: BackendName | None = None


def set_backend(name: BackendName | None) -> None:
    """Choose the backend for calls that get no tensor or JAX array.

    Args:
        name: "torch", "jax" or "numpy". None goes back to `DUALUTILS_BACKEND`, or else NumPy.

    >>> set_backend("torch")
    >>> get_backend()
    'torch'
    >>> set_backend(None)
    """
    global _chosen
    if name is not None:
        load_backend(name)
    _chosen = name


def get_backend() -> BackendName:
    """The default backend: `use_backend`'s, `set_backend`'s, `DUALUTILS_BACKEND`, or "numpy"."""
    return chosen_backend() or "numpy"


@contextlib.contextmanager
def use_backend(name: BackendName | None) -> Iterator[None]:
    """Choose the default backend within a `with` block, for this thread only.

    Args:
        name: "torch", "jax" or "numpy". None leaves the choice to `set_backend`.

    >>> with use_backend("jax"):
    ...     get_backend()
    'jax'
    """
    if name is not None:
        load_backend(name)
    previous, _override.name = _override.name, name
    try:
        yield
    finally:
        _override.name = previous


def chosen_backend() -> BackendName | None:
    """The backend that the user asked for, if any."""
    name = _override.name or _chosen or os.environ.get("DUALUTILS_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"DUALUTILS_BACKEND must be one of {BACKENDS}, got {name!r}")
    return name
