"""Samples in one file: a zip of images, a `.npy`, or a `.npz`.

They are read a batch at a time. Nothing is written to disk, and nothing is unpickled.
"""

import contextlib
import io
import math
import threading
import zipfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dualutils.generative import _zips
from dualutils.generative._pipeline import _decoding

_MAX_HEADER_BYTES = 2**14


class ZipImages:
    """The images in a zip archive, chosen and ordered as in the folder that it would unpack to."""

    def __init__(self, path: Path, members: Iterable[zipfile.ZipInfo]) -> None:
        # Some Windows tools separate with backslashes. Of equal names the last counts.
        by_parts = {tuple(m.filename.replace("\\", "/").split("/")): m for m in members}
        self._path = path
        self._members = [m for parts, m in sorted(by_parts.items()) if _decoding.is_image(parts)]
        _decoding.require_enough(path, [member.filename for member in self._members[:2]])
        with naming_errors(path):
            _zips.require_readable(path, self._members)

    def __len__(self) -> int:
        return len(self._members)

    def name(self, index: int) -> str:
        return f"{self._members[index].filename} in {self._path}"

    def read(
        self, batches: Iterable[NDArray[np.int64]]
    ) -> Generator[Iterator[list[NDArray[np.uint8]]], None, None]:
        def fetch(index: int) -> bytes:
            with lock, archive.open(self._members[index]) as file:
                return file.read(self._members[index].file_size)

        lock = threading.Lock()
        with zipfile.ZipFile(self._path) as archive:
            _decoding.require_full_depth(fetch, self.name, len(self))
            for indices in batches:
                yield _decoding.decode_in_groups(fetch, self.name, indices)


class Header(NamedTuple):
    """What a `.npy` file says of itself."""

    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype[Any]
    start: int  # Of the data.


def read_header(file: IO[bytes]) -> Header:
    opening = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    old = npy.read_magic(opening) == (1, 0)
    fields = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(opening)
    return Header(*fields, opening.tell())


class ArrayFile:
    """The rows of a `.npy` file, or of one `member` of a `.npz` file."""

    def __init__(self, path: Path, member: zipfile.ZipInfo | None = None) -> None:
        self._path, self._member = path, member
        self.label = str(path) if member is None else f"{member.filename[:-4]} in {path}"
        with naming_errors(self.label):
            if member is not None:
                _zips.require_readable(path, [member])
            with self._open() as file:
                self.shape, self._by_columns, self.dtype, self._start = read_header(file)
            if self.dtype.kind not in "biuf":
                raise ValueError(f"it holds {self.dtype}, not numbers, and nothing is unpickled")
            if len(self.shape) < 2 or self.shape[0] < 2 or min(self.shape) < 1:
                raise ValueError(f"expected a batch of at least 2 samples, got shape {self.shape}")
            self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            size = path.stat().st_size if member is None else member.file_size
            if size < self._start + len(self) * self._row_bytes:
                raise ValueError(f"it is cut short: {size:,} bytes cannot hold shape {self.shape}")

    def __len__(self) -> int:
        return self.shape[0]

    def name(self, index: int) -> str:
        return f"{index} of {self.label}"

    def read(self, batches: Iterable[NDArray[np.int64]]) -> Generator[NDArray[Any], None, None]:
        """A compressed member can only be read forwards, so ascending indices are the fast ones."""
        with naming_errors(self.label), self._open() as file:
            whole = None
            if self._by_columns:  # Each sample is then spread over the whole file.
                whole = npy.read_array(file) if self._member else np.load(self._path, "r")
            for indices in batches:
                rows = np.empty((len(indices), *self.shape[1:]), self.dtype.newbyteorder("="))
                if whole is None:
                    self._fill(rows, file, indices)
                else:
                    rows[...] = whole[indices]
                yield rows

    def _fill(self, rows: NDArray[Any], file: IO[bytes], indices: NDArray[np.int64]) -> None:
        for row, index in zip(rows, indices.tolist(), strict=True):
            if file.tell() != (position := self._start + index * self._row_bytes):
                file.seek(position)
            row[...] = np.frombuffer(file.read(row.nbytes), self.dtype).reshape(row.shape)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self._member is None:
            with self._path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as member:
                yield member


@contextlib.contextmanager
def naming_errors(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage surfaces as a dozen kinds of error.
        raise ValueError(f"cannot read samples from {name}: {error}") from None
