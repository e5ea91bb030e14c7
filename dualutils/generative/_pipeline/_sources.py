"""Telling what a path holds, by its content: samples, statistics, or both."""

import os
import zipfile
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import NDArray

from dualutils._core.backends import backend_of, is_array
from dualutils._core.files import StrPath, as_path
from dualutils._core.types import Array
from dualutils.generative import _statistics, _zips
from dualutils.generative._pipeline import _archives
from dualutils.generative._pipeline._archives import ArrayFile, ZipImages
from dualutils.generative._pipeline._folders import Folder
from dualutils.generative._statistics import Statistics

_ZIP_PREFIX = b"PK"
_STATISTICS = ("mu.npy", "sigma.npy")


class HeldArray:
    """Samples that are already in memory."""

    def __init__(self, label: str, samples: Array) -> None:
        self._samples = backend_of(samples).to_numpy(samples)
        self.label, self.shape, self.dtype = label, self._samples.shape, self._samples.dtype
        if len(self.shape) < 2 or self.shape[0] < 2:
            raise ValueError(f"{label} must hold at least 2 samples, got shape {self.shape}")

    def __len__(self) -> int:
        return len(self._samples)

    def name(self, index: int) -> str:
        return f"{index} of {self.label}"

    def read(self, batches: Iterable[NDArray[np.int64]]) -> Generator[NDArray[Any], None, None]:
        for indices in batches:
            yield self._samples[indices]


Rows: TypeAlias = ArrayFile | HeldArray
Samples: TypeAlias = Folder | ZipImages | Rows
"""Numbered samples. For each batch `read` yields groups of RGB images, or for `Rows` an array."""


class Reference(NamedTuple):
    """One side of a comparison. At least one of the last two fields is set."""

    name: str
    statistics: Statistics | None
    samples: Samples | None  # Only if they have to be read.


def open_samples(name: str, location: StrPath) -> Samples:
    path = as_path(name, location)
    if not path.exists():
        raise FileNotFoundError(f"there is no folder {path}, and no such archive")
    samples = _find_samples(path)
    if samples is not None:
        return samples
    if _array_members(path):
        raise ValueError(f"{path} holds no samples: none of its arrays has 3 axes or more")
    raise NotADirectoryError(
        f"{path} is not a folder of images, a zip of them, a .npy or a .npz; {_zips.UNPACK_OTHERS}"
    )


def open_reference(reference: Any, *, need_samples: bool) -> Reference:
    """Stored statistics are preferred, but some scores `need_samples`."""
    name, statistics, samples = "reference", None, None
    if isinstance(reference, (str, os.PathLike)):
        name, path = str(reference), as_path("reference", reference)
        if not path.exists():
            raise FileNotFoundError(f"there is no statistics file or folder {name}, and no archive")
        has_statistics = any(m.filename in _STATISTICS for m in _array_members(path))
        if need_samples or not has_statistics:
            samples = _find_samples(path)
        if has_statistics or samples is None:
            statistics = _statistics.load_statistics(reference)
    elif is_array(reference):
        samples = HeldArray(name, reference)
    elif isinstance(reference, Statistics) or _is_pair(reference):
        statistics = _statistics.read_statistics(name, reference)
    else:
        raise TypeError(
            "reference must be Statistics, a (mu, sigma) pair, their file, an array of samples, or "
            f"the path of a folder, a zip, a .npy or a .npz; got {type(reference).__name__}. For "
            "batches, such as a DataLoader's, pass statistics(loader) with the same extractor"
        )
    if need_samples and samples is None:
        raise ValueError(
            f"KID and PRDC compare samples, but {name} holds only statistics; "
            "give the folder or archive that they were made from"
        )
    return Reference(name, statistics, samples)


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _find_samples(path: Path) -> Samples | None:
    if path.is_dir():
        return Folder(path)
    if _starts_with(path, MAGIC_PREFIX):
        return ArrayFile(path)
    if arrays := _array_members(path):
        member = _sample_member(path, arrays)
        return None if member is None else ArrayFile(path, member)
    members = _members(path)
    return None if members is None else ZipImages(path, members)


def _starts_with(path: Path, prefix: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix


def _members(path: Path) -> list[zipfile.ZipInfo] | None:
    if not _starts_with(path, _ZIP_PREFIX):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.infolist()
    except Exception as error:  # Damage surfaces as a dozen kinds of error.
        raise ValueError(f"cannot read {path}, which is damaged or cut short: {error}") from None


def _array_members(path: Path) -> list[zipfile.ZipInfo]:
    """The members of a `.npz` file, and none for anything else."""
    # A Mac adds a hidden twin of each file that it zips.
    members = [m for m in _members(path) or [] if not m.is_dir() and "/._" not in f"/{m.filename}"]
    return members if all(member.filename.endswith(".npy") for member in members) else []


def _sample_member(path: Path, members: list[zipfile.ZipInfo]) -> zipfile.ZipInfo | None:
    """The array with the most axes, beside any labels or statistics; or else the only array."""
    if len(members) == 1 and members[0].filename not in _STATISTICS:
        return members[0]
    found = _image_members(path, members)
    if len(found) > 1:
        keys = [member.filename.removesuffix(".npy") for member in found[:2]]
        raise ValueError(
            f"{path} has {len(found)} arrays that could be the samples, such as {keys}; "
            "save the samples as one array, on its own"
        )
    return found[0] if found else None


def _image_members(path: Path, members: list[zipfile.ZipInfo]) -> list[zipfile.ZipInfo]:
    def axes(member: zipfile.ZipInfo) -> int:
        with archive.open(member) as file:
            return len(_archives.read_header(file).shape)

    if not members:
        return []
    with _archives.naming_errors(path), zipfile.ZipFile(path) as archive:
        _zips.require_readable(path, members)
        counts = list(map(axes, members))
    most = max(3, *counts)
    return [member for member, count in zip(members, counts, strict=True) if count == most]
