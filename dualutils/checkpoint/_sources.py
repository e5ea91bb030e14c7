"""What `load` reads from: a checkpoint, a plain safetensors file, or a folder of shards."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dualutils._core import trees
from dualutils._core.files import StrPath, as_path
from dualutils._core.types import Tree
from dualutils.checkpoint import _background, _dtypes
from dualutils.checkpoint._container import Reader, explain_stand_in
from dualutils.checkpoint._decoding import StoredArray, open_saved, read_outline

STEP_FILE = re.compile(r"step_([0-9]{8}|[1-9][0-9]{8,})\.safetensors")

_INDEX = re.compile(r".+\.safetensors(\.\w+)?\.index(\.\w+)?\.json")
_SHARD = re.compile(r"-[0-9]+-of-(?!0*1\b)[0-9]+\b")
# What transformers and diffusers load unless they are asked for a variant, such as fp16.
_DEFAULT_MODEL = re.compile(r"(diffusion_pytorch_)?model\.safetensors|.+\.safetensors\.index\.json")
_UNREADABLE_MODEL = re.compile(r"(diffusion_)?(pytorch|flax|tf)_model\b.*\.(bin|msgpack|h5)")
_TRAINING_STATE = re.compile(r"(optim(i[sz]er)?|scheduler)(?![a-z])")
_FRAMEWORKS = {"pt": "torch", "flax": "jax"}


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def read(self, name: str) -> NDArray[np.uint8]:
        """The bytes of a tensor that `outline` named, in new memory."""

    def parsing(self) -> contextlib.AbstractContextManager[None]: ...

    def keys(self) -> list[Any]:
        """The keys of the top-level parts."""

    def outline(self, only: Sequence[Any] | None = None) -> Tree:
        """The tree, or a dict of some of its parts, with the arrays still on disk."""

    def check_unread(self) -> None: ...


class File(Reader):
    """One file, with or without this library's header."""

    _whole: Tree = None

    def outline(self, only: Sequence[Any] | None = None) -> Tree:
        if self._whole is None:
            self._whole = self.flat_outline() if self.is_plain else read_outline(self)
        if only is None:
            return self._whole
        parts = self._parts()
        _require_parts(self.name, only, parts)
        return {key: parts[key] for key in only}

    def keys(self) -> list[Any]:
        return list(self._parts())

    def _parts(self) -> dict[Any, Any]:
        whole = self.outline()
        if isinstance(whole, dict):
            return whole
        if (opened := open_saved(whole)) is None:
            raise ValueError(f"{self.name} holds a single value, which has no parts")
        return dict(zip(opened[0], opened[1], strict=True))

    def flat_outline(self) -> dict[str, StoredArray]:
        """Each tensor by name, as any reader of safetensors sees it."""
        framework = _FRAMEWORKS.get(str(self.metadata.get("format")), "numpy")
        tensors = (self.tensors | self.packed).values()
        return {
            name: StoredArray(name, framework, _dtypes.from_safetensors(dtype), shape, None, False)
            for name, dtype, shape in tensors
        }

    def read(self, name: str) -> NDArray[np.uint8]:
        if (packed := self.packed.get(name)) is None:
            return super().read(name)
        if packed.dtype != "F4" or math.prod(packed.shape) != 2 * self.tensors[name].size:
            raise ValueError(
                f"{self.name} holds {name!r} in the unsupported dtype {packed.dtype!r}; "
                "only= or open_parts reads the other tensors"
            )
        pairs = super().read(name)
        return np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1)


