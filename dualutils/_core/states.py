"""Creating and checking the NamedTuple states of streaming utilities."""

from typing import Any, TypeVar

from dualutils._core import trees
from dualutils._core.backends import backend_for
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

_State = TypeVar("_State")


def place(state: _State, like: Array, backend: Backend | None = None) -> _State:
    """Move a new NumPy state to `like`'s backend and device. Without `like`, to `backend`."""
    if like is not None:
        backend = backend_for(like)
    if backend is None:
        return state
    target = backend

    def move(_: trees.Path, leaf: Any) -> Array:
        array = target.adopt("state", leaf)
        return array if like is None else target.move(array, like)

    placed: _State = trees.map_leaves(move, state)
    return placed


def require_shape(name: str, field: Array, shape: tuple[int, ...] | None, owner: object) -> None:
    """Catch a state of other settings, or of all replicas. A `shape` of None expects no array."""
    found = None if field is None else tuple(field.shape)
    if found and shape is not None and found[1:] == shape:
        raise ValueError(
            f"{name} has a leading axis of {found[0]} replicas, as pmap returns it. Pass one "
            "of them if it was updated with across=, and otherwise merge them one by one"
        )
    if found != shape:
        raise ValueError(
            f"{name} does not belong to {owner!r}: expected shape {shape}, got {found}"
        )
