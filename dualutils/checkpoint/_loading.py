"""The calls that read a checkpoint."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dualutils import distributed
from dualutils._core import validation
from dualutils._core.backends import BackendName, load_backend, load_hooks
from dualutils._core.files import StrPath, as_path
from dualutils._core.storage import Pickles
from dualutils._core.types import Tree
from dualutils.checkpoint import _background
from dualutils.checkpoint._container import explain_stand_in, is_safetensors
from dualutils.checkpoint._decoding import read_process_names
from dualutils.checkpoint._restoring import Restorer
from dualutils.checkpoint._sources import File, Source, open_checkpoint, open_source, select_like


def load(
    path: StrPath,
    *,
    like: Tree = None,
    backend: BackendName | None = None,
    only: Iterable[Any] | None = None,
) -> Tree:
    """Read a tree that `save` wrote, or the flat dict of arrays in plain safetensors.

    It never runs code from the file, and never communicates. No value is rounded: an array whose
    dtype the framework would change stays NumPy.

    Args:
        path: A checkpoint; a plain safetensors file; or the JSON index of a set of shards.
            A folder stands for the model that transformers would load, or else for its only one.
        like: A tree of the same keys, shapes and dtypes, whose container types, framework,
            devices and sharding the result takes. Its arrays may be abstract. Where it is None,
            NamedTuples and other classes come back as dicts, and arrays on the host.
        backend: The framework of the arrays that `like` does not cover. By default it is the one
            that saved them, if the file says so and it is installed, and else NumPy.
        only: The top-level keys to read, such as `["ema"]`. The other parts' arrays are neither
            read nor checked, and `like` may have those parts or not.

    Returns:
        The tree; with `only`, a dict of those parts.

    Raises:
        ValueError: If the file is truncated or altered, lacks a part, or does not match `like`.

    >>> import tempfile, dualutils as du
    >>> ema = du.ema.EMA()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/ema.safetensors"
    ...     du.checkpoint.save(path, ema.init(du.asarray([1.0], backend="jax")))
    ...     load(path, like=ema.init(du.asarray([0.0], backend="torch")))
    EMAState(average=tensor([1.]), step=tensor(0, dtype=torch.int32))
    """
    if only is not None and (isinstance(only, (str, bytes)) or not isinstance(only, Iterable)):
        raise TypeError(f"only must be a list of top-level keys, such as [{only!r}], got {only!r}")
    with open_source(_as_path(path)) as source:
        if only is None:
            return _restore(source, like, backend)
        keys = list(only)
        return Restorer(source, _checked(backend)).restore(
            source.outline(keys), select_like(like, keys)
        )


@contextlib.contextmanager
def open_parts(path: StrPath, *, backend: BackendName | None = None) -> Iterator["_Parts"]:
    """Open a file as a mapping that reads each top-level part when it is asked for.

    The header is read once, so this suits listing a file, and going through it an array at a time.

    Args:
        path: Anything that `load` reads.
        backend: The arrays' framework, as in `load`.

    Yields:
        A read-only mapping, for use inside the `with` block. Each look-up reads and checks that
        part afresh, and gives what `load` would without `like`. Its `outline()` opens every shard,
        and gives the parts with only a `shape` and a `dtype` for each array. Its `verify()` checks
        the checksums of all that is open and unread, in constant memory.

    >>> import tempfile, dualutils as du
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     du.checkpoint.save(f"{folder}/last.safetensors", {"step": 7, "model": {}})
    ...     with open_parts(f"{folder}/last.safetensors") as parts:
    ...         list(parts), parts["step"]
    (['step', 'model'], 7)
    """
    with open_source(_as_path(path)) as source:
        yield _Parts(source, _checked(backend))


class _Parts(Mapping[Any, Tree]):
    def __init__(self, source: Source, backend: BackendName | None) -> None:
        self._source, self._restorer = source, Restorer(source, backend)
        self._keys = dict.fromkeys(source.keys())

    def __getitem__(self, key: Any) -> Tree:
        if key not in self._keys:
            raise KeyError(key)
        return self._restorer.restore(self._source.outline([key])[key])

    def __contains__(self, key: object) -> bool:
        return key in self._keys  # Mapping's own would read the part.

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def outline(self) -> dict[Any, Tree]:
        return dict(self._source.outline(list(self._keys)))

    def verify(self) -> None:
        self._source.check_unread()


def load_per_process(
    path: StrPath, *, like: Tree = None, backend: BackendName | None = None, rank: int | None = None
) -> Tree:
    """Read the tree that this process gave `save` as `per_process`, as `load` would.

    Args:
        path: A checkpoint that was saved with `per_process`.
        like: As in `load`.
        backend: As in `load`.
        rank: Whose tree to read. By default this process's own, and the job must then have as
            many processes as the one that saved.

    Returns:
        That process's tree.

    Raises:
        ValueError: If the file is damaged, or holds no such tree.

    >>> import tempfile, dualutils as du
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     du.checkpoint.save(f"{folder}/last.safetensors", {}, per_process={"batch": 7})
    ...     load_per_process(f"{folder}/last.safetensors")
    {'batch': 7}
    """
    _background.wait_for(_as_path(path))
    with open_checkpoint(path) as reader:
        names = read_process_names(reader)
        if not names:
            raise ValueError(f"{reader.name} was saved without per_process")
        if rank is None:
            rank, size = distributed.rank(), distributed.world_size()
            if size != len(names):
                raise ValueError(
                    f"{reader.name} holds the per_process trees of {len(names)} processes, but "
                    f"this job has {size}. Seed afresh, or pass rank= to choose one"
                )
        elif validation.integer("rank", rank, minimum=0) >= len(names):
            raise ValueError(f"rank must be below {len(names)} for {reader.name}, got {rank}")
        inner = io.BytesIO(reader.read(names[rank]).data)
    return _restore(File(inner, f"{reader.name} (process {rank})"), like, backend)


def _as_path(path: StrPath | None) -> Path:
    if path is None:
        raise TypeError(
            "path is None, which a Manager's latest() and best() return when its folder has no "
            "such checkpoint. Check the folder's name, or test for None and start afresh"
        )
    return as_path("path", path)


def _restore(source: Source, like: Tree, backend: BackendName | None) -> Tree:
    tree = Restorer(source, _checked(backend)).restore(source.outline(), like)
    source.check_unread()
    return tree


def _checked(backend: BackendName | None) -> BackendName | None:
    if backend is not None:
        load_backend(backend)
    return backend


def load_torch(path: StrPath) -> Tree:
    """Read a file of `torch.save`, such as a `.pth.tar`, without running code from it.

    Beyond what `torch.load(weights_only=True)` accepts, it may hold Namespaces, paths, NumPy
    arrays and scalars, `torch.__version__`, and the standard library's dates, numbers, UUIDs and
    containers.

    Args:
        path: The file, in torch's zip format or its older one.

    Returns:
        What was saved, with tensors on the CPU.

    Raises:
        ValueError: If the file is damaged or holds anything else. The message names the cause.
            Altered values show only in the zip format, unless its checksums were turned off.

    >>> import argparse, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     torch.save({"args": argparse.Namespace(lr=0.1)}, f"{folder}/old.pth.tar")
    ...     load_torch(f"{folder}/old.pth.tar")
    {'args': Namespace(lr=0.1)}
    """
    source = _as_path(path)
    pickles: Pickles = load_hooks("torch", "pickles")
    with source.open("rb") as file:
        try:
            if stand_in := explain_stand_in(file):
                raise ValueError(stand_in)
            if is_safetensors(file):
                raise ValueError("it is a safetensors file, which load reads")
            return pickles.read(file)
        except Exception as error:  # A damaged pickle can fail in any way at all.
            cause = str(error) or type(error).__name__
            raise ValueError(f"{source} cannot be read as a torch file: {cause}") from error
