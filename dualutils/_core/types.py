"""The names that annotations use. torch, JAX and NumPy share no static type of their own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

Array: TypeAlias = Any
"""A torch tensor, JAX array or NumPy array. As an argument, also a list, column or scalar."""


class _AnyArray(Protocol):
    @property
    def shape(self) -> Any: ...

    @property
    def reshape(self) -> Any: ...


class _Column(Protocol):
    @property
    def to_numpy(self) -> Any: ...


HostData: TypeAlias = Sequence[Any] | complex | _Column
"""Numbers that are not yet an array: lists, scalars, and pandas columns."""

if TYPE_CHECKING:
    import typing_extensions

    ArrayT = typing_extensions.TypeVar("ArrayT", bound=_AnyArray, default=Any)
    """In `f(x: ArrayT | HostData) -> ArrayT`, a tensor gives a tensor, and host data gives Any."""
else:
    ArrayT = TypeVar("ArrayT")  # Python 3.11's has no default.

Tree: TypeAlias = Any
"""Arrays nested in dicts, lists, tuples, dataclasses, Namespaces and JAX pytree nodes."""

Across: TypeAlias = Any
"""A JAX axis name (or a tuple of them), a torch process group, or None."""

Replicas: TypeAlias = Any
"""A backend's resolved form of `Across`. None means that there is nobody to talk to."""

Kind: TypeAlias = Literal["bool", "int", "float", "complex", "other"]
