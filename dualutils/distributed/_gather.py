"""Dealing a dataset out to the processes, and joining their results again."""

import io
import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import processes, transfers, trees, validation
from dualutils._core.arrays import to_numpy
from dualutils._core.backends import framework_of, is_array, load_backend
from dualutils._core.types import Array, Tree
from dualutils.distributed import _wire
from dualutils.distributed._group import rank, world_size

_SELECTORS = ("indices", "mask")


def eval_batches(n: int, batch_size: int) -> list[tuple[NDArray[np.int64], NDArray[np.bool_]]]:
    """This process's `(indices, mask)` pairs for a dataset of n samples.

    Every process gets as many batches, each of `batch_size` valid indices. Over all processes,
    each sample is unmasked exactly once.

    Args:
        n: The size of the dataset.
        batch_size: The size of each process's batch.

    Returns:
        A pair of `(batch_size,)` NumPy arrays for each batch.

    >>> [(indices.tolist(), mask.tolist()) for indices, mask in eval_batches(3, 2)]
    [([0, 1], [True, True]), ([2, 0], [True, False])]
    """
    n, batch_size = (
        validation.integer("n", n, minimum=0),
        validation.integer("batch_size", batch_size),
    )
    starts = np.arange(0, n, world_size() * batch_size, dtype=np.int64) + rank() * batch_size
    positions = starts[:, None] + np.arange(batch_size)
    return list(zip(positions % max(n, 1), positions < n, strict=True))


def gather(tree: Tree, *, indices: Array = None, mask: Array = None) -> Tree:
    """Join every process's rows of each array along axis 0, in rank order, bit for bit.

    Shards may be uneven or empty, and a 0-d array is one row. An array that already spans the
    processes is made whole, not repeated. There is no gradient; see `all_gather`.

    Args:
        tree: Arrays in containers of one structure on every process. A list is a container too;
            for a list with an item for each sample, see `gather_list`.
        indices: Each row's place in the dataset, to sort the rows by and to drop repeats.
        mask: A boolean or integer for each row, false or 0 for padding that is to be dropped.

    Returns:
        The same structure on every process, with each array on its own backend and device.

    >>> gather(np.array([30, 10, 30, -1]), indices=[3, 1, 3, 0], mask=[1, 1, 1, 0])
    array([10, 30])
    """
    with processes.failing_together("gather") as meeting:
        paths = trees.flatten(tree)
        leaves = {trees.describe("tree", path): x for path, x in paths.items()}
        names = list(leaves)
        for name, x in zip(_SELECTORS, (indices, mask), strict=True):
            if x is not None:
                leaves[name] = x if is_array(x) else to_numpy(x)
        spanning = _find_spanning(leaves)
        local = {
            name: _export(name, x) for name, x in sorted(leaves.items()) if name not in spanning
        }
        _check_selectors(local)
        for name, (x, tag) in local.items():
            meeting.layout[name] = _wire.describe(x.dtype, tag, ["rows", *x.shape[1:]])
        for name in spanning:
            meeting.layout[name] = f"a global array of shape {tuple(leaves[name].shape)}"
        meeting.note = [len(x) for x, _ in local.values()]
        if world_size() > 1:
            _refuse_list_of_samples(tree)

    joined = _join([x for x, _ in local.values()], meeting.notes)
    whole = {name: (x, tag) for (name, (_, tag)), x in zip(local.items(), joined, strict=True)}
    if spanning:
        whole |= _assemble(spanning, leaves)
        _check_selectors(whole)

    keep = _select(*[whole[name][0] if name in whole else None for name in _SELECTORS])
    results = [transfers.restore(whole[n][0][keep], whole[n][1], leaves[n]) for n in names]
    return trees.refill(tree, results)


def gather_list(items: Sequence[Any], *, indices: Array = None, mask: Array = None) -> list[Any]:
    """Join every process's list of per-sample results, such as each image's detections.

    Unlike `gather`, it keeps the items apart, so their shapes and their number may differ.

    Args:
        items: This process's results. They are pickled, so the ranks must trust each other.
        indices: Each item's place in the dataset, to sort the items by and to drop repeats.
        mask: A boolean or integer for each item, false or 0 for padding that is to be dropped.

    Returns:
        Copies of all items, in rank order unless `indices` is given. Arrays keep their framework
        and their bits. Tensors come back on the CPU, and JAX arrays on the default device.

    >>> boxes = [{"boxes": np.zeros((count, 4))} for count in (3, 0, 5)]
    >>> [len(x["boxes"]) for x in gather_list(boxes, indices=[2, 1, 0])]
    [5, 0, 3]
    """
    with processes.failing_together("gather_list") as meeting:
        if not isinstance(items, (list, tuple)):
            raise TypeError(f"items must be a list, got {type(items).__name__}")
        given = zip(_SELECTORS, (indices, mask), strict=True)
        selectors = {name: _export(name, to_numpy(x))[0] for name, x in given if x is not None}
        for name, x in selectors.items():
            meeting.layout[name] = "given"
            if len(x) != len(items):
                raise ValueError(f"items has {len(items)} entries, but {name} has {len(x)}")
        file = io.BytesIO()
        _Pickler(file).dump(list(items))
        arrays = [np.frombuffer(file.getvalue(), np.uint8), *selectors.values()]
        meeting.note = [len(x) for x in arrays]

    data, *joined = _join(arrays, meeting.notes)
    file = io.BytesIO(data.tobytes())
    everything = [item for _ in meeting.notes for item in _Unpickler(file).load()]
    whole = dict(zip(selectors, joined, strict=True))
    keep = _select(*[whole.get(name) for name in _SELECTORS])
    return [everything[i] for i in np.arange(len(everything))[keep]]