class Shards:
    """The files that an index lists. Each is opened when one of its tensors is first wanted."""

    def __init__(self, index: Path, stack: contextlib.ExitStack) -> None:
        self.name, self._folder, self._stack = str(index), index.parent, stack
        self._shard_of = _read_index(index)
        self._files: dict[str, File] = {}
        self._outlines: dict[str, dict[str, StoredArray]] = {}

    def keys(self) -> list[Any]:
        return list(self._shard_of)

    def outline(self, only: Sequence[Any] | None = None) -> Tree:
        _require_parts(self.name, only or (), self._shard_of)
        return {key: self._find(key) for key in (self._shard_of if only is None else only)}

    def _find(self, key: str) -> StoredArray:
        shard = self._shard_of[key]
        if shard not in self._files:
            self._files[shard] = _open_file(self._folder / shard, self._stack)
            self._outlines[shard] = self._files[shard].flat_outline()
        if key not in self._outlines[shard]:
            raise ValueError(f"{self.name} says that {key!r} is in {shard}, which lacks it")
        return self._outlines[shard][key]

    def read(self, name: str) -> NDArray[np.uint8]:
        return self._files[self._shard_of[name]].read(name)

    def parsing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_unread(self) -> None:
        for file in self._files.values():
            file.check_unread()


@contextlib.contextmanager
def open_checkpoint(path: StrPath) -> Iterator[File]:
    """A file that `save` wrote; any other raises `ValueError`."""
    source = as_path("path", path)
    with source.open("rb") as file:
        yield File(file, str(source))


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    _background.wait_for(path)
    if path.is_dir():
        path = _find_in_folder(path)
    with contextlib.ExitStack() as stack:
        yield Shards(path, stack) if _INDEX.fullmatch(path.name) else _open_file(path, stack)


def _open_file(path: Path, stack: contextlib.ExitStack) -> File:
    return File(stack.enter_context(path.open("rb")), str(path), allow_plain=True)


def _find_in_folder(folder: Path) -> Path:
    # A Mac leaves a hidden `._` twin beside each file that it copies.
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    # A file and an index both count, as a later save of one kind can leave the other stale.
    models = [name for name in names if not (_TRAINING_STATE.search(name) or STEP_FILE.match(name))]
    found = list(filter(_DEFAULT_MODEL.fullmatch, models))
    if not found and not any(map(_UNREADABLE_MODEL.fullmatch, names)):
        found = [
            name
            for name in models
            if _INDEX.fullmatch(name) or (name.endswith(".safetensors") and not _SHARD.search(name))
        ]
    if len(found) > 1:
        raise ValueError(f"{folder} holds several models, {found}; pass the path of one")
    if not found:
        raise IsADirectoryError(
            f"{folder} is a folder with no whole model in safetensors, nor an index of shards: it "
            f"holds {names[:8]}. Pass a file's path. For a Manager's folder that is "
            "Manager(folder).latest(), and load_torch reads a .bin or .pth"
        )
    return folder / found[0]


def _read_index(index: Path) -> dict[str, str]:
    with index.open("rb") as file:
        if cause := explain_stand_in(file):
            raise ValueError(f"{index} is not an index of shards: {cause}")
    try:
        shard_of = dict(json.loads(index.read_bytes())["weight_map"])
        paths = [PurePosixPath(shard.replace("\\", "/")) for shard in set(shard_of.values())]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f'{index} must be JSON whose "weight_map" gives the file of each tensor: {error!r}'
        ) from None
    for path in paths:
        if path.is_absolute() or ".." in path.parts or Path(path).drive:
            raise ValueError(f"{index} names the file {path}, which is outside its folder")
    return shard_of


def _require_parts(name: str, wanted: Sequence[Any], parts: dict[Any, Any]) -> None:
    for key in wanted:
        if key not in parts:
            shown = ", ".join(map(repr, list(parts)[:12])) + (", ..." if len(parts) > 12 else "")
            raise ValueError(f"{name} has no part {key!r}; its parts are {shown or 'none'}")


def select_like(like: Tree, only: Sequence[Any]) -> Tree:
    """The parts of `like` that `only` names. It may have others."""
    if like is None:
        return None
    if (opened := trees.open_node(like)) is None:
        raise TypeError(f"with only, like must be a container, got {type(like).__name__}")
    parts = dict(zip(opened[0], opened[1], strict=True)) | trees.static_fields(like, opened[0])
    _require_parts("like", only, parts)
    return {key: parts[key] for key in only}
