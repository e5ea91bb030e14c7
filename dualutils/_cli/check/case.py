"""One call of a utility, and its comparison with the same call in float64."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core import trees
from dualutils._core.backends import backend_of, is_array
from dualutils._core.probes import probes_for
from dualutils._core.types import Array, Tree
from dualutils.testing._call import Call, is_float_array, narrow
from dualutils.testing._compare import ATOL, RTOL, compare

_STEP = 1e-6


class Outcome(NamedTuple):
    error: float
    problem: str | None


@dataclass(frozen=True)
class Case:
    """`function(*arguments)` must give in float32 what NumPy gives in float64.

    The arguments hold float32. With `grad`, the gradient for the first must match central
    differences in float64, which owe nothing to either framework.
    """

    utility: str
    function: Callable[..., Tree]
    arguments: tuple[Tree, ...]
    _: KW_ONLY
    grad: bool = False
    reference: Callable[..., Tree] | None = None  # Where NumPy cannot run `function` itself.
    needs_framework: bool = False
    rtol: float = RTOL
    atol: float = ATOL

    def call(self, *arguments: Tree) -> Tree:
        return self.function(*arguments)

    def runs_on(self, backend: str) -> bool:
        return not self.needs_framework or _is_framework(backend)

    def run(self, backend: str, like: Array) -> Outcome:
        """Never raises: one broken utility must not hide the state of the others."""
        call = Call(self.call, self.arguments, backend, like=like, varied=1)
        try:
            found, expected = {"result": call.result()}, {"result": self._result}
            if self.grad and _is_framework(backend):
                found["gradient"], expected["gradient"] = [*call.gradients().values()], self._slopes
            _require_backend(found, backend)
            worst = compare(found, expected, rtol=self.rtol, atol=self.atol).leaves[0]
        except Exception as error:
            return failure(error)
        where = trees.describe(worst.path[0], worst.path[1:])
        return Outcome(worst.error, worst.problem and f"{where}: {worst.problem}")

    @functools.cached_property
    def _in_float64(self) -> Call:
        def widen(_: trees.Path, leaf: Any) -> Any:
            return leaf.astype(np.float64) if is_array(leaf) and leaf.dtype == np.float32 else leaf

        arguments = trees.map_leaves(widen, self.arguments)
        return Call(self.reference or self.call, arguments, "numpy", varied=1)

    @functools.cached_property
    def _result(self) -> Tree:
        # Rounded at the very end, so that it also says which dtypes to expect.
        result = self._in_float64.result()
        return trees.map_leaves(lambda _, x: narrow(x) if is_array(x) else x, result)

    @functools.cached_property
    def _slopes(self) -> list[NDArray[Any]]:
        call = self._in_float64
        (x,) = call.floats.values()
        nudges = _STEP * np.eye(x.size).reshape(x.size, *x.shape)
        rises = np.array([call.objective(x + h) - call.objective(x - h) for h in nudges])
        return [narrow(rises.reshape(x.shape) / (2 * _STEP))]


def failure(error: Exception) -> Outcome:
    return Outcome(math.inf, f"{type(error).__name__}: {' '.join(str(error).split())}")


def _is_framework(backend: str) -> bool:
    return probes_for(backend).COMPILER is not None


def _require_backend(results: Tree, backend: str) -> None:
    for path, leaf in trees.flatten(results).items():
        if is_array(leaf) and backend_of(leaf).name != backend:
            name = trees.describe(path[0], path[1:])
            raise TypeError(f"{name} came back as a {backend_of(leaf).name} array")


@dataclass(frozen=True)
class Step(Case):
    """A call that a training step makes, so it must also compile, and never wait or upload.

    With `init`, the call is `function(init(arguments[0]), *arguments)`. Arrays in
    `arguments` are traced, and all else is constant. `capturable` is False for a call that
    refuses to be captured in a CUDA graph.
    """

    init: Callable[[Array], Tree] | None = field(default=None, kw_only=True)
    capturable: bool = field(default=True, kw_only=True)

    def start(self, arguments: tuple[Tree, ...]) -> tuple[Tree, ...]:
        """The arguments of `function`: these, after a new state if it takes one."""
        if self.init is None:
            return arguments
        like = next(iter(trees.flatten(arguments[0]).values()))
        state = self.init(arguments[0])
        return as_precise_as(like, state) if is_float_array(like) else state, *arguments

    def call(self, *arguments: Tree) -> Tree:
        return self.function(*self.start(arguments))


class Inputs:
    """Seeded float32 data. NumPy promises that `RandomState` never changes its stream."""

    def __init__(self) -> None:
        self._random = np.random.RandomState(0)

    def normal(self, *shape: int) -> NDArray[np.float32]:
        return self._random.standard_normal(shape).astype(np.float32)

    def between(self, low: float, high: float, *shape: int) -> NDArray[np.float32]:
        return self._random.uniform(low, high, shape).astype(np.float32)

    def below(self, limit: int, *shape: int) -> NDArray[np.int64]:
        return self._random.randint(0, limit, shape, np.int64)

    def mask(self, size: int) -> NDArray[np.bool_]:
        return self.below(4, size) > 0

    def tied(self, *shape: int) -> NDArray[np.float32]:
        """Halves, so with many ties and both zeros, and a few NaNs of either sign."""
        values = (np.round(2 * self.normal(*shape)) / 2).astype(np.float32)
        values.flat[3::41], values.flat[7::43] = np.nan, -np.nan
        return values


def as_precise_as(x: Array, state: Tree) -> Tree:
    """States start in float32, which would hold the float64 run back."""

    def cast(_: trees.Path, leaf: Array) -> Array:
        is_float = leaf.dtype == du.namespace(leaf).float32
        return du.asarray(leaf, dtype=x.dtype) if is_float else leaf

    return trees.map_leaves(cast, state)
