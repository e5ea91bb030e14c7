"""Finding the moments and counters in any optax state, also one that was loaded as plain dicts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dualutils._core import trees
from dualutils._core.trees import Path
from dualutils.port._containers import Names, children_of

# For each of optax's states, torch's key for each field.
_STATES: dict[str, dict[str, str]] = {
    "ScaleByAdamState": {"count": "step", "mu": "exp_avg", "nu": "exp_avg_sq"},
    "ScaleByRStdDevState": {"mu": "grad_avg", "nu": "square_avg"},
    "ScaleByRStdDevWithCountState": {"count": "step", "mu": "grad_avg", "nu": "square_avg"},
    "ScaleByRmsState": {"nu": "square_avg"},
    "ScaleByRmsWithCountState": {"count": "step", "nu": "square_avg"},
    "ScaleByRssState": {"sum_of_squares": "sum"},
    "TraceState": {"trace": "momentum_buffer"},
}
_COUNTERS = ("count", "gradient_step")


class Moment(NamedTuple):
    """`leaves` has the paths and arrays by Flax name. `counter` is the path of its own counter."""

    key: str
    leaves: dict[str, tuple[Path, Any]]
    counter: Path | None
    includes_rate: bool


@dataclass
class Contents:
    moments: list[Moment] = field(default_factory=list)
    counters: dict[Path, Any] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)  # States with trees that torch has no key for.
    accumulated: list[Any] = field(default_factory=list)  # How many gradients MultiSteps holds.


def contents_of(state: Any, names: Names) -> Contents:
    contents = Contents()
    _visit(state, (), names, contents, includes_rate=False)
    return contents


def _visit(node: Any, path: Path, names: Names, found: Contents, *, includes_rate: bool) -> None:
    children = children_of(node)
    keys, count = _keys_of(node, children), None
    for name in _COUNTERS:
        for inner, leaf in trees.flatten(children.get(name)).items():
            count = (*path, name, *inner)
            found.counters[count] = leaf
    previous: list[Any] = []
    for name, child in children.items():
        if name in keys and name != "count":
            leaves = dict(_weights_in(child, (*path, name), names))
            found.moments.append(Moment(keys[name], leaves, count, includes_rate))
        elif names.holds_weights(child):
            if name == "acc_grads":
                found.accumulated += trees.flatten(children["mini_step"]).values()
            else:
                found.unknown.append(f"{type(node).__name__}.{name}")
        else:
            # optax.rmsprop applies the rate before the momentum, and torch after it.
            is_late = len(children) == 3 and len(previous) == 2 and "square_avg" in previous[0]
            _visit(child, (*path, name), names, found, includes_rate=is_late)
            previous.append(_keys_of(child, children_of(child)).values())


def _keys_of(node: Any, children: Mapping[Any, Any]) -> dict[str, str]:
    if isinstance(node, dict):
        return next((keys for keys in _STATES.values() if keys.keys() == children.keys()), {})
    return _STATES.get(type(node).__name__, {})


def _weights_in(tree: Any, path: Path, names: Names) -> Iterator[tuple[str, tuple[Path, Any]]]:
    if trees.flatten(tree):  # A mask may leave nothing.
        for inner, (name, leaf) in names.locate("the optax state", tree).items():
            yield name, ((*path, *inner), leaf)
