"""Merging every process's own metric states."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import processes, transfers, trees
from dualutils._core.backends import is_array, load_backend, use_backend
from dualutils._core.types import Tree
from dualutils.distributed import _wire

# A state may widen with what it has seen, so a rank that saw nothing holds the narrow dtype.
_WIDER: dict[Any, np.dtype[Any]] = {
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.int32): np.dtype(np.int64),
}


class _Bundle(NamedTuple):
    """States of one metric and one kind, which travel, and if possible merge, as one."""

    metric: Any
    paths: list[trees.Path]
    states: list[Any]


def sync(metric: Any, state: Tree) -> Tree:
    """The merge of all processes' states, in rank order. Every process must call it.

    A state that was updated with `across` is already merged, and must not be synced. One made of
    arrays that span the processes is returned as it is.

    Args:
        metric: Anything with `merge(a, b)`; or a dict, list or tuple of such, to sync many at once.
        state: This process's state, or the same container of states. It is left as it was.

    Returns:
        The merged state, on `state`'s backend and device. A field that has 64 bits on some ranks
        and 32 on others is merged in 64.

    Raises:
        ValueError: On every rank, if their metrics, settings or shapes differ.

    >>> from dualutils.metrics import Mean
    >>> metrics, states = {"loss": Mean()}, {"loss": Mean().update(Mean().init(), [1.0, 3.0])}
    >>> Mean().compute(sync(metrics, states)["loss"])
    2.0
    """
    with processes.failing_together("sync") as meeting:
        pairs: dict[trees.Path, tuple[Any, Any]] = {}
        _pair_up(metric, state, (), pairs)
        bundles = _bundle(pairs)
        exports = [_export(bundle) for bundle in bundles]
        for bundle, fields in zip(bundles, exports, strict=True):
            name = trees.describe("state", bundle.paths[0])
            meeting.layout[name] = f"{_describe(bundle.metric)} at {bundle.paths}"
            for path, x in fields.items():
                kind = x.dtype.name[:-2] if _widened(x.dtype) in _WIDER.values() else None
                shape = _wire.describe(x.dtype, kind, x.shape[:-1])
                meeting.layout[trees.describe(name, path)] = shape
        arrays = [x for fields in exports for x in fields.values()]
        meeting.note = hex(sum(1 << i for i, x in enumerate(arrays) if x.itemsize == 8))

    wide = functools.reduce(int.__or__, [int(note, 16) for note in meeting.notes])
    arrays = [
        x.astype(_widened(x.dtype), copy=False) if wide >> i & 1 else x
        for i, x in enumerate(arrays)
    ]
    sizes = [x.nbytes for x in arrays]
    received = _wire.all_gather(arrays, _wire.buffer_size(sizes))
    stacks = (
        received[:, start : start + x.nbytes].view(x.dtype).reshape(len(received), *x.shape)
        for start, x in zip(_wire.offsets(sizes), arrays, strict=False)
    )
    merged: dict[trees.Path, Any] = {}
    for bundle, fields in zip(bundles, exports, strict=True):
        if fields:
            results = _merge(bundle, {path: next(stacks) for path in fields})
            merged.update(zip(bundle.paths, results, strict=True))
    return _replace(state, (), pairs, merged)


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _WIDER.get(dtype, dtype)


def _describe(metric: Any) -> str:
    """Its class, and the settings that this library declares: a user's own may differ by rank."""
    ours = [kind for kind in type(metric).__mro__ if kind.__module__.startswith("dualutils.")]
    declared = next(filter(dataclasses.is_dataclass, ours), None)
    names = [x.name for x in dataclasses.fields(declared) if x.compare] if declared else []
    settings = ", ".join(f"{name}={getattr(metric, name)!r}" for name in names)
    return f"{type(metric).__name__}({settings})"


def _pair_up(
    metric: Any, state: Tree, path: trees.Path, pairs: dict[trees.Path, tuple[Any, Any]]
) -> None:
    if hasattr(metric, "merge"):
        pairs[path] = metric, state
        return
    metrics, states = trees.open_node(metric), trees.open_node(state)
    if metrics is None:
        name = trees.describe("metric", path)
        raise TypeError(f"{name} must have a merge method, got {type(metric).__name__}")
    if states is None or set(metrics[0]) != set(states[0]):
        raise ValueError(
            f"{trees.describe('state', path)} must have the keys of its metrics, {metrics[0]}, "
            f"got {type(state).__name__ if states is None else states[0]}"
        )
    by_key = dict(zip(states[0], states[1], strict=True))
    for key, child in zip(metrics[0], metrics[1], strict=True):
        _pair_up(child, by_key[key], (*path, key), pairs)


