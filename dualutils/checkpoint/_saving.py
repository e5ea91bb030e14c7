"""Writing a checkpoint, from one process or from all of them together.

A save takes the arrays to the host, writes them to a temporary file, and renames that. Only the
first step communicates, so the other two may run in a thread.
"""

import functools
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, NamedTuple, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from dualutils import distributed
from dualutils._core import validation
from dualutils._core.files import StrPath, as_path, atomic_write
from dualutils._core.processes import failing_together
from dualutils._core.types import Tree
from dualutils.checkpoint import _background, _container, _snapshot
from dualutils.checkpoint._container import Tensor
from dualutils.checkpoint._decoding import PROCESSES, TREE
from dualutils.checkpoint._dtypes import ITEM_SIZES
from dualutils.checkpoint._encoding import Encoder, Leaf


class Destination(NamedTuple):
    """Where to write, more text for the header, and what the writer does once the file is safe."""

    path: Path
    metadata: Mapping[str, str] = {}
    after: Callable[[], None] = lambda: None


@overload
def save(
    path: StrPath,
    tree: Tree,
    *,
    collective: bool = False,
    per_process: Tree = None,
    wait: Literal[True] = True,
) -> None: ...


@overload
def save(
    path: StrPath,
    tree: Tree,
    *,
    collective: bool = False,
    per_process: Tree = None,
    wait: Literal[False],
) -> Future[Path]: ...


@overload
def save(
    path: StrPath, tree: Tree, *, collective: bool = False, per_process: Tree = None, wait: bool
) -> Future[Path] | None: ...


def save(
    path: StrPath,
    tree: Tree,
    *,
    collective: bool = False,
    per_process: Tree = None,
    wait: bool = True,
) -> Future[Path] | None:
    """Write `tree` to one safetensors file, which replaces `path` only once it is whole on disk.

    It first waits for this process's earlier background save. If that failed, and nobody has been
    told, its error is raised and this save does not start.

    Args:
        path: The file. Missing folders are made, a link is followed, and a file that is replaced
            keeps its permissions.
        tree: Arrays of any backend, PRNG keys, and Python's scalars, in Python's containers,
            Namespaces, dataclasses and JAX pytrees.
        collective: Whether every process calls this. Shards are then gathered, the main process
            writes its tree, and a failure on one is raised on all. Otherwise the calling process
            writes, and nothing communicates.
        per_process: A tree that differs between processes, such as `run.rng_state()`. Each one's
            is stored, for `load_per_process`.
        wait: With False, copy the tree to the host and write it in a thread. The arrays may be
            changed or donated as soon as this returns.

    Returns:
        None; with `wait=False`, a future of the path, whose `result()` raises any failure. In a
        collective save only the main process's future follows the write; the others' are done.

    Raises:
        TypeError: If the tree holds something that only pickle could store.
        ValueError: If an array has no values, or spans processes without `collective`.

    >>> import tempfile, dualutils as du
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/last.safetensors", {"epoch": 3, "weight": np.ones(2)})
    ...     du.checkpoint.load(f"{folder}/last.safetensors")
    {'epoch': 3, 'weight': array([1., 1.])}
    """
    saved = save_to(
        lambda _: Destination(as_path("path", path)), tree, collective, per_process, wait
    )
    return saved if isinstance(saved, Future) else None


def save_to(
    find_destination: Callable[[bool], Destination],
    tree: Tree,
    collective: bool,
    per_process: Tree,
    wait: bool,
) -> Path | Future[Path]:
    """`find_destination` checks the caller's arguments, and so must fail on all ranks or none.

    It is told whether this process is the one that writes.
    """
    together = validation.flag("collective", collective) and distributed.world_size() > 1
    writes = not together or distributed.is_main()
    with failing_together("save", together) as planning:
        wait = validation.flag("wait", wait)
        _background.finish()
        destination = find_destination(writes)
        if writes and destination.path.is_dir():
            raise IsADirectoryError(f"{destination.path} is a folder; path must name a file")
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

    future: Future[Path] = Future()
    with failing_together("save", together):
        pending = iter(plan.leaves)
        write = functools.partial(
            _write_file,
            destination._replace(path=destination.path.absolute()),
            plan.tensors,
            plan.metadata,
        )
        try:
            if not writes:
                future.set_result(destination.path)
            elif wait:
                write(leaf.fetch() for leaf in pending)
            else:
                future = _background.start(
                    destination.path,
                    lambda: functools.partial(write, _snapshot.take(plan.leaves, pending)),
                )
        except Exception:
            _join_gathers(pending)  # The others are waiting in them.
            raise
        _join_gathers(pending)
    return destination.path if wait else future


def _join_gathers(leaves: Iterator[Leaf]) -> None:
    for leaf in leaves:
        if not leaf.hooks.is_local(leaf.array):
            leaf.fetch()


class _Plan:
    """A tree that is ready to be written."""

    def __init__(self, argument: str, tree: Tree) -> None:
        self._encoder = Encoder(argument)
        self.metadata = {TREE: _container.to_json(self._encoder.encode(tree))}

    @property
    def leaves(self) -> list[Leaf]:
        # Widest first keeps every tensor aligned, for readers that map the file into memory.
        return sorted(self._encoder.leaves, key=lambda leaf: -ITEM_SIZES[leaf.tensor.dtype])

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf.tensor for leaf in self.leaves]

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
        self.metadata[PROCESSES] = _container.to_json(names)


def _write_file(
    destination: Destination,
    tensors: Sequence[Tensor],
    metadata: Mapping[str, str],
    contents: Iterable[NDArray[np.uint8]],
) -> None:
    with atomic_write(destination.path) as file:
        _container.write(file, tensors, contents, {**metadata, **destination.metadata})
    destination.after()


def _pack(per_process: Tree) -> bytes:
    return b"" if per_process is None else _pack_tree(per_process)


def _pack_tree(per_process: Tree) -> bytes:
    """A process's own tree is a whole checkpoint, so the outer header stays small in a big job."""
    plan, file = _Plan("per_process", per_process), io.BytesIO()
    plan.require_local("it belongs in tree")
    _container.write(file, plan.tensors, (leaf.fetch() for leaf in plan.leaves), plan.metadata)
    return file.getvalue()
