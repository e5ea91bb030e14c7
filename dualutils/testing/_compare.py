"""Comparing two trees, leaf by leaf, whatever their backends."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import trees, validation
from dualutils._core.backends import backend_of, is_array, load_backend
from dualutils._core.terminal import format_table
from dualutils._core.transfers import transfer_of
from dualutils._core.types import Tree

RTOL, ATOL = 1e-4, 1e-5

_MISSING = object()


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One pair of leaves.

    Attributes:
        path: The keys that lead to the pair.
        error: The largest `|a - b|`; infinite for leaves that cannot be compared.
        relative_error: The largest `|a - b| / |b|`, likewise.
        problem: Why they do not agree, or None if they do.
    """

    path: tuple[Any, ...]
    error: float = math.inf
    relative_error: float = math.inf
    problem: str | None


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `compare`. It is true if every leaf agrees, and prints as a table.

    Attributes:
        leaves: A `Difference` for each path, the worst first.
    """

    leaves: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        """Whether every leaf agrees."""
        return all(leaf.problem is None for leaf in self.leaves)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [
            [
                trees.describe("", leaf.path) or "(root)",
                f"{leaf.error:.3g}",
                f"{leaf.relative_error:.3g}",
                leaf.problem or "ok",
            ]
            for leaf in self.leaves
        ]
        return format_table(["leaf", "error", "relative", "result"], rows)


def compare(a: Tree, b: Tree, *, rtol: float = RTOL, atol: float = ATOL) -> Report:
    """Report each leaf's error: those that disagree first, then by falling error.

    Leaves pair by path, and agree if their shapes and dtypes match and their values do. Floats
    need `|a - b| <= atol + rtol * |b|`, with NaN equal to NaN; all else must be equal. Each
    framework's index integer (int64, but int32 in JAX) counts as the same dtype.

    Args:
        a: A tree of any backend's arrays, numbers and other values.
        b: The tree to compare it with, whose values are the reference.
        rtol: The error allowed, relative to each value of `b`.
        atol: The absolute error allowed beside that.

    >>> import torch
    >>> ported = {"bias": torch.zeros(2), "weight": torch.tensor([1.0, 2.5])}
    >>> compare(ported, {"bias": np.zeros(2, "float32"), "weight": np.float32([1.0, 2.0])})
    leaf        error  relative  result
    ['weight']  0.5    0.25      1 of 2 values differ; the worst, at [1], is 2.5 against 2.0
    ['bias']    0      0         ok
    """
    rtol, atol = validation.number("rtol", rtol, 0), validation.number("atol", atol, 0)
    first, second = trees.flatten(a), trees.flatten(b)
    differences = [
        _compare_leaves(path, first.get(path, _MISSING), second.get(path, _MISSING), rtol, atol)
        for path in first | second
    ]
    return Report(tuple(sorted(differences, key=lambda d: (d.problem is None, -d.error))))


def _compare_leaves(path: trees.Path, a: Any, b: Any, rtol: float, atol: float) -> Difference:
    if a is _MISSING or b is _MISSING:
        return Difference(
            path=path, problem=f"only in the {'second' if a is _MISSING else 'first'}"
        )
    x, y = _on_host(a), _on_host(b)
    if x is None or y is None:
        if x is y and np.array_equal(a, b):
            return Difference(path=path, error=0.0, relative_error=0.0, problem=None)
        return Difference(path=path, problem=f"{a!r:.40} against {b!r:.40}")
    if x.shape != y.shape:
        return Difference(path=path, problem=f"shape {x.shape} against {y.shape}")

    error, relative, wrong = _errors(x, y, rtol, atol)
    problems = []
    if not _same_dtype(a, b, x, y):
        problems.append(f"dtype {x.dtype} against {y.dtype}")
    if wrong.any():
        worst = np.unravel_index(np.where(wrong, error, -1).argmax(), x.shape)
        where = (
            f"{wrong.sum()} of {x.size} values differ; the worst, at {list(map(int, worst))}, is "
        )
        problems.append(f"{where if x.ndim else ''}{x[worst]!s} against {y[worst]!s}")
    return Difference(
        path=path,
        error=float(error.max(initial=0)),
        relative_error=float(relative.max(initial=0)),
        problem="; ".join(problems) or None,
    )


def _on_host(leaf: Any) -> NDArray[Any] | None:
    """A leaf's numbers, or None if it holds something else."""
    if not is_array(leaf) and not isinstance(leaf, (int, float, complex)):
        return None
    array = transfer_of(leaf).export(leaf)[0]
    return None if _kind(array) == "other" else array


def _kind(array: NDArray[Any]) -> str:
    return load_backend("numpy").kind(array)


@np.errstate(all="ignore")
def _errors(x: NDArray[Any], y: NDArray[Any], rtol: float, atol: float) -> tuple[Any, Any, Any]:
    """For each element: the error, the relative error, and whether that is too much."""
    kinds = {_kind(x), _kind(y)}
    if kinds <= {"bool", "int"}:
        wrong = np.asarray(x != y)
        # In Python's integers, since float64 cannot tell large ones apart.
        error = np.zeros(x.shape)
        error[wrong] = abs(x[wrong].astype(object) - y[wrong].astype(object))
    else:
        x, y = (z.astype(np.complex128 if "complex" in kinds else np.float64) for z in (x, y))
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        error = np.where(same, 0.0, np.where(np.isnan(x - y), np.inf, np.abs(x - y)))
        wrong = ~same & (np.isinf(error) | (error > atol + rtol * np.abs(y)))
    relative = error / np.abs(y.astype(np.complex128))
    return error, np.where((error == 0) | np.isinf(error), error, relative), wrong


def _same_dtype(a: Any, b: Any, x: NDArray[Any], y: NDArray[Any]) -> bool:
    if not (is_array(a) and is_array(b)):  # A Python number has a kind, but no width.
        return _kind(x) == _kind(y)
    return x.dtype == y.dtype or (_is_index(a) and _is_index(b))


def _is_index(array: Any) -> bool:
    return bool(array.dtype == backend_of(array).find_dtype("int64"))
