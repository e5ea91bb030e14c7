"""Writing a checkpoint, from one process or from all of them together."""

import io
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from dualutils import distributed
from dualutils._core import validation
from dualutils._core.files import StrPath, as_path, atomic_write
from dualutils._core.processes import failing_together
from dualutils._core.types import Tree
from dualutils.checkpoint import _container
from dualutils.checkpoint._decoding import PROCESSES, TREE
from dualutils.checkpoint._dtypes import ITEM_SIZES
from dualutils.checkpoint._encoding import Encoder, Leaf


class Destination(NamedTuple):
    """Where to write, more text for the header, and what the writer does once the file is safe."""

    path: Path
    metadata: Mapping[str, str] = {}
    after: Callable[[], None] = lambda: None


def save(path: StrPath, tree: Tree, *, collective: bool = False, per_process: Tree = None) -> None:
    """Write `tree` to one safetensors file, which replaces `path` only once it is whole on disk.

    The tree may hold arrays of any backend, PRNG keys, Python's containers and scalars, Namespaces,
    dataclasses and JAX pytrees. By default the calling process writes, and nothing communicates.
    With `collective`, every process calls this: shards are gathered, the main process writes its
    tree, and a failure on one is raised on all. Each one's `per_process` tree is stored too, for
    `load_per_process`.

    >>> import tempfile, dualutils as du
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/last.safetensors", {"epoch": 3, "weight": np.ones(2)})
    ...     du.checkpoint.load(f"{folder}/last.safetensors")
    {'epoch': 3, 'weight': array([1., 1.])}
    """
    save_to(lambda: Destination(as_path("path", path)), tree, collective, per_process)


def save_to(
    find_destination: Callable[[], Destination], tree: Tree, collective: bool, per_process: Tree
) -> Path:
    """`find_destination` checks the caller's arguments, and so must fail on all ranks or none."""
    together = validation.flag("collective", collective) and distributed.world_size() > 1
    with failing_together("save", together) as planning:
        destination = find_destination()
        plan = _Plan("tree", tree)
        if not together:
            plan.require_local("every process must call save with collective=True")
            if per_process is not None and distributed.world_size() > 1:
                raise ValueError("per_process needs collective=True in a job of several processes")
        packed = _pack(per_process)
        planning.note = plan.fingerprint(), len(packed)
    fingerprints, sizes = zip(*planning.notes, strict=True)
    if len(set(fingerprints)) > 1:
        raise ValueError("tree must hold the same sharded arrays on every process")
    if any(sizes):
        own = np.frombuffer(packed, np.uint8)
        parts = np.split(distributed.gather(own) if together else own, np.cumsum(sizes)[:-1])
        plan.add_processes([part.tobytes() or _pack_tree(None) for part in parts])

    with failing_together("save", together):
        pending = iter(plan.leaves)
        try:
            if not together or distributed.is_main():
                _write_file(destination, plan, (leaf.fetch() for leaf in pending))
        except Exception:
            _join_gathers(pending)  # The others are waiting in them.
            raise
        _join_gathers(pending)
    return destination.path


def _join_gathers(leaves: Iterator[Leaf]) -> None:
    for leaf in leaves:
        if not leaf.hooks.is_local(leaf.array):
            leaf.fetch()


class _Plan:
    """A tree that is ready to be written."""

    def __init__(self, argument: str, tree: Tree) -> None:
        self._encoder = Encoder(argument)
        self._metadata = {TREE: _container.to_json(self._encoder.encode(tree))}

    @property
    def leaves(self) -> list[Leaf]:
        # Widest first keeps every tensor aligned, for readers that map the file into memory.
        return sorted(self._encoder.leaves, key=lambda leaf: -ITEM_SIZES[leaf.tensor.dtype])

    def _sharded(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if not leaf.hooks.is_local(leaf.array)]

    def require_local(self, advice: str) -> None:
        for leaf in self._sharded():
            raise ValueError(f"{leaf.label} is spread over several processes; {advice}")

    def fingerprint(self) -> str:
        """A digest that is equal on processes that will gather the same arrays."""
        return xxhash.xxh3_64_hexdigest(repr([leaf.tensor for leaf in self._sharded()]).encode())

    def add_processes(self, packed: list[bytes]) -> None:
        names = [self._encoder.add_bytes(data, ("per_process", i)) for i, data in enumerate(packed)]
        self._metadata[PROCESSES] = _container.to_json(names)

    def write(
        self, file: BinaryIO, contents: Iterator[NDArray[np.uint8]], metadata: Mapping[str, str]
    ) -> None:
        tensors = [leaf.tensor for leaf in self.leaves]
        _container.write(file, tensors, contents, {**self._metadata, **metadata})


def _write_file(
    destination: Destination, plan: _Plan, contents: Iterator[NDArray[np.uint8]]
) -> None:
    if destination.path.is_dir():
        raise IsADirectoryError(f"{destination.path} is a folder; path must name a file")
    with atomic_write(destination.path) as file:
        plan.write(file, contents, destination.metadata)
    destination.after()


def _pack(per_process: Tree) -> bytes:
    return b"" if per_process is None else _pack_tree(per_process)


def _pack_tree(per_process: Tree) -> bytes:
    """A process's own tree is a whole checkpoint, so the outer header stays small in a big job."""
    plan, file = _Plan("per_process", per_process), io.BytesIO()
    plan.require_local("it belongs in tree")
    plan.write(file, (leaf.fetch() for leaf in plan.leaves), {})
    return file.getvalue()
