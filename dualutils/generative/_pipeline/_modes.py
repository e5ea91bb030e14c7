"""Running a user's extractor with its networks in evaluation mode.

In training mode BatchNorm scales each batch by its own statistics, which hides the very difference
that a score is to measure, and overwrites the statistics that it had learnt.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dualutils._core.types import Array

# What `eval()` sets, by the home of each `Module` class. Calling it could also fold in adapters.
_FLAGS = {
    "torch.nn": {"training": False},
    "flax.nnx": {"deterministic": True, "use_running_average": True},
}
_MOST_HOPS = 8  # References from the extractor to a network, or from a network to its layers.


def in_evaluation_mode(extractor: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`extractor`, with each network that it holds or names switched for the length of a call."""
    flags = [
        (layer, name, wanted)
        for layer, kind in _layers(extractor)
        for name, wanted in _FLAGS[kind].items()
        if hasattr(layer, name)
    ]

    def extract(batch: Array) -> Any:
        before = [(layer, name, getattr(layer, name)) for layer, name, _ in flags]
        try:
            for flag in flags:
                setattr(*flag)
            return extractor(batch)
        finally:
            for flag in before:
                setattr(*flag)

    return extract


def _layers(extractor: Any) -> Iterator[tuple[Any, str]]:
    bases = {kind: sys.modules[kind].Module for kind in _FLAGS if sys.modules.get(kind)}
    seen, waiting = {}, deque([(extractor, 0), (type(extractor).__call__, 0)])
    while bases and waiting:
        value, hops = waiting.popleft()
        if id(value) in seen or issubclass(type(value), (type, ModuleType)):
            continue
        seen[id(value)] = value
        for kind, base in bases.items():
            if issubclass(type(value), base):
                hops = 0
                yield value, kind
        if hops < _MOST_HOPS:
            waiting.extend((x, hops + 1) for x in _held_by(value) if gc.is_tracked(x))


def _held_by(value: Any) -> list[Any]:
    if type(value) is not FunctionType:
        return gc.get_referents(value)
    names = set(_names_in(value.__code__))
    named = [value.__globals__.get(name) for name in names]
    named += [vars(x).get(name) for x in named if type(x) is ModuleType for name in names]
    return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
