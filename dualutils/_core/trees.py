"""The one definition of a tree: what is a container, and what its children are called.

Leaves must be seen before the backend is known, so no one framework's tree library can do this.
"""

import argparse
import copy
import dataclasses
import types
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from dualutils._core.backends import is_array, open_registered_node
from dualutils._core.types import Tree

_Tuple = TypeVar("_Tuple", bound=tuple[Any, ...])

Path: TypeAlias = tuple[Any, ...]
Rebuild: TypeAlias = Callable[[list[Any]], Any]
Opened: TypeAlias = tuple[list[Any], list[Any], Rebuild]

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
ADDED = {"dualutils.added": True}
"""The metadata of a field that a released dataclass has gained, and so older files lack."""


def open_node(node: Tree) -> Opened | None:
    """A container's keys, its children, and a way to remake it from others; None for a leaf.

    A class that is registered with JAX is opened as JAX does it. So an NNX variable has the one
    child "value", and a `flax.struct` leaves out its `static_fields`.
    """
    if isinstance(node, dict):
        return list(node), list(node.values()), lambda children: _remake_dict(node, children)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return list(node._fields), list(node), lambda children: type(node)(*children)
    if isinstance(node, (list, tuple)):
        return list(range(len(node))), list(node), lambda children: type(node)(children)
    if node is None or is_array(node) or isinstance(node, (int, float, str)):
        return None
    opened = open_registered_node(node)
    if opened is not None:
        return opened
    if isinstance(node, Mapping):
        return open_node(dict(node))
    if not is_record(node):
        return None
    names = _field_names(node)
    children = [getattr(node, name) for name in names]
    return names, children, lambda new: with_fields(node, dict(zip(names, new, strict=True)))


def is_record(node: Tree) -> bool:
    """Whether `node` is a dataclass instance or a Namespace."""
    return isinstance(node, NAMESPACES) or (
        dataclasses.is_dataclass(node) and not isinstance(node, type)
    )


def static_fields(node: Tree, keys: Iterable[Any]) -> dict[str, Any]:
    """The fields of a dataclass that are not among the `keys` that `open_node` gave."""
    if not is_record(node):
        return {}
    children = set(keys)
    names = _field_names(node)
    # JAX numbers the children of a class that was registered without names.
    if not children <= set(names):
        return {}
    return {name: getattr(node, name) for name in names if name not in children}


def added_defaults(node: Tree) -> dict[str, Any]:
    """The default of each dataclass field that is marked `ADDED`."""
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {field.name: field.default for field in fields if field.metadata == ADDED}


def with_fields(record: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of a dataclass or Namespace with other values. Its constructor is not run."""
    made = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(made, name, value)  # A dataclass may be frozen.
    return made


def replace(record: _Tuple, **changes: Any) -> _Tuple:
    """A NamedTuple's `_replace`, which torch 2.7 cannot compile."""
    kind: Any = type(record)
    changed: _Tuple = kind(*[changes.get(name, getattr(record, name)) for name in kind._fields])
    return changed


def _field_names(record: Any) -> list[str]:
    if isinstance(record, NAMESPACES):
        return list(vars(record))
    return [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]


def _remake_dict(original: dict[Any, Any], children: list[Any]) -> dict[Any, Any]:
    items = dict(zip(original, children, strict=True))
    if isinstance(original, defaultdict):
        return defaultdict(original.default_factory, items)
    if isinstance(original, Counter):
        return Counter(items)
    return OrderedDict(items) if isinstance(original, OrderedDict) else items


def flatten(tree: Tree) -> dict[Path, Any]:
    """The leaves of `tree` by path. None holds no leaf."""
    leaves: dict[Path, Any] = {}
    _collect(tree, (), (), leaves)
    return leaves


def _open_unless_inside(node: Tree, ancestors: tuple[Any, ...]) -> Opened | None:
    # A config or a Linen module may point back at its parent.
    opened = open_node(node)
    if opened is not None and any([node is ancestor for ancestor in ancestors]):  # noqa: C419
        return None
    return opened


def _collect(node: Tree, path: Path, ancestors: tuple[Any, ...], leaves: dict[Path, Any]) -> None:
    opened = _open_unless_inside(node, ancestors) if ancestors else open_node(node)
    if opened is None:
        if node is not None:
            leaves[path] = node
        return
    if not isinstance(node, (dict, list, tuple)):
        ancestors = (*ancestors, node)
    for key, child in zip(opened[0], opened[1], strict=True):
        _collect(child, (*path, key), ancestors, leaves)


def map_leaves(function: Callable[[Path, Any], Any], tree: Tree, path: Path = ()) -> Tree:
    """A tree of the same structure that holds `function(path, leaf)`.

    A dataclass or Namespace in which no leaf changes is kept, not copied.
    """
    return _map(function, tree, path, ())


def _map(
    function: Callable[[Path, Any], Any], node: Tree, path: Path, ancestors: tuple[Any, ...]
) -> Tree:
    opened = _open_unless_inside(node, ancestors) if ancestors else open_node(node)
    if opened is None:
        return None if node is None else function(path, node)
    keys, children, rebuild = opened
    pairs = zip(keys, children, strict=True)
    if isinstance(node, (dict, list, tuple)):
        return rebuild([_map(function, child, (*path, key), ancestors) for key, child in pairs])
    unchanged = []

    def watch(where: Path, leaf: Any) -> Any:
        result = function(where, leaf)
        unchanged.append(result is leaf)
        return result

    mapped = [_map(watch, child, (*path, key), (*ancestors, node)) for key, child in pairs]
    return node if all(unchanged) and is_record(node) else rebuild(mapped)


def refill(tree: Tree, leaves: Iterable[Any]) -> Tree:
    """A tree of the same structure that holds `leaves`, given in the order of `flatten(tree)`."""
    remaining = iter(leaves)
    return map_leaves(lambda _path, _leaf: next(remaining), tree)


def describe(name: str, path: Path) -> str:
    """Spell a leaf for an error message.

    >>> describe("params", ("encoder", 0, "bias"))
    "params['encoder'][0]['bias']"
    """
    return name + "".join([f"[{key!r}]" for key in path])


def require_same_paths(
    name: str, leaves: Mapping[Path, Any], expected_name: str, expected: Mapping[Path, Any]
) -> None:
    for path in expected:
        if path not in leaves:
            raise ValueError(f"{describe(name, path)} is missing, but {expected_name} has it")
    for path in leaves:
        if path not in expected:
            raise ValueError(f"{describe(name, path)} is unexpected: {expected_name} lacks it")


def require_same_shapes(
    name: str, leaves: Mapping[Path, Any], expected_name: str, expected: Mapping[Path, Any]
) -> None:
    require_same_paths(name, leaves, expected_name, expected)
    for path, leaf in leaves.items():
        shape, wanted = (tuple(getattr(x, "shape", ())) for x in (leaf, expected[path]))
        if shape != wanted:
            raise ValueError(
                f"{describe(name, path)} has shape {shape}, but in {expected_name} it has {wanted}"
            )
