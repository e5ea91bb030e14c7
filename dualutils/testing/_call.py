"""One call of a function, repeated on any backend with equal arguments."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import trees
from dualutils._core.backends import backend_of, is_array, load_backend, use_backend
from dualutils._core.probes import probes_for
from dualutils._core.types import Array, Tree

_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.complex128): np.complex64}


class Call:
    """`function(*arguments)` on one backend, on `like`'s device if that is given.

    The arguments hold NumPy arrays. Each run gets its own copies, which it may overwrite.
    `floats` are the arrays to differentiate by: those in the first `varied` arguments, or in all.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Tree, ...],
        backend: str,
        *,
        like: Array = None,
        varied: int | None = None,
    ) -> None:
        self._function, self.arguments = function, arguments
        self._backend, self._like = load_backend(backend), like
        leaves = trees.flatten(arguments[:varied])
        self.floats = {path: leaf for path, leaf in leaves.items() if is_float_array(leaf)}

    def result(self) -> Tree:
        return self._run({})

    def objective(self, *floats: Array) -> Array:
        """A weighted sum of the float results, as a function of the float arguments.

        The weights are random, because a plain sum hides the gradient of a softmax or a
        normalisation. They depend only on a result's path and shape, so all backends share them.
        """
        results = trees.flatten(self._run(dict(zip(self.floats, floats, strict=True))))
        terms = [
            self._backend.xp.sum(self._backend.widen(y) * self._place(path, _weights(path, y)))
            for path, y in results.items()
            if is_float_array(y) and backend_of(y) is self._backend
        ]
        if not terms:
            raise ValueError("grad=True needs fn to return a floating-point array, but it has none")
        return sum(terms[1:], terms[0])

    def gradients(self) -> dict[trees.Path, Array]:
        """The gradient of `objective` for each float argument, by its path."""
        floats = [self._place(path, x) for path, x in self.floats.items()]
        found = probes_for(self._backend.name).gradients(self.objective, floats)
        return dict(zip(self.floats, found, strict=True))

    def _run(self, given: dict[trees.Path, Array]) -> Tree:
        def argument(path: trees.Path, leaf: Any) -> Any:
            if path in given:
                return given[path]
            return self._place(path, leaf) if is_array(leaf) else leaf

        with use_backend(self._backend.name):
            return self._function(*trees.map_leaves(argument, self.arguments))

    def _place(self, path: trees.Path, values: NDArray[Any]) -> Array:
        array = self._backend.adopt(trees.describe("args", path), np.array(values))
        return array if self._like is None else self._backend.move(array, self._like)


def as_host_arguments(arguments: Sequence[Any]) -> tuple[Tree, ...]:
    """Make each array, column and list of numbers a NumPy array, with floats at most 32 bits."""
    return tuple(_as_host(f"args[{i}]", argument) for i, argument in enumerate(arguments))


def _as_host(name: str, node: Tree) -> Tree:
    if is_array(node):
        return narrow(backend_of(node).to_numpy(node))
    if _is_list_of_numbers(node) or hasattr(node, "__array__"):
        return narrow(load_backend("numpy").adopt(name, node))
    if trees.is_record(node) and not any(map(is_array, trees.flatten(node).values())):
        return node  # Settings, whose lists of numbers are not data.
    opened = trees.open_node(node)
    if opened is None:
        return node
    keys, children, rebuild = opened
    pairs = zip(keys, children, strict=True)
    return rebuild([_as_host(f"{name}[{key!r}]", child) for key, child in pairs])


def _is_list_of_numbers(node: Any) -> bool:
    return (
        isinstance(node, list)
        and len(node) > 0
        and all(isinstance(x, (int, float, np.generic)) or _is_list_of_numbers(x) for x in node)
    )


def narrow(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(_NARROWER.get(array.dtype, array.dtype))


def is_float_array(leaf: Any) -> bool:
    return is_array(leaf) and backend_of(leaf).kind(leaf) == "float"


def _weights(path: trees.Path, result: Array) -> NDArray[np.float32]:
    random = np.random.default_rng(zlib.crc32(repr(path).encode()))
    return random.uniform(0.5, 1.5, tuple(result.shape)).astype(np.float32)
