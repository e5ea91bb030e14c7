"""From JSON nodes to plain containers, whose arrays are still in the file."""

import argparse
import pathlib
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualutils._core import trees
from dualutils._core.backends import BACKENDS
from dualutils._core.types import Tree
from dualutils.checkpoint import _dtypes
from dualutils.checkpoint._container import Reader, Tensor, from_json, parse_shape

TREE, PROCESSES = "dualutils.tree", "dualutils.processes"

_COLLECTIONS = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter, "namespace": dict}


@dataclass(frozen=True)
class StoredArray:
    tensor: str
    framework: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    key_impl: str | None
    is_scalar: bool


@dataclass(frozen=True)
class StoredBytes:
    tensor: str


@dataclass(frozen=True)
class StoredConstant:
    framework: str
    kind: str
    text: str


STORED = (StoredArray, StoredBytes, StoredConstant)


class StoredRecord(dict[Any, Any]):
    """The fields of a class, of which JAX keeps the `static` ones out of the tree."""

    static: frozenset[Any] = frozenset()


def open_container(node: Tree) -> trees.Opened | None:
    """`trees.open_node`, which also opens a deque."""
    if isinstance(node, deque):
        return list(range(len(node))), list(node), lambda children: deque(children, node.maxlen)
    return trees.open_node(node)


def open_saved(saved: Tree) -> trees.Opened | None:
    return None if isinstance(saved, STORED) else open_container(saved)


def read_outline(reader: Reader) -> Tree:
    """The saved tree, with a `Stored...` record for each leaf that needs the file or a backend."""
    with reader.parsing():
        return _decode(from_json(reader.metadata[TREE]), dict(reader.tensors))


def read_process_names(reader: Reader) -> list[str]:
    """The tensor that holds each process's own tree, in rank order."""
    with reader.parsing():
        names = from_json(reader.metadata.get(PROCESSES, "[]"))
        return [reader.tensors[name].name for name in names]


def _decode(node: Any, unclaimed: dict[str, Tensor]) -> Any:
    # Each tensor can be claimed once, so a small file cannot ask for much memory.
    if node is None or isinstance(node, (int, float, str)):
        return node
    kind = node["type"]
    if kind in _COLLECTIONS:
        items = _COLLECTIONS[kind]([_decode(item, unclaimed) for item in node["items"]])
        return deque(items, node["maxlen"]) if node.get("as") == "deque" else items
    if kind in _MAPPINGS:
        return _decode_mapping(node, unclaimed)
    match kind:
        case "array":
            return _decode_array(node, unclaimed.pop(node["tensor"]))
        case "bytes":
            return StoredBytes(unclaimed.pop(node["tensor"]).name)
        case "set":
            return {_decode_key(item) for item in node["items"]}
        case "int":
            return int(node["value"], 16)
        case "float":
            return float(node["value"])
        case "complex":
            return complex(*[float(_decode_key(part)) for part in node["items"]])
        case "path":
            return pathlib.Path(node["value"])
        case "constant":
            return StoredConstant(_framework(node), _text(node["kind"]), _text(node["value"]))
    raise ValueError(f"unknown node type {kind!r}")


def _decode_mapping(node: Mapping[str, Any], unclaimed: dict[str, Tensor]) -> Any:
    items = {_decode_key(key): _decode(child, unclaimed) for key, child in node["items"]}
    if node.get("as") == "range":
        return range(items["start"], items["stop"], items["step"])
    if "static" in node:
        static = {_text(key): _decode(child, {}) for key, child in node["static"]}
        record = StoredRecord(items | static)
        record.static = frozenset(static)
        return record
    if node["type"] == "namespace":
        namespace = argparse.Namespace()
        vars(namespace).update({_text(key): child for key, child in items.items()})
        return namespace
    mapping = _MAPPINGS[node["type"]](items)
    if "metadata" in node:
        mapping._metadata = _decode(node["metadata"], unclaimed)
    return mapping


def _decode_key(node: Any) -> Any:
    if isinstance(node, dict) and node["type"] == "tuple":
        return tuple([_decode_key(item) for item in node["items"]])
    if isinstance(node, dict) and node["type"] not in ("int", "float"):
        raise ValueError(f"a node of type {node['type']!r} cannot be a key")
    return _decode(node, {})


def _decode_array(node: Mapping[str, Any], tensor: Tensor) -> StoredArray:
    dtype, shape = _dtypes.parse(node["dtype"]), parse_shape(node["shape"])
    if _dtypes.as_tensor(dtype, shape) != (tensor.dtype, tensor.shape):
        raise ValueError(f"the tree and the table disagree about {tensor.name!r}")
    key_impl = _text(node["key"]) if "key" in node else None
    return StoredArray(tensor.name, _framework(node), dtype, shape, key_impl, "scalar" in node)


def _framework(node: Mapping[str, Any]) -> str:
    # A later release may have more backends, and their arrays can still be read.
    name = _text(node["framework"])
    return name if name in BACKENDS else "numpy"


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, got {value!r}")
    return value
