"""What the adapters need in order to hold any average: the library's, or a user's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dualutils._core import trees, upgrades, validation
from dualutils._core.backends import backend_of, is_array
from dualutils._core.files import StrPath
from dualutils._core.types import Array, Tree
from dualutils.ema import _snapshots
from dualutils.ema._average import EMA
from dualutils.ema._base import ScheduledAverage
from dualutils.ema._power import PostHocEMA, PowerEMA


class Average(Protocol):
    """What `ModelEMA`, `track_ema` and the trainers' callbacks take. Write one to use your own.

    Its state is a NamedTuple, or another tree, with the averaged weights as `state.average`.
    """

    def init(self, params: Tree, /) -> Any:
        """The state before any update, for the tree of weights `params`."""

    def update(self, state: Any, params: Tree, /) -> Any:
        """The `state` after one more optimiser step, which gave the weights `params`."""


def as_settings(ema: float | Average | None, step: Any = None) -> Any:
    """The adapters take a decay, an average, or None for the default of the state at `step`."""
    if ema is None:
        return EMA(0.9999) if upgrades.has_first_defaults(step) else PowerEMA()
    is_average = all(callable(getattr(ema, name, None)) for name in ("init", "update"))
    if is_average and not isinstance(ema, type):
        return ema
    if not isinstance(ema, (int, float)) and not is_array(ema):
        raise TypeError(f"ema must be a decay, or an average such as PowerEMA(), got {ema!r}")
    return EMA(validation.number("ema", ema, 0, 1))


def as_buffers(buffers: str | None, step: Any = None) -> str:
    """The argument as given, or the default of the state at `step`."""
    if buffers is None:
        return "copy" if upgrades.has_first_defaults(step) else "statistics"
    return validation.choice("buffers", buffers, ("copy", "average"))


def require_updated(step: Array) -> None:
    """Before `copy_to`, which cannot be undone."""
    if int(step) == 0:
        raise RuntimeError(
            "this ModelEMA was never updated, so copy_to would put back the initial weights. Call "
            "update(model) after each optimiser step. To copy those weights all the same, pass "
            "average=ema.state_dict()['average']"
        )


def is_scheduled(settings: Any) -> bool:
    """Whether `settings._move` says all that it does, so that an adapter may move the arrays."""
    kind = type(settings)
    return kind.update is ScheduledAverage.update and kind.init is ScheduledAverage.init


class Parts(NamedTuple):
    """A state, taken apart so that an adapter can keep the averages in its own way."""

    averages: list[Tree]
    step: Array
    rest: Tree = None  # A user's own state, with None for its average.


def take_apart(settings: Any, state: Any, step: Array, inputs: Sequence[Array]) -> Parts:
    """`step` serves for a user's own state. That is made to share no array with `inputs`."""
    if isinstance(settings, ScheduledAverage) and type(state) is settings._state_type():
        averages, own = settings._open(state)
        return Parts(averages, backend_of(step).xp.astype(own, step.dtype))
    if not hasattr(state, "average") or trees.open_node(state) is None:
        raise TypeError(
            f"the state of {type(settings).__name__} must be a NamedTuple or a dataclass with an "
            f"`average`, got {type(state).__name__}"
        )
    # The adapter's arrays and the model's change in place, or are donated.
    borrowed = {id(x) for x in inputs}
    rest = trees.map_leaves(
        lambda _, x: backend_of(x).copy(x) if id(x) in borrowed else x, _with_average(state, None)
    )
    return Parts([state.average], step, rest)


def put_together(settings: Any, parts: Parts) -> Any:
    if parts.rest is None:
        return settings._state(parts.averages, backend_of(parts.step).counter(parts.step))
    return _with_average(parts.rest, parts.averages[0])


def _with_average(state: Any, average: Tree) -> Any:
    """Where `average` is a property, the state stays as it is."""
    opened = trees.open_node(state)
    assert opened is not None
    keys, children, rebuild = opened
    return rebuild([average if k == "average" else x for k, x in zip(keys, children, strict=True)])


def update_parts(settings: Any, parts: Parts, params: dict[str, Array]) -> Parts:
    """Run the `update` of a user's own average."""
    state = settings.update(put_together(settings, parts), params)
    inputs = [*params.values(), *parts.averages[0].values()]
    moved = take_apart(settings, state, parts.step + 1, inputs)
    for average in moved.averages:
        trees.require_same_shapes(
            "average", trees.flatten(average), "params", trees.flatten(params)
        )
    return moved


def extra_entries(others: Sequence[Tree], rest: Tree) -> dict[str, Any]:
    """What a `ModelEMA`'s state dict holds beside "average" and "step"."""
    entries = {"others": list(others)} if others else {}
    return entries if rest is None else {**entries, "state": _as_dicts(rest)}


def _as_dicts(tree: Tree) -> Tree:
    """The same paths with no class of the user's, which `torch.load` would refuse."""
    if (opened := trees.open_node(tree)) is None:
        return tree
    return {k: _as_dicts(x) for k, x in zip(opened[0], opened[1], strict=True) if x is not None}


def restore_rest(rest: Tree, given: dict[trees.Path, Any], place: Any) -> Tree:
    """`rest` with the values of a flattened state dict; `place(value, like)` makes each array."""

    def restore(path: trees.Path, own: Any) -> Any:
        value = given["state", *path]
        if is_array(own):
            return place(value, own)
        return value.item() if is_array(value) else value

    return trees.map_leaves(restore, rest)


def snapshot_model(
    settings: Any,
    state: dict[str, Any],
    resumed_at: int | None,
    directory: StrPath,
    dtype: Any,
    collective: bool,
    goes_on: bool = False,
) -> Path:
    """Write the state dict of a `ModelEMA` as a snapshot."""
    if not isinstance(settings, PostHocEMA):
        raise TypeError(
            f"snapshots need ModelEMA(model, PostHocEMA()), but this keeps {settings!r}"
        )
    contents = _snapshots.Contents(
        settings.sigma_rels,
        settings.every,
        [state["average"], *state.get("others", ())],
        state["step"],
        frozenset([(name,) for name in state["copied"]]),
        resumed_at,
        goes_on,
    )
    return _snapshots.write(directory, contents, dtype, collective)
