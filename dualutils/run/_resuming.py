"""A run's parts to and from a checkpoint. docs/checkpoint-format.md specifies what is stored."""

import contextlib
import copy
import functools
import itertools
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import dualutils as du
from dualutils._core import trees
from dualutils._core.backends import is_array
from dualutils._core.processes import failing_together
from dualutils._core.storage import owner_of, storage
from dualutils._core.transfers import transfer_of
from dualutils._core.types import Tree
from dualutils.run import _switching
from dualutils.run._parts import Part, objects, outline_optimizers

RECORD = "dualutils.run"
_VERSION = 1


def require_storable(parts: Mapping[str, Part]) -> None:
    """Find now what would fail the first save, or be missing from it."""
    for name, outline in outline_optimizers(parts).items():
        owned = all(member[0] is not None for group in outline["groups"] for member in group)
        if not owned and all(part.kind != "object" for part in parts.values()):
            raise ValueError(f"parts[{name!r}] moves weights that no part holds; add their model")
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            hollow = trees.map_leaves(lambda _, x: 0 if is_array(x) else x, part.state())
            try:
                du.checkpoint.save(Path(folder, "trial"), {name: hollow})
            except TypeError as error:
                raise TypeError(str(error).replace("tree[", "parts[", 1)) from None


def collect(parts: Mapping[str, Part], notes: Mapping[str, Any]) -> tuple[Tree, Tree]:
    """The checkpoint's tree, and the parts in which this process differs from the others."""
    size = du.distributed.world_size()
    with failing_together("Run.save") as meeting:
        states = {name: part.state() for name, part in parts.items()}
        models = [part.value for part in parts.values() if size > 1 and part.kind == "model"]
        meeting.layout = dict.fromkeys(parts, "a part") | {"the step": str(notes["step"])}
        meeting.note = _digest([objects().sample(model) for model in models])
    are_replicas = len(set(meeting.notes)) == 1  # Not so a pipeline's stages.
    compared = [
        k for k, part in parts.items() if size > 1 and not (part.is_shared and are_replicas)
    ]
    with failing_together("Run.save") as meeting:
        meeting.note = {name: _digest(states[name]) for name in compared}
    own = [name for name in compared if len({each[name] for each in meeting.notes}) > 1]
    for name in own:
        if any(map(_is_sharded, trees.flatten(states[name]).values())):
            raise ValueError(
                f"parts[{name!r}] holds sharded arrays beside values that differ between "
                "processes; make each of the two a part of its own"
            )
    record = {
        "version": _VERSION,
        "kinds": {name: part.kind for name, part in parts.items()},
        "optimizers": outline_optimizers(parts),
        "processes": size,
        "per_process": own,
    }
    return states | {RECORD: record | dict(notes)}, {name: states[name] for name in own}


def _is_sharded(x: Any) -> bool:
    return is_array(x) and transfer_of(x).is_global(x)


def _digest(state: Tree) -> str:
    digest = xxhash.xxh3_64()
    for x in itertools.filterfalse(_is_sharded, trees.flatten(state).values()):
        digest.update(
            storage(owner_of(x) or "numpy").fetch(x).tobytes() if is_array(x) else ascii(x).encode()
        )
    return digest.hexdigest()


def read_record(path: Path) -> dict[str, Any]:
    with du.checkpoint.open_parts(path) as file:
        if RECORD not in file:
            raise ValueError(
                f"{path} was not saved by a Run. Load it with checkpoint.load, and give the Run "
                "a folder of its own"
            )
        record: dict[str, Any] = file[RECORD]
    if record["version"] > _VERSION:
        raise ValueError(f"{path} is of a later release's Run; upgrade dualutils")
    return record


def read(path: Path, record: dict[str, Any], parts: Mapping[str, Part], link: Any) -> Tree:
    """Each part's saved state. Whatever does not fit raises, and nothing changes."""
    kinds, switches = record["kinds"], _switching.is_needed(record, parts)
    if switches and link is None:
        raise ValueError(f"{path} is of the other framework; pass link=, from du.port.match")
    for name in {**kinds, **parts}:
        kind = parts[name].kind if name in parts else kinds[name]
        if (name not in parts or name not in kinds) and not (switches and kind in _switching.LOCAL):
            cause = "is missing from" if name in parts else "was not given, but is in"
            raise ValueError(f"parts[{name!r}] {cause} {path}, whose parts are {list(kinds)}")
    outlines, states = outline_optimizers(parts), {}
    for name, part in parts.items():
        if switches and part.kind in _switching.LOCAL:
            continue
        with _naming(name, path):
            reader = functools.partial(_read_part, path, record, name)
            if name in record["per_process"] and record["processes"] != du.distributed.world_size():
                if part.kind == "generator":  # It goes on as the script has seeded it.
                    continue
                raise ValueError(
                    f"each of {record['processes']} processes had its own, so resume on as many"
                )
            if switches:
                states[name] = _switching.read(link, name, part, record, outlines, reader)
            elif kinds[name] != part.kind:
                raise ValueError(f"it is of the kind {part.kind!r}, and was {kinds[name]!r}")
            else:
                if name in outlines and name not in record["per_process"]:
                    _require_same_optimizer(outlines[name], record["optimizers"][name])
                states[name] = part.read(reader)
    return states


def _read_part(path: Path, record: Mapping[str, Any], name: str, like: Tree, **options: Any) -> Any:
    if name not in record["per_process"]:
        return du.checkpoint.load(path, only=[name], like={name: like}, **options)[name]
    others = dict.fromkeys([*record["per_process"], RECORD])
    return du.checkpoint.load_per_process(path, like=others | {name: like}, **options)[name]


def _require_same_optimizer(own: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    if own["rule"] != saved["rule"]:
        raise ValueError(f"it is {own['rule']}, and was {saved['rule']}")
    members = [
        [f"{name} in group {i}" for i, group in enumerate(x["groups"]) for _, name, *_ in group]
        for x in (own, saved)
    ]
    for ours, theirs in itertools.zip_longest(*members, fillvalue="nothing"):
        if ours != theirs:
            raise ValueError(f"it moves {ours} where it moved {theirs}")


def write(path: Path, parts: Mapping[str, Part], states: Mapping[str, Tree]) -> None:
    """The objects that may still refuse go first, and are put back if one does."""
    unsure = [name for name in states if parts[name].may_refuse]
    unsure.sort(key=lambda name: parts[name].kind == "average")  # The last is never put back.
    with contextlib.ExitStack() as undo:
        for name in unsure:
            is_last_average = name == unsure[-1] and parts[name].kind == "average"
            before = None if is_last_average else copy.deepcopy(parts[name].state())
            with _naming(name, path):
                parts[name].write(states[name])
            undo.callback(parts[name].write, before)
        undo.pop_all()
    for name in states:
        if name not in unsure:
            with _naming(name, path):
                parts[name].write(states[name])


def watch_replaced(
    given: Mapping[str, Any], parts: Mapping[str, Part]
) -> dict[str, Callable[[], bool]]:
    """For each bare array that a resume has replaced, whether the script has changed it since."""

    def has_moved(get: Callable[[], Any], before: str) -> bool:
        return (x := get()) is not None and _digest(x) != before

    return {
        name: functools.partial(has_moved, weakref.ref(x), _digest(x))
        for name, x in given.items()
        if x is not parts[name].value and is_array(x) and owner_of(x) != "jax"
        if not isinstance(x, np.generic)
    }


@contextlib.contextmanager
def _naming(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).replace("like[", "parts[", 1).partition(". A None in like")[0]
        raise ValueError(f"parts[{name!r}] does not fit {path}: {cause}") from error
