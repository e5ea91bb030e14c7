"""From a tree to JSON nodes, and the list of arrays that those refer to."""

import enum
import math
import pathlib
from collections import Counter, OrderedDict, deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import trees
from dualutils._core.backends import is_array
from dualutils._core.storage import Storage, owner_of, storage
from dualutils._core.types import Array, Tree
from dualutils.checkpoint import _dtypes
from dualutils.checkpoint._container import Tensor
from dualutils.checkpoint._decoding import open_container

MAX_DEPTH = 64

_KINDS: dict[type, str] = {
    **dict.fromkeys(trees.NAMESPACES, "namespace"),
    Counter: "counter",
    OrderedDict: "ordered_dict",
}


class Leaf(NamedTuple):
    """An array that is still where its owner keeps it."""

    label: str
    tensor: Tensor
    array: Array
    hooks: Storage

    def fetch(self) -> NDArray[np.uint8]:
        values = self.hooks.fetch(self.array)
        ordered = np.ascontiguousarray(values, _dtypes.little_endian(values.dtype))
        return ordered.reshape(-1).view(np.uint8)


class Encoder:
    """Checks everything that can be checked before a byte is written or sent."""

    def __init__(self, argument: str) -> None:
        self._argument = argument
        self._names = {"__metadata__"}
        self.leaves: list[Leaf] = []

    def encode(self, value: Tree, path: trees.Path = ()) -> Any:
        if len(path) > MAX_DEPTH:
            name = trees.describe(self._argument, path[:3])
            raise ValueError(f"{name} is over {MAX_DEPTH} levels deep, or holds itself")
        if isinstance(value, enum.Enum):
            return self.encode(value.value, path)
        if is_array(value):
            return self._encode_array(value, path)
        if value is None or isinstance(value, (int, float, complex, str)):
            return _encode_scalar(value)
        if isinstance(value, (bytes, bytearray)):
            return {"type": "bytes", "tensor": self.add_bytes(value, path)}
        if isinstance(value, pathlib.PurePath):
            return {"type": "path", "value": value.as_posix()}
        if isinstance(value, (set, frozenset)):
            items = [self._encode_key(item, path) for item in value]
            return {"type": "set", "items": sorted(items, key=repr)}
        if isinstance(value, range):
            bounds = {"start": value.start, "stop": value.stop, "step": value.step}
            return self.encode(bounds, path) | {"as": "range"}
        if (opened := open_container(value)) is not None:
            return self._encode_container(value, opened[0], opened[1], path)
        if (owner := owner_of(value)) and (spelled := storage(owner).spell_constant(value)):
            return {"type": "constant", "framework": owner, "kind": spelled[0], "value": spelled[1]}
        hint = "; save its state_dict()" if hasattr(value, "state_dict") else ""
        raise TypeError(
            f"{trees.describe(self._argument, path)} is a {type(value).__name__}, which a "
            f"checkpoint cannot hold without pickle{hint}"
        )

    def _encode_container(
        self, value: Tree, keys: list[Any], children: list[Any], path: trees.Path
    ) -> dict[str, Any]:
        nodes = [self.encode(child, (*path, k)) for k, child in zip(keys, children, strict=True)]
        if isinstance(value, deque):
            return {"type": "list", "items": nodes, "as": "deque", "maxlen": value.maxlen}
        if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
            return {"type": "list" if isinstance(value, list) else "tuple", "items": nodes}
        # A class's name is never stored, so renaming or moving it cannot strand a file.
        kind = next((name for base, name in _KINDS.items() if isinstance(value, base)), "dict")
        items = [[self._encode_key(k, path), node] for k, node in zip(keys, nodes, strict=True)]
        encoded = {"type": kind, "items": items}
        if kind == "ordered_dict" and hasattr(value, "_metadata"):
            # A torch state_dict keeps its modules' versions here, and some will not load without.
            encoded["metadata"] = self.encode(value._metadata, (*path, "_metadata"))
        if static := plain_static_fields(value, keys):
            encoded["static"] = [[k, self.encode(x, (*path, k))] for k, x in static.items()]
        return encoded

    def _encode_key(self, key: Any, path: trees.Path) -> Any:
        if isinstance(key, np.generic):
            key = key.item()
        if isinstance(key, tuple) and len(path) < MAX_DEPTH:
            return {"type": "tuple", "items": [self._encode_key(k, (*path, key)) for k in key]}
        if key is None or isinstance(key, (int, float, str)):
            return _encode_scalar(key)
        raise TypeError(
            f"{trees.describe(self._argument, path)} has a key or member that is a "
            f"{type(key).__name__}; expected strings, numbers, None or tuples of them"
        )

    def _encode_array(self, array: Array, path: trees.Path) -> dict[str, Any]:
        label, framework = trees.describe(self._argument, path), owner_of(array) or "numpy"
        hooks = storage(framework)
        try:
            if not hooks.is_readable(array):
                raise ValueError(f"{label} has no values: it is traced, donated, lazy or meta")
            dtype, shape, key_impl = hooks.describe(array)
            dtype = _dtypes.little_endian(dtype)
            spelling = _dtypes.spell(dtype)
        except TypeError as error:
            raise TypeError(f"{label} cannot be saved: {error}") from None
        tensor = Tensor(self._unique_name(path), *_dtypes.as_tensor(dtype, shape))
        self.leaves.append(Leaf(label, tensor, array, hooks))
        node: dict[str, Any] = {"type": "array", "tensor": tensor.name, "framework": framework}
        node |= {"dtype": spelling, "shape": shape}
        if key_impl is not None:
            node["key"] = key_impl
        if isinstance(array, np.generic):
            node["scalar"] = True
        return node

    def add_bytes(self, data: bytes | bytearray, path: trees.Path) -> str:
        """Store `data` as a tensor, and return its name."""
        name: str = self._encode_array(np.frombuffer(data, np.uint8), path)["tensor"]
        return name

    def _unique_name(self, path: trees.Path) -> str:
        # Names are for people and other tools. Only the nodes say where an array belongs.
        name = base = ".".join(map(str, path)).encode(errors="replace").decode()
        repeat = 0
        while name in self._names:
            name = f"{base}~{(repeat := repeat + 1)}"
        self._names.add(name)
        return name


def plain_static_fields(node: Tree, keys: list[Any]) -> dict[str, Any]:
    """The static fields that hold data, such as a count, and not code, such as an optimiser."""
    if isinstance(node, (dict, list, tuple)):
        return {}
    fields = trees.static_fields(node, keys)
    fields |= {name: x.item() for name, x in fields.items() if isinstance(x, np.generic)}
    return {
        name: x
        for name, x in fields.items()
        if _is_plain(x.value if isinstance(x, enum.Enum) else x)
    }


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` comes back from a file as it is, with no `like` to give its classes."""
    if type(value) is dict:
        return all(isinstance(k, str) for k in value) and _is_plain([*value.values()], depth)
    if type(value) in (tuple, list):
        return depth < 8 and all(_is_plain(item, depth + 1) for item in value)
    scalars = (type(None), bool, int, float, complex, str, range)
    return type(value) in scalars or isinstance(value, pathlib.Path)


def _encode_scalar(value: complex | str | None) -> Any:
    if isinstance(value, complex):
        return {"type": "complex", "items": [*map(_encode_scalar, (value.real, value.imag))]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": repr(float(value))}
    if isinstance(value, int) and abs(value) >= 2**53:
        return {"type": "int", "value": hex(value)}
    return value
