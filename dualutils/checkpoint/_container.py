"""The file: named tensors and text in the safetensors layout, with a checksum on every byte.

docs/checkpoint-format.md is the specification. The safetensors library can neither write one
tensor at a time nor checksum what it copies, so the layout is written and read here.
"""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from dualutils.checkpoint._dtypes import ITEM_SIZES

FORMAT = 1
MAX_HEADER_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 200

_VERSION, _SEAL, _CHECKSUMS = "dualutils.format", "dualutils.header_checksum", "dualutils.checksums"
_BLANK = "0" * 16
_PREFIX_BYTES = 8
_LFS_POINTER = b"version https://git-lfs"
# Small enough to be still in the processor's cache when it is hashed.
_CHUNK_BYTES = 2**20
# JAX adopts host memory without a copy at this alignment, and torch's allocator uses it too.
_ALIGNMENT = 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# NumPy raises the SyntaxError, for some dtype strings.
_PARSING_ERRORS = (AttributeError, LookupError, OverflowError, SyntaxError, TypeError, ValueError)


class DamagedFileError(ValueError):
    """The bytes are not those of a checkpoint. A sound file of a newer format is not damaged."""


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def from_json(text: str) -> Any:
    if _json_depth(text) > MAX_JSON_DEPTH:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
    return json.loads(text)


def _json_depth(text: str) -> int:
    # The parser recurses, so the depth is counted first: brackets that are outside strings.
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(2 * opens.view(np.int8) - 1, dtype=np.int32).max(initial=0))


def write(
    file: BinaryIO,
    tensors: Sequence[Tensor],
    contents: Iterable[NDArray[np.uint8]],
    metadata: Mapping[str, str],
) -> None:
    """Write each tensor's bytes as `contents` yields them, and then the header before them."""
    checksums = dict.fromkeys([tensor.name for tensor in tensors], _BLANK)
    length = len(_header(tensors, checksums, metadata))
    if length > MAX_HEADER_BYTES:
        raise ValueError(
            f"tree needs a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}. "
            "Store long lists of numbers as arrays, and long text as bytes"
        )
    file.seek(_PREFIX_BYTES + length)
    for tensor, data in zip(tensors, contents, strict=True):
        if data.size != tensor.size:
            raise RuntimeError(f"{tensor.name} changed its size while it was being saved")
        checksum = xxhash.xxh3_64()
        for start in range(0, data.size, _CHUNK_BYTES):
            # One read of the array serves both, so a thread that writes to it cannot part them.
            chunk = data[start : start + _CHUNK_BYTES].tobytes()
            checksum.update(chunk)
            file.write(chunk)
        checksums[tensor.name] = checksum.hexdigest()
    file.seek(0)
    file.write(length.to_bytes(_PREFIX_BYTES, "little") + _header(tensors, checksums, metadata))