def _replace(state: Tree, path: trees.Path, pairs: dict[Any, Any], merged: dict[Any, Any]) -> Tree:
    opened = None if path in pairs else trees.open_node(state)
    if opened is None:
        return merged.get(path, state)
    children = zip(opened[0], opened[1], strict=True)
    return opened[2]([_replace(child, (*path, key), pairs, merged) for key, child in children])


def _can_merge_stacked(metric: Any) -> bool:
    """Whether `_merge_stacked` stands beside `merge`: a subclass may have replaced only that."""
    owners = [metric, *type(metric).__mro__]
    owner = next((each for each in owners if "merge" in getattr(each, "__dict__", ())), None)
    return isinstance(metric, Hashable) and "_merge_stacked" in getattr(owner, "__dict__", ())


def _bundle(pairs: dict[trees.Path, tuple[Any, Any]]) -> list[_Bundle]:
    bundles: dict[Any, _Bundle] = {}
    for path in sorted(pairs, key=repr):
        metric, state = pairs[path]
        key = (metric, type(state)) if _can_merge_stacked(metric) else path
        bundle = bundles.get(key) or bundles.setdefault(key, _Bundle(metric, [], []))
        bundle.paths.append(path)
        bundle.states.append(state)
    return list(bundles.values())


def _columns(bundle: _Bundle) -> dict[trees.Path, Any]:
    """Each field's value in every state of the bundle."""
    first = trees.flatten(bundle.states[0])
    if len(bundle.states) == 1:
        return {path: [leaf] for path, leaf in first.items()}
    return dict(zip(first, zip(*bundle.states, strict=True), strict=True))


def _export(bundle: _Bundle) -> dict[trees.Path, NDArray[Any]]:
    """Each field on the host, with the states on a last axis. Empty if they are global."""
    name = trees.describe("state", bundle.paths[0])
    columns = _columns(bundle)
    hooks = {path: list(map(transfers.transfer_of, column)) for path, column in columns.items()}
    spanning = {h.is_global(x) for p in columns for h, x in zip(hooks[p], columns[p], strict=True)}
    if spanning == {True}:
        return {}
    if True in spanning:
        raise ValueError(
            f"{name} mixes arrays that span the processes with this process's own; "
            "sync them in separate calls"
        )
    fields = {}
    for path in sorted(columns, key=repr):
        values = np.array([h.export(x)[0] for h, x in zip(hooks[path], columns[path], strict=True)])
        if load_backend("numpy").kind(values) == "other":
            raise TypeError(f"{trees.describe(name, path)} must hold numbers, got {values.dtype}")
        fields[path] = np.moveaxis(values, 0, -1)
    return fields


def _merge(bundle: _Bundle, stacks: dict[trees.Path, NDArray[Any]]) -> list[Any]:
    """Merge fields of shape `(ranks, ..., states)` into one state for each of the bundle's."""
    first, ranks = bundle.states[0], range(len(next(iter(stacks.values()))))
    if not _can_merge_stacked(bundle.metric):

        def state_of(rank: int) -> Any:
            return trees.map_leaves(lambda p, x: _restore(stacks[p][rank, ..., 0], x), first)

        # A NumPy state stays NumPy, whatever the default backend.
        with use_backend("numpy"):
            return [functools.reduce(bundle.metric.merge, map(state_of, ranks))]

    states = [type(first)(*[stacks[field,][rank] for field in first._fields]) for rank in ranks]
    merge = functools.partial(bundle.metric._merge_stacked, load_backend("numpy"))
    columns = zip(functools.reduce(merge, states), zip(*bundle.states, strict=True), strict=True)
    return list(map(type(first), *[_unstack(values, likes) for values, likes in columns]))


def _restore(values: NDArray[Any], like: Any) -> Any:
    return transfers.restore(values.copy(), None, like) if is_array(like) else values.item()


def _unstack(values: NDArray[Any], likes: tuple[Any, ...]) -> list[Any]:
    rows = np.moveaxis(values, -1, 0).copy()
    if len(set(map(type, likes))) > 1:
        return [_restore(rows[i, ...], like) for i, like in enumerate(likes)]
    return transfers.transfer_of(likes[0]).restore_rows(rows, likes)