class _Pickler(pickle.Pickler):
    """Sends a framework's array as NumPy. Its own pickle would name the sender's device."""

    def persistent_id(self, value: Any) -> Any:
        framework = framework_of(value)
        if framework is None:
            return None
        if transfers.transfer_of(value).is_global(value):
            raise ValueError("items holds an array that spans the processes; pass that to gather")
        return framework, *transfers.transfer_of(value).export(value)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, exported: Any) -> Any:
        framework, values, tag = exported
        return transfers.transfer_for(framework).restore(values, tag, None)


def _refuse_list_of_samples(tree: Tree) -> None:
    """Dicts of one set of keys and of different lengths are what a detector returns."""
    if not isinstance(tree, (list, tuple)) or not all(isinstance(x, Mapping) for x in tree):
        return
    shapes = [
        {path: tuple(x.shape[:1]) for path, x in trees.flatten(each).items()} for each in tree
    ]
    if all(x.keys() == shapes[0].keys() for x in shapes) and any(x != shapes[0] for x in shapes):
        raise ValueError(
            "tree looks like a dict for each sample, and gather would join different samples' "
            "rows. Use gather_list; or, if these are not samples, hold them in a dict"
        )


def _find_spanning(leaves: dict[str, Any]) -> list[str]:
    for name, x in leaves.items():
        if not is_array(x):
            raise TypeError(
                f"{name} must be an array, got {type(x).__name__}. Lists are containers here, "
                "so pass a list of numbers through numpy.asarray; for other items, use gather_list"
            )
    spanning = sorted(name for name, x in leaves.items() if transfers.transfer_of(x).is_global(x))
    if 0 < len(spanning) < len(leaves) and any(name in leaves for name in _SELECTORS):
        local = next(name for name in leaves if name not in spanning)
        raise ValueError(
            f"{spanning[0]} spans the processes but {local} is this process's own; "
            "with indices or mask, expected all of one kind"
        )
    return spanning


def _export(name: str, x: Array) -> tuple[NDArray[Any], str | None]:
    values, tag = transfers.transfer_of(x).export(x)
    if values.dtype.hasobject:
        raise TypeError(f"{name} must have a dtype of fixed size, got {values.dtype}")
    values = values[None] if x.ndim == 0 else values
    if name in _SELECTORS:
        # One dtype and shape, however each rank spelled them.
        kinds: Any = ("bool", "int") if name == "mask" else ("int",)
        validation.require_kind(load_backend("numpy"), name, values, *kinds)
        dtype = np.bool_ if name == "mask" else np.int64
        values = validation.per_sample(name, values, values.shape[:1]).astype(dtype)
    return values, tag


def _assemble(names: list[str], leaves: dict[str, Any]) -> dict[str, tuple[Any, str | None]]:
    whole: dict[str, tuple[Any, str | None]] = {}
    for hooks in dict.fromkeys(transfers.transfer_of(leaves[name]) for name in names):
        own = [name for name in names if transfers.transfer_of(leaves[name]) is hooks]
        arrays = hooks.assemble([leaves[name] for name in own])
        whole |= {name: _export(name, x) for name, x in zip(own, arrays, strict=True)}
    return whole


def _check_selectors(arrays: dict[str, tuple[NDArray[Any], str | None]]) -> None:
    for selector in filter(arrays.__contains__, _SELECTORS):
        rows = len(arrays[selector][0])
        for name, (x, _) in arrays.items():
            if len(x) != rows:
                raise ValueError(f"{name} has {len(x)} rows, but {selector} has {rows}")


def _join(arrays: list[NDArray[Any]], counts: list[list[int]]) -> list[NDArray[Any]]:
    """Each array's rows from all ranks, where rank r has `counts[r][i]` rows of array i."""
    widths = [math.prod(x.shape[1:]) * x.itemsize for x in arrays]
    sizes = [[n * width for n, width in zip(own, widths, strict=True)] for own in counts]
    received = _wire.all_gather(arrays, max(map(_wire.buffer_size, sizes)))
    starts = [_wire.offsets(own) for own in sizes]
    joined = []
    for i, x in enumerate(arrays):
        if all(own[i] == received.shape[1] for own in sizes):
            data = received.reshape(-1)  # One even array is already in place.
        else:
            places = zip(received, starts, sizes, strict=True)
            data = np.concatenate([row[at[i] : at[i] + own[i]] for row, at, own in places])
        joined.append(data.view(x.dtype).reshape(sum(own[i] for own in counts), *x.shape[1:]))
    return joined


def _select(indices: NDArray[Any] | None, mask: NDArray[Any] | None) -> Any:
    if indices is None:
        return slice(None) if mask is None else mask
    rows = np.arange(len(indices)) if mask is None else np.flatnonzero(mask)
    unique, first = np.unique(indices[rows], return_index=True)
    if len(unique) and unique[0] < 0:
        raise IndexError(f"indices must not be negative, got {unique[0]}; mask the padding")
    return rows[first]