def _header(
    tensors: Sequence[Tensor], checksums: Mapping[str, str], metadata: Mapping[str, str]
) -> bytes:
    own = {_VERSION: str(FORMAT), _SEAL: _BLANK, _CHECKSUMS: to_json(checksums)}
    table: dict[str, Any] = {"__metadata__": own | dict(metadata)}
    start = 0
    for tensor in tensors:
        offsets = [start, start := start + tensor.size]
        table[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    header = to_json(table).encode()
    header += b" " * (-len(header) % 8)
    return header.replace(_seal_field(_BLANK), _seal_field(xxhash.xxh3_64_hexdigest(header)), 1)


def _seal_field(digits: str) -> bytes:
    return f'"{_SEAL}":"{digits}"'.encode()


def explain_stand_in(file: BinaryIO) -> str | None:
    """What the file is, if it is one of the texts that a failed download leaves."""
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    if start.startswith(_LFS_POINTER):
        return "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page; download it again from the raw file's address"
    return None


def is_safetensors(file: BinaryIO) -> bool:
    start = file.read(_PREFIX_BYTES + 1)
    file.seek(0)
    return start[4:] == b"\0\0\0\0{"


class Reader:
    """An open checkpoint whose header is sound. Tensors are checked as they are read.

    With `allow_plain`, it may be any safetensors file, which has no checksums to check.
    """

    def __init__(self, file: BinaryIO, name: str, *, allow_plain: bool = False) -> None:
        self.name, self._file = name, file
        self.tensors: dict[str, Tensor] = {}
        # Those of a plain file whose items are no whole bytes, or unknown. Above they are bytes.
        self.packed: dict[str, Tensor] = {}
        self._starts: dict[str, int] = {}
        self._checksums: dict[str, str] = {}
        self._checked: set[str] = set()
        size = file.seek(0, os.SEEK_END)
        header = self._read_header(size)
        with self.parsing():
            table = from_json(header.decode())
            self.metadata: dict[str, str] = dict(table.pop("__metadata__", None) or {})
        self.is_plain = not self.metadata.keys() & {_VERSION, _SEAL, _CHECKSUMS}
        if not self.is_plain:
            self._require_own_format(header)
        elif not allow_plain:
            raise self.damage("is not a dualutils checkpoint, but a plain safetensors file")
        with self.parsing():
            end = self._index(table, _PREFIX_BYTES + len(header))
            if not self.is_plain:
                self._checksums = dict(from_json(self.metadata[_CHECKSUMS]))
                if self._checksums.keys() != self.tensors.keys():
                    raise ValueError("the checksums are not those of the tensors")
        if size != end:
            cause = "is truncated" if size < end else "has been altered"
            raise self.damage(f"{cause}: it has {size:,} bytes, and should have {end:,}")

    def damage(self, cause: str) -> DamagedFileError:
        return DamagedFileError(f"{self.name} {cause}")

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Around code that takes the header's form on trust, and so can fail in many ways."""
        try:
            yield
        except _PARSING_ERRORS as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise self.damage(f"has a damaged header: {cause[:200]}") from error

    def _read_header(self, size: int) -> bytes:
        self._file.seek(0)
        start = self._file.read(_PREFIX_BYTES + 1)
        if len(start) <= _PREFIX_BYTES:
            raise self.damage(f"is truncated: it has only {size} bytes")
        if not start.endswith(b"{"):
            if cause := explain_stand_in(self._file):
                raise self.damage(f"is not a dualutils checkpoint: {cause}")
            pickled = start.startswith((b"PK\x03\x04", b"\x80"))
            hint = "; for a file of torch.save, use load_torch" if pickled else ""
            raise self.damage(f"is not a dualutils checkpoint, or its start is damaged{hint}")
        length = int.from_bytes(start[:_PREFIX_BYTES], "little")
        if length > MAX_HEADER_BYTES:
            raise self.damage(
                f"claims a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
            )
        if _PREFIX_BYTES + length > size:
            raise self.damage(f"is truncated: it ends inside its header, after {size:,} bytes")
        self._file.seek(_PREFIX_BYTES)
        return self._file.read(length)

    def _require_own_format(self, header: bytes) -> None:
        version, seal = self.metadata.get(_VERSION), self.metadata.get(_SEAL)
        sound = False
        if isinstance(seal, str) and seal.isascii():
            blanked = header.replace(_seal_field(seal), _seal_field(_BLANK), 1)
            sound = xxhash.xxh3_64_hexdigest(blanked) == seal
        if re.fullmatch(r"[0-9]{1,9}", str(version)) and int(str(version)) > FORMAT:
            cause = f"has the newer format {version}, and this release reads format {FORMAT}"
            if sound:
                raise ValueError(f"{self.name} {cause}; upgrade dualutils")
            raise self.damage(f"{cause}; its header's checksum is also wrong")
        if not sound:
            raise self.damage("has been altered: its header does not match its checksum")
        if version != str(FORMAT):
            raise self.damage(f"has a damaged header: unknown format {version!r}")

    def _index(self, table: Mapping[str, Any], data_start: int) -> int:
        """Fill in where each tensor starts, and return where the last one ends."""
        end = 0
        for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
            tensor = Tensor(name, entry["dtype"], parse_shape(entry["shape"]))
            if tensor.dtype not in ITEM_SIZES:
                if not self.is_plain:
                    raise ValueError(f"{name!r} has the unsupported dtype {tensor.dtype!r}")
                self.packed[name] = tensor
                tensor = Tensor(name, "U8", parse_shape([entry["data_offsets"][1] - end]))
            if entry["data_offsets"] != [end, end + tensor.size]:
                raise ValueError(f"the offsets of {name!r} do not fit its shape or its neighbours")
            self.tensors[name], self._starts[name] = tensor, data_start + end
            end += tensor.size
        return data_start + end

    def read(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, in new memory."""
        size = self.tensors[name].size
        block = np.empty(size + _ALIGNMENT, np.uint8)
        skip = -block.ctypes.data % _ALIGNMENT
        data = block[skip : skip + size]
        self._fill(name, (data.data[i : i + _CHUNK_BYTES] for i in range(0, size, _CHUNK_BYTES)))
        return data

    def check_unread(self) -> None:
        """Check the tensors that `read` has not, in constant memory."""
        scratch = memoryview(bytearray(_CHUNK_BYTES))
        for name, tensor in self.tensors.items():
            if name not in self._checked and not self.is_plain:
                self._fill(name, (scratch[:left] for left in range(tensor.size, 0, -_CHUNK_BYTES)))

    def _fill(self, name: str, chunks: Iterable[memoryview]) -> None:
        self._file.seek(self._starts[name])
        checksum = xxhash.xxh3_64()
        for chunk in chunks:
            if self._file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise self.damage(f"is truncated: it ends inside {name!r}")
            if not self.is_plain:
                checksum.update(chunk)
        if not self.is_plain and checksum.hexdigest() != self._checksums[name]:
            raise self.damage(f"has been altered: {name!r} does not match its checksum")
        self._checked.add(name)


def parse_shape(shape: Any) -> tuple[int, ...]:
    whole = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
    # The file's size does not bound the other axes of an empty array, so this does.
    if not whole or len(shape) > 64 or math.prod(n for n in shape if n) > 2**48:
        raise ValueError(f"impossible shape {shape!r}")
    return tuple(shape)
