"""Reading the other framework's checkpoint of a run, through a `port` link."""

import types
from collections.abc import Callable, Mapping
from typing import Any

from dualutils._core import trees
from dualutils._core.types import Tree
from dualutils.run._parts import Nnx, Part, objects

LOCAL = ("schedule", "generator")
"""The kinds of part that have no partner in the other framework."""


def is_needed(record: Mapping[str, Any], parts: Mapping[str, Part]) -> bool:
    """Whether one side holds a torch model where the other holds an NNX object or a tree."""
    saved = record["kinds"]
    pairs = [{saved[name], part.kind} for name, part in parts.items() if name in saved]
    return {"model", "nnx"} in pairs or {"model", "tree"} in pairs


def read(
    link: Any,
    name: str,
    part: Part,
    record: dict[str, Any],
    outlines: Mapping[str, Any],
    reader: Callable[..., Tree],
) -> Tree:
    """A state for `part.write`. Nothing changes."""
    if "model" in record["kinds"].values():
        return _from_torch(link, name, part, record, reader)
    if part.kind in ("model", "average"):
        return link.to_torch(reader(None, backend="numpy"), part.state())
    if part.kind == "optimizer":
        saved = reader(None, backend="numpy")
        # A scheduler needs the number of updates, which accumulation makes less than the step.
        counts = [x for path, x in trees.flatten(saved).items() if "count" in path and not x.ndim]
        record["updates"] = max(map(int, counts), default=record["step"])
        if isinstance(saved, dict) and "opt_state" in saved:
            saved = types.SimpleNamespace(**saved)
        model, optimizer = objects().stand_in(outlines[name], part.state())
        link.optimizer_to_torch(saved, model, optimizer)
        return part.read(lambda _: optimizer.state_dict())
    if part.kind == "module" and record["kinds"][name] == "nnx":  # It boxes each array.
        boxed = reader({key: {"value": x} for key, x in part.state().items()})
        return {key: box["value"] for key, box in boxed.items()}
    return part.read(reader)


def _from_torch(
    link: Any, name: str, part: Part, record: Mapping[str, Any], reader: Callable[..., Tree]
) -> Tree:
    kind = record["kinds"][name]
    if name in record["gradients"]:
        raise ValueError("it has accumulated gradients that JAX would lose; finish that update")
    if kind == "module" and isinstance(part, Nnx):
        return reader(part.nnx.to_pure_dict(part.state()))
    if kind not in ("model", "average", "optimizer"):
        return part.read(reader)
    # The link fills an NNX object in place, so it gets a copy, which shares the arrays.
    target = part.nnx.clone(part.value) if isinstance(part, Nnx) else part.state()
    if kind == "optimizer":
        saved = reader(None)
        counts = any("step" in path for path in trees.flatten(saved["state"]))
        model, optimizer = objects().stand_in(record["optimizers"][name], saved)
        step = None if counts else record["updates"]
        filled = link.optimizer_to_flax(model, optimizer, target, step=step)
    else:
        filled = link.to_flax(reader(None, backend="numpy"), target)
    return Nnx(filled, part.nnx).state() if isinstance(part, Nnx) else filled
