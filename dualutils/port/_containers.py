"""Finding a link's weights in modules, state dicts and trees."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dualutils._core import trees
from dualutils._core.trees import Path
from dualutils.port import _weights
from dualutils.port._recipes import WeightMap
from dualutils.port._views import Shape

_BOXES = ("value", "raw_value")  # How NNX variables and Linen's boxes hold their arrays.


@dataclass(frozen=True)
class Names:
    """One framework's weights, as a link knows them."""

    framework: str
    shapes: Mapping[str, Shape]
    ignored: Collection[str]
    aliases: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_torch(cls, weights: WeightMap) -> "Names":
        return cls("torch", weights.torch_shapes, set(weights.ignored_torch), weights.aliases)

    @classmethod
    def of_flax(cls, weights: WeightMap) -> "Names":
        return cls("Flax", weights.flax_shapes, set(weights.ignored_flax))

    @functools.cached_property
    def _by_spelling(self) -> dict[str, str]:
        names = {**{name: name for name in self.shapes}, **self.aliases}
        return {_spell([spelling]): name for spelling, name in names.items()}

    def find(self, path: Path) -> str | None:
        """The weight at a path. Linen's collection may be left out, and DDP's prefix left in."""
        for keys in (path, path[:-1]) if path and path[-1] in _BOXES else (path,):
            plain = _spell(keys)
            for spelling in (plain, f"params/{plain}", plain.removeprefix("module/")):
                if spelling in self._by_spelling:
                    return self._by_spelling[spelling]
        return None

    def holds_weights(self, tree: Any) -> bool:
        return is_module(tree) or any(map(self.find, trees.flatten(tree)))

    def locate(self, argument: str, container: Any) -> dict[Path, tuple[str, Any]]:
        """Each paired weight in a container, by path. Anything that does not fit raises."""
        found = {}
        for path, leaf in leaves_of(container).items():
            name = self.find(path)
            if name is None and _is_train_state(container) and path[0] == "params":
                name = self.find(path[1:])
            is_float = _weights.dtype_of(leaf) is not None
            if name is None and is_float and not _is_state(container, path, leaf):
                raise ValueError(
                    f"{argument} has {'/'.join(map(str, path))}, which the link's {self.framework} "
                    "model lacks; was the link made for another model?"
                )
            if name is not None and name not in self.ignored:
                if (shape := tuple(getattr(leaf, "shape", ()))) != self.shapes[name]:
                    raise ValueError(
                        f"{argument}'s {name} has shape {shape}, "
                        f"but the link was made for {self.shapes[name]}"
                    )
                if not is_float:
                    raise TypeError(f"{argument}'s {name} must be floating-point, got {leaf.dtype}")
                found[path] = name, leaf
        if not found:
            raise ValueError(
                f"{argument} must be the {self.framework} model or a tree of its weights, but this "
                f"{type(container).__name__} holds none of them"
            )
        return found

    def values(self, argument: str, container: Any) -> dict[str, Any]:
        """The arrays to read, by name."""
        values: dict[str, Any] = {}
        for name, leaf in self.locate(argument, container).values():
            if _weights.is_abstract(leaf):
                raise ValueError(f"{argument}'s {name} has no values")
            first = values.setdefault(name, leaf)
            if not _is_same(first, leaf):
                raise ValueError(f"the link has {name} tied, but in {argument} its copies differ")
        return values


def is_module(x: Any) -> bool:
    return _weights.is_torch_module(x) or _weights.is_nnx_module(x)


def children_of(node: Any) -> dict[Any, Any]:
    opened = trees.open_node(node)
    return {} if opened is None else dict(zip(opened[0], opened[1], strict=True))


def leaves_of(container: Any) -> dict[Path, Any]:
    if _weights.is_torch_module(container):
        return {(name,): x for name, x in _weights.torch_tensors(container).items()}
    if _weights.is_nnx_module(container):
        from flax import nnx

        container = nnx.to_pure_dict(nnx.state(container))
    return trees.flatten(container)


def _spell(keys: Any) -> str:
    return _weights.plain_name(".".join(map(str, keys))).replace(".", "/")


def _is_train_state(x: Any) -> bool:
    return not is_module(x) and hasattr(x, "params") and hasattr(x, "opt_state")


def _is_state(container: Any, path: Path, leaf: Any) -> bool:
    """Whether an unknown array is a cache or the like, which may come and go."""
    if _weights.is_torch_module(container):
        return not getattr(leaf, "_is_param", type(leaf).__name__ == "Parameter")
    if _is_train_state(container):
        return bool(path[0] != "params")
    has_collections = isinstance(container, Mapping) and "params" in container
    return 0 in leaf.shape or (has_collections and path[0] in ("cache", "intermediates"))


def _is_same(a: Any, b: Any) -> bool:
    if a is b or (hasattr(a, "data_ptr") and a.data_ptr() == b.data_ptr()):
        return True
    return np.array_equal(_weights.read(a), _weights.read(b), equal_nan=True)
