"""The calls that read a checkpoint."""

import contextlib
import io
from collections.abc import Iterator

from dualutils import distributed
from dualutils._core import validation
from dualutils._core.backends import BackendName, load_backend, load_hooks
from dualutils._core.files import StrPath, as_path
from dualutils._core.types import Tree
from dualutils.checkpoint._container import Reader
from dualutils.checkpoint._decoding import read_outline, read_process_names
from dualutils.checkpoint._restoring import Restorer
from dualutils.checkpoint._storage import Pickles


@contextlib.contextmanager
def open_checkpoint(path: StrPath) -> Iterator[Reader]:
    source = as_path("path", path)
    with source.open("rb") as file:
        yield Reader(file, str(source))


def load(path: StrPath, *, like: Tree = None, backend: BackendName | None = None) -> Tree:
    """Read a tree that `save` wrote. A truncated or altered file raises `ValueError`.

    `like` is a tree of the same keys, shapes and dtypes, whose container types, framework, devices
    and sharding the result takes. Where it is None, NamedTuples and other classes come back as
    dicts, and arrays on the host: on `backend`, else in the framework that saved them, else in
    NumPy. An array whose dtype the framework would change stays NumPy. Never communicates.

    >>> import tempfile, dualutils as du
    >>> ema = du.ema.EMA()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/ema.safetensors"
    ...     du.checkpoint.save(path, ema.init(du.asarray([1.0], backend="jax")))
    ...     load(path, like=ema.init(du.asarray([0.0], backend="torch")))
    EMAState(average=tensor([1.]), step=tensor(0, dtype=torch.int32))
    """
    with open_checkpoint(path) as reader:
        return _restore(reader, like, backend)


def load_per_process(
    path: StrPath, *, like: Tree = None, backend: BackendName | None = None, rank: int | None = None
) -> Tree:
    """Read the tree that this process gave `save` as `per_process`, as `load` would.

    The job must have as many processes as the one that saved, unless `rank` says whose to read.

    >>> import tempfile, dualutils as du
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     du.checkpoint.save(f"{folder}/last.safetensors", {}, per_process={"batch": 7})
    ...     load_per_process(f"{folder}/last.safetensors")
    {'batch': 7}
    """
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
    return _restore(Reader(inner, f"{reader.name} (process {rank})"), like, backend)


def _restore(reader: Reader, like: Tree, backend: BackendName | None) -> Tree:
    if backend is not None:
        load_backend(backend)
    tree = Restorer(reader, backend).restore(read_outline(reader), like)
    reader.check_unread()
    return tree


def load_torch(path: StrPath) -> Tree:
    """Read a file of `torch.save`, such as a `.pth.tar`, without running code from it.

    Beyond what `torch.load(weights_only=True)` accepts, it may hold `argparse.Namespace`, paths,
    and NumPy arrays and scalars. Anything else raises `ValueError`. Tensors come back on the CPU.

    >>> import argparse, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     torch.save({"args": argparse.Namespace(lr=0.1)}, f"{folder}/old.pth.tar")
    ...     load_torch(f"{folder}/old.pth.tar")
    {'args': Namespace(lr=0.1)}
    """
    source = as_path("path", path)
    pickles: Pickles = load_hooks("torch", "pickles")
    with source.open("rb") as file:
        try:
            return pickles.read(file)
        except Exception as error:  # A damaged pickle can fail in any way at all.
            cause = str(error) or type(error).__name__
            raise ValueError(f"{source} cannot be read as a torch file: {cause}") from error
