"""Filling one framework's container from the other's, a weight at a time."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from dualutils._core import trees, validation
from dualutils._core.trees import Path
from dualutils.port import _containers, _folders, _recipes, _weights
from dualutils.port._containers import Names, children_of
from dualutils.port._recipes import WeightMap
from dualutils.port._views import Values
from dualutils.port._weights import Deferred


class Direction(NamedTuple):
    weights: WeightMap
    source: Names
    target: Names
    sources_of: Callable[[str], list[str]]
    build: Callable[..., Values]

    @classmethod
    def to_flax(cls, weights: WeightMap) -> "Direction":
        names = Names.of_torch(weights), Names.of_flax(weights)
        return cls(weights, *names, weights.sources_of_flax, weights.flax_weight)

    @classmethod
    def to_torch(cls, weights: WeightMap) -> "Direction":
        names = Names.of_flax(weights), Names.of_torch(weights)
        return cls(weights, *names, weights.sources_of_torch, weights.torch_weight)

    def keeps_order(self, name: str) -> bool:
        """Whether a target's weight is one of the source's, element for element."""
        is_torch = self.target.framework == "torch"
        pieces = (self.weights.by_torch if is_torch else self.weights.by_flax).get(name, ())
        shapes = self.target.shapes[name], self.source.shapes[self.sources_of(name)[0]]
        plain = [p.size for p in pieces if p.flax[1:] == p.torch[1:] and not (p.shift or p.added)]
        return len(pieces) == 1 and all(plain == [math.prod(shape)] for shape in shapes)

    def is_statistic(self, name: str) -> bool:
        """Whether a target's weight is one that a tree of parameters lacks."""
        torch = [name] if self.target.framework == "torch" else self.sources_of(name)
        return set(torch) <= set(self.weights.buffers)


def convert(direction: Direction, source: Any, target: Any, gradients: bool) -> Any:
    """Everything is checked before the first weight is written."""
    gradients = validation.flag("gradients", gradients)
    if isinstance(source, str | PathLike):
        with _folders.reading(source, direction.weights, direction.source) as arrays:
            return convert(direction, arrays, target, gradients)
    source = source.state_dict() if _is_model_ema(source) else source
    if _is_model_ema(target):
        target.load_state_dict(_convert_average(direction, source, target.state_dict()))
        return target
    if _is_average(direction.target, target):
        return _convert_average(direction, source, target)
    if _is_average(direction.source, source):
        source = children_of(source)["average"]
    return _fill(direction, source, target, linear=gradients, partial=gradients)


def _fill(direction: Direction, source: Any, target: Any, *, linear: bool, partial: bool) -> Any:
    given = direction.source.values("source", source)
    folder = target if isinstance(target, str | PathLike) else None
    if target is None or folder is not None:
        target = _blank(direction, given, partial)
    slots = direction.target.locate("target", target)
    templates = dict(slots.values())
    for name, key in ((n, k) for n in templates for k in direction.sources_of(n) if k not in given):
        raise ValueError(f"source lacks {key}, from which target's {name} is made")
    if not partial:
        _require_whole(direction, templates, _containers.is_module(target))
    if linear:
        direction.weights.require_no_copies()
    elif direction.source.framework == "Flax":
        _require_equal_copies(direction.weights, given)
    else:
        for name in (name for name in direction.weights.zero if name in given):
            if direction.weights.would_lose(name, _weights.read(given[name])):
                cause = "has a b_hn that is not zero, which Flax's GRU lacks"
                raise ValueError(f"source's {name} {cause}")

    # The layers of a stack follow each other, so that it is read once.
    slots = dict(sorted(slots.items(), key=lambda slot: direction.sources_of(slot[1][0])))
    most = max(len(direction.sources_of(name)) for name in templates)
    uses = Counter(source for name in templates for source in direction.sources_of(name))

    @functools.lru_cache(most if direction.source.framework == "Flax" else 0)
    def read_stack(name: str) -> Values:
        return _weights.read(given[name])

    def read(name: str) -> Values:
        return read_stack(name) if uses[name] > 1 else _weights.read(given[name])

    def compute(name: str, like: Any, **out: Values) -> Values:
        return direction.build(name, read, _weights.dtype_of(like), linear=linear, **out)

    # A user's functions may fail, so they run first.
    custom = direction.weights.custom.keys()
    early = {
        name: compute(name, like)
        for name, like in templates.items()
        if not custom.isdisjoint([name, *direction.sources_of(name)])
    }
    templates.clear()

    def build(name: str, like: Any) -> Any:
        if folder is not None and direction.keeps_order(name):  # The largest, a table, often does.
            return read(direction.sources_of(name)[0])
        return _weights.place_like(early[name] if name in early else compute(name, like), like)

    if folder is not None:
        arrays = {
            "/".join(map(str, path)): Deferred(x.shape, x.dtype, functools.partial(build, name, x))
            for path, (name, x) in slots.items()
        }
        _folders.write(folder, arrays, direction.weights, direction.target)
        return folder
    if _weights.is_torch_module(target):
        import torch

        for name in (name for name, x in slots.values() if x.is_meta):
            raise ValueError(f"target's {name} is on the meta device; call to_empty() on it first")
        for name, x in {id(x): (name, x) for name, x in slots.values()}.values():
            if name not in early and _weights.is_host_memory(x):
                compute(name, x, out=_weights.read(x))
                torch.autograd.graph.increment_version(x)
            else:
                x.detach().copy_(build(name, x))
    elif _weights.is_nnx_module(target):
        from flax import nnx

        for path in list(slots):  # Each old array is let go of as the new one arrives.
            nnx.update(target, nnx.traversals.unflatten_mapping({path: build(*slots.pop(path))}))
    else:
        return trees.map_leaves(lambda path, x: build(*slots[path]) if path in slots else x, target)
    return target


