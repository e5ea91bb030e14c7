"""Sending one process's tree to all the others."""

import functools
import io
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import processes, transfers, trees, validation
from dualutils._core.backends import framework_of, is_array
from dualutils._core.types import Tree
from dualutils.distributed import _wire
from dualutils.distributed._group import rank, world_size


@dataclass(frozen=True)
class _Slot:
    """Stands for an array in the pickled tree. Its bytes travel beside that."""

    path: trees.Path
    part: int
    framework: str | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    tag: str | None


@dataclass(frozen=True)
class _Spanning:
    """Stands for an array that every process already shares."""

    path: trees.Path


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, slots: dict[int, _Slot | _Spanning]) -> None:
        super().__init__(file)
        self._slots = slots

    def persistent_id(self, value: Any) -> Any:
        return self._slots.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, put_back: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._put_back = put_back

    def persistent_load(self, slot: Any) -> Any:
        return self._put_back(slot)


def broadcast(tree: Tree, root: int = 0) -> Tree:
    """The root's `tree` on every process, bit for bit. Other leaves than arrays are pickled.

    Args:
        tree: On the root, what to send. The others may pass None. Where they pass an array at the
            same path, the result goes to its device.
        root: The rank that sends.

    >>> broadcast({"run": "baseline", "seed": 7})
    {'run': 'baseline', 'seed': 7}
    """
    group = processes.running()
    parts: list[NDArray[Any]] = []
    with processes.failing_together("broadcast") as meeting:
        if validation.integer("root", root, minimum=0) >= world_size():
            raise ValueError(f"root must be below the world size, {world_size()}, got {root}")
        if group is None or group.size() == 1:
            return tree
        if rank() == root:
            parts = _split(tree)
        meeting.layout, meeting.note = {"root": str(root)}, [x.nbytes for x in parts]
    sizes = meeting.notes[root]
    assert group is not None
    received = group.broadcast_bytes(_wire.pack(parts, _wire.buffer_size(sizes)), int(root))
    return tree if rank() == root else _rebuild(received, sizes, trees.flatten(tree))


def _split(tree: Tree) -> list[NDArray[Any]]:
    """The tree's arrays, then the bytes of all else."""
    parts: list[NDArray[Any]] = []
    slots: dict[int, _Slot | _Spanning] = {}
    leaves = trees.flatten(tree)
    for path, leaf in leaves.items():
        if not is_array(leaf) or isinstance(leaf, np.generic) or id(leaf) in slots:
            continue
        if transfers.transfer_of(leaf).is_global(leaf):
            slots[id(leaf)] = _Spanning(path)
            continue
        values, tag = transfers.transfer_of(leaf).export(leaf)
        if not values.dtype.hasobject:
            framework = framework_of(leaf)
            slots[id(leaf)] = _Slot(path, len(parts), framework, values.dtype, values.shape, tag)
            parts.append(values)

    # The tree itself is pickled, so that a dict's subclass, as configs often are, stays one.
    skeleton = io.BytesIO()
    _Pickler(skeleton, slots).dump(tree)
    return [*parts, np.frombuffer(skeleton.getvalue(), np.uint8)]


def _rebuild(received: _wire.Bytes, sizes: list[int], own: dict[trees.Path, Any]) -> Tree:
    starts = _wire.offsets(sizes)

    @functools.cache  # An array that the tree holds twice is still one array.
    def put_back(slot: _Slot | _Spanning) -> Any:
        like = own.get(slot.path)
        if isinstance(slot, _Spanning):
            if like is None:
                name = trees.describe("tree", slot.path)
                raise ValueError(f"{name} spans the processes, so every rank must pass it")
            return like
        values = np.frombuffer(received, slot.dtype, math.prod(slot.shape), starts[slot.part])
        like = like if framework_of(like) == slot.framework else None
        hooks = transfers.transfer_for(slot.framework)
        return hooks.restore(values.reshape(slot.shape).copy(), slot.tag, like)

    return _Unpickler(io.BytesIO(received[starts[-2] :][: sizes[-1]].tobytes()), put_back).load()
