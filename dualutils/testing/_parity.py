"""Running a user's function everywhere, and comparing what comes back."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from dualutils._core import trees, validation
from dualutils._core.backends import BACKENDS, BackendName, installed_backends
from dualutils._core.probes import probes_for
from dualutils._core.types import Tree
from dualutils.testing._call import Call, as_host_arguments
from dualutils.testing._compare import ATOL, RTOL, Report, compare


def assert_parity(
    fn: Callable[..., Tree],
    *args: Any,
    backends: BackendName | Sequence[BackendName] | None = None,
    grad: bool = False,
    rtol: float = RTOL,
    atol: float = ATOL,
    jit: bool = True,
) -> None:
    """Raise `AssertionError` unless `fn(*args)` gives the same on each backend, eager and jitted.

    Args:
        fn: Takes any backend's arrays and returns a tree. Results must agree as in `compare`.
        *args: Arrays and lists of numbers become each backend's arrays, with float64 as float32.
            All else, tuples of numbers included, is passed as it is and held constant.
        backends: By default NumPy and each installed framework. The first is the reference.
        grad: Whether the gradients for every float array in `args` must agree too.
        rtol: The relative error allowed.
        atol: The absolute error allowed.
        jit: False leaves out `jax.jit` and `torch.compile(fullgraph=True)`.

    >>> import dualutils as du
    >>> def norm(x):
    ...     xp = du.namespace(x)
    ...     return xp.sqrt(xp.sum(x * x))
    >>> assert_parity(norm, [3.0, 4.0], grad=True, jit=False)
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    tolerance = {
        "rtol": validation.number("rtol", rtol, 0),
        "atol": validation.number("atol", atol, 0),
    }
    arguments = as_host_arguments(args)
    calls: dict[str, Call] = {}
    differentiable: dict[str, Call] = {}
    for backend in _read_backends(backends):
        probes = probes_for(backend)
        modes = {backend: Call(fn, arguments, backend)}
        if validation.flag("jit", jit) and probes.COMPILER:
            modes[probes.COMPILER] = Call(probes.jit(fn), arguments, backend)
        calls |= modes
        differentiable |= modes if probes.COMPILER else {}

    _require_two("backends", calls)
    if validation.flag("grad", grad):
        _require_two("with grad=True, backends", differentiable)
        if not next(iter(calls.values())).floats:
            raise ValueError("grad=True needs a floating-point array in args, but there is none")

    failures = _disagreements("results", calls, _result, tolerance)
    if grad:
        failures += _disagreements("gradients", differentiable, _gradients, tolerance)
    if failures:
        name = getattr(fn, "__name__", "fn")
        raise AssertionError("\n\n".join([f"{name} differs (rtol={rtol}, atol={atol})", *failures]))


def _read_backends(backends: Sequence[str] | None) -> Sequence[str]:
    if backends is None:
        return installed_backends()
    names = [backends] if isinstance(backends, str) else backends
    return [validation.choice("backends", name, BACKENDS) for name in names]


def _require_two(name: str, calls: dict[str, Call]) -> None:
    # Passing with nothing compared would look like proof.
    if len(calls) < 2:
        raise ValueError(
            f"{name} must give at least two runs to compare, got {list(calls)}. "
            "Install or name torch or JAX"
        )


def _result(call: Call) -> Tree:
    result = call.result()
    if not trees.flatten(result):
        raise ValueError(f"fn must return something to compare, got {result!r}")
    return result


def _gradients(call: Call) -> Tree:
    found = call.gradients()
    return trees.map_leaves(lambda path, _: found.get(path), call.arguments)


def _disagreements(
    what: str, calls: dict[str, Call], run: Callable[[Call], Tree], tolerance: dict[str, float]
) -> list[str]:
    outcomes = {}
    for mode, call in calls.items():
        try:
            outcomes[mode] = run(call)
        except Exception as error:
            error.add_note(f"assert_parity was computing {what} with {mode}.")
            raise
    reference, *others = outcomes
    failures = []
    for mode in others:
        report = compare(outcomes[mode], outcomes[reference], **tolerance)
        if not report:
            wrong = Report(tuple(leaf for leaf in report.leaves if leaf.problem))
            table = textwrap.indent(str(wrong), "  ")
            failures.append(f"{what} of {mode} against {reference}:\n{table}")
    return failures