def _require_whole(direction: Direction, held: Collection[str], is_module: bool) -> None:
    for name in (name for name in direction.target.shapes if name not in held):
        if name not in direction.target.ignored and (is_module or not direction.is_statistic(name)):
            raise ValueError(f"target lacks {name}; was the link made for another model?")


def _require_equal_copies(weights: WeightMap, given: Mapping[str, Any]) -> None:
    for name in weights.copied:
        sources, first = [n for n in weights.sources_of_torch(name) if n in given], None
        for source in sources:
            pieces = [piece for piece in weights.by_torch[name] if piece.flax.weight == source]
            value = np.empty(weights.torch_shapes[name], _weights.dtype_of(given[source]))
            _recipes.to_torch(pieces, value, lambda key: _weights.read(given[key]), linear=False)
            if not np.array_equal(first := value if first is None else first, value):
                raise ValueError(
                    f"torch ties {name}, but source's {' and '.join(sources)} differ. Untie it in "
                    "torch, as tie_word_embeddings=False does, and match again"
                )


def _blank(direction: Direction, given: Mapping[str, Any], partial: bool) -> dict[Any, Any]:
    """A state dict, or nested dicts for Flax, of NumPy arrays that take no memory."""
    names, tree = direction.target, dict[Any, Any]()
    for spelling in (*names.shapes, *names.aliases):
        name = names.aliases.get(spelling, spelling)
        if name in names.ignored:
            continue
        sources = [given[source] for source in direction.sources_of(name) if source in given]
        if sources or not (partial or direction.is_statistic(name)):
            dtype = _weights.dtype_of(sources[0]) if sources else np.float32
            is_flax = names.framework == "Flax"
            *parents, last = direction.weights.flax_paths[name] if is_flax else [spelling]
            node = tree
            for key in parents:
                node = node.setdefault(key, {})
            node[last] = np.broadcast_to(np.zeros((), dtype), names.shapes[name])
    return tree


def _is_model_ema(x: Any) -> bool:
    return all(hasattr(x, method) for method in ("applied", "state_dict", "load_state_dict"))


def _is_average(names: Names, x: Any) -> bool:
    """Whether this is a `ModelEMA`'s state dict, or the state of a `du.ema` average."""
    return (
        not _containers.is_module(x) and "average" in children_of(x) and not names.holds_weights(x)
    )


def _convert_average(direction: Direction, source: Any, target: Any, path: Path = ()) -> Any:
    """Convert each tree of weights in an average's state, and copy its counters."""
    if not path and not _is_average(direction.source, source):
        raise TypeError("only another average can fill an average; make a new one from the model")
    if direction.target.holds_weights(target):
        _require_all_averaged(direction, source, target)
        return _fill(direction, source, target, linear=False, partial=True)
    opened, theirs = trees.open_node(target), children_of(source)
    if opened is None and not theirs:
        if not hasattr(target, "dtype") or math.prod(np.shape(source)) != math.prod(target.shape):
            return source
        dtype = _weights.dtype_of(target) or str(target.dtype).removeprefix("torch.")
        return _weights.place_like(np.array(_weights.read(source), dtype), target)
    if opened is None or set(opened[0]) != set(theirs):
        raise ValueError(
            f"the two averages are of different kinds: {trees.describe('source', path)} holds "
            f"{list(theirs)}, and target's {list(children_of(target))}"
        )
    pairs = zip(opened[0], opened[1], strict=True)
    return opened[2]([_convert_average(direction, theirs[k], x, (*path, k)) for k, x in pairs])


def _require_all_averaged(direction: Direction, source: Any, target: Any) -> None:
    """An average that the target has no place for would be lost."""
    names = {name for name, _ in direction.target.locate("target", target).values()}
    used = {source for name in names for source in direction.sources_of(name)}
    reverse = Direction.to_flax if direction.target.framework == "torch" else Direction.to_torch
    for name in direction.source.values("source", source):
        if name not in used and not reverse(direction.weights).is_statistic(name):
            raise ValueError(f"source averages {name}, and target does not; compare trainable_only")
