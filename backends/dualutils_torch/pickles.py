"""Reading the files of `torch.save` without running code from them.

torch's restricted unpickler does the reading. NumPy's own constructors are not let into it, as
they can be made to treat a file's bytes as pointers. Stand-ins record what the file asks for, and
the arrays are built afterwards. So are the containers that the unpickler cannot fill.
"""

import argparse
import collections
import datetime
import decimal
import fractions
import math
import pathlib
import pickle
import pickletools
import re
import types
import uuid
import warnings
import zipfile
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufcmMSUO]\d*", code):
            raise ValueError(f"it holds a NumPy array of the unsupported type {code!r}")
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]
        if self.code[0] in "mM":
            unit, multiple, *_ = state[8][1]
            self.code += f"[{int(multiple)}{unit.decode()}]"

    def build(self) -> np.dtype[Any]:
        dtype = np.dtype(object if self.code.startswith("O") else self.code)
        return dtype.newbyteorder(">" if self.byte_order == ">" else "<")


class _Array:
    def __init__(self, *_: Any) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


def _empty_bytes() -> bytes:
    return b""


def _path(*parts: str) -> pathlib.Path:
    return pathlib.Path(*parts)


_NUMPY_CORES = ("core", "_core")  # NumPy 2 renamed it.
_ALLOWED: list[Any] = [
    (argparse.Namespace, "argparse.Namespace"),
    (types.SimpleNamespace, "types.SimpleNamespace"),
    (torch.torch_version.TorchVersion, "torch.torch_version.TorchVersion"),
    (_empty_bytes, "builtins.bytes"),
    # The usual factories of a defaultdict, and more plain data.
    *[(kind, f"builtins.{kind.__name__}") for kind in (int, float, bool, str, list, dict)],
    *[(kind, f"builtins.{kind.__name__}") for kind in (range, slice, frozenset)],
    *[
        (kind, f"{kind.__module__}.{kind.__name__}")
        for kind in (
            *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
            *(datetime.timezone, decimal.Decimal, fractions.Fraction, uuid.UUID),
        )
    ],
    # Lightning's hyperparameters.
    *[
        (dict, f"{x}.utilities.data.AttributeDict")
        for x in ("lightning.fabric", "lightning_fabric")
    ],
    *[
        (dict, f"{x}.utilities.parsing.AttributeDict")
        for x in ("lightning.pytorch", "pytorch_lightning")
    ],
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    *[(_Array, f"numpy.{core}.multiarray._reconstruct") for core in _NUMPY_CORES],
    *[
        (_path, f"{module}.{system}Path")
        for module in ("pathlib", "pathlib._local")  # Python 3.13 moved them.
        for system in ("Posix", "Windows", "PurePosix", "PureWindows")
    ],
]


def read(file: BinaryIO) -> Any:
    """The file's contents, with tensors on the CPU."""
    _verify_checksums(file)
    try:
        try:
            return _Reader("utf-8").read(file)
        except UnicodeDecodeError:  # Python 2 wrote an array's bytes as it wrote text.
            file.seek(0)
            return _Reader("latin1").read(file)
    except pickle.UnpicklingError as error:
        raise ValueError(_explain(str(error), file)) from None
    except RuntimeError as error:
        if "legacy .tar format" not in str(error):
            raise
        raise ValueError(f"it is in torch's first format, a tar archive. {_CONVERT}") from None


def _verify_checksums(file: BinaryIO) -> None:
    """torch writes them, or zeros if they are turned off, but never checks them."""
    file.seek(0)
    if file.read(4) == b"PK\x03\x04":
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    with archive.open(member) as data:
                        while member.CRC and data.read(2**20):
                            pass
        except zipfile.BadZipFile as error:
            raise ValueError(f"it is damaged or cut short ({error}); get another copy") from None
    file.seek(0)


_IF_TRUSTED = (
    "If you trust the file, read it with torch.load(path, weights_only=False), which can run code "
    "from it"
)
_CONVERT = f"{_IF_TRUSTED}, and save it again with torch.save's defaults"


def _explain(message: str, file: BinaryIO) -> str:
    # torch's own message is long, and begins by advising to switch the protection off.
    if needed := re.search(r"GLOBAL (\S+)", message):
        return (
            f"it refers to {needed[1]}, and building that could run code. {_IF_TRUSTED}, and save "
            "only plain data, such as a module's state_dict()"
        )
    if not (operand := re.search(r"Unsupported operand (\d+)", message)):
        cause = message.partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        return cause or "it is not a pickle of plain data"
    file.seek(0)
    start = file.read(4)
    opcode = next((op for op in pickletools.opcodes if ord(op.code) == int(operand[1])), None)
    if opcode is None or not start.startswith((b"PK\x03\x04", b"\x80")):
        return "it is not a file of torch.save, or is damaged"
    if opcode.proto > 2:
        cause = f"it uses pickle protocol {opcode.proto} or later"
    elif opcode.name in ("BINSTRING", "INT", "LONG"):
        cause = "it was written by Python 2, or with a pickle protocol below 2"
    else:
        cause = "it holds an unusual object, or is damaged"
    return f"{cause}, and torch's restricted unpickler lacks its {opcode.name} opcode. {_CONVERT}"


class _Reader:
    """One attempt at a file. `encoding` is that of the strings that Python 2 wrote."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        # By id. Each entry holds its node, which keeps the id from being reused.
        self._empty_containers: dict[int, tuple[Any, Any]] = {}
        self._seen: dict[int, tuple[Any, Any]] = {}

    def read(self, file: BinaryIO) -> Any:
        allowed = [
            *_ALLOWED,
            (self._defaultdict, "collections.defaultdict"),
            (self._deque, "collections.deque"),
            *[(self._scalar, f"numpy.{core}.multiarray.scalar") for core in _NUMPY_CORES],
        ]
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            warnings.filterwarnings("ignore", "pickle_load_args only")  # `encoding` does work.
            contents = torch.load(file, "cpu", weights_only=True, encoding=self._encoding)
        return self._build(contents)

    def _defaultdict(self, factory: Any = None) -> dict[Any, Any]:
        # The factory runs at every missing key, long after the file is read.
        if factory not in (None, int, float, bool, str, list, dict, set, collections.OrderedDict):
            raise ValueError(f"it holds a defaultdict of {factory!r}")
        stand_in: dict[Any, Any] = {}
        self._empty_containers[id(stand_in)] = stand_in, collections.defaultdict(factory)
        return stand_in

    def _deque(self, items: Any = (), maxlen: int | None = None) -> list[Any]:
        stand_in = list(items)
        self._empty_containers[id(stand_in)] = stand_in, collections.deque(maxlen=maxlen)
        return stand_in

    def _as_bytes(self, data: bytes | str) -> bytes:
        return data.encode(self._encoding) if isinstance(data, str) else data

    def _scalar(self, stand_in: _Dtype, data: bytes | str) -> Any:
        dtype = stand_in.build()
        return np.frombuffer(self._as_bytes(data), dtype)[0] if dtype.itemsize else dtype.type()

    def _array(self, stand_in: _Array) -> NDArray[Any]:
        _version, shape, dtype_stand_in, is_fortran, data = stand_in.state
        dtype = dtype_stand_in.build()
        if dtype.hasobject:
            items = [self._build(item) for item in list.copy(data)]
            return np.fromiter(items, object, len(items)).reshape(shape)
        flat = np.frombuffer(self._as_bytes(data), dtype, math.prod(shape))
        return flat.astype(dtype.newbyteorder("=")).reshape(shape, order="F" if is_fortran else "C")

    def _build(self, node: Any) -> Any:
        """Replace the stand-ins, in place where possible, so that shared containers stay shared."""
        if id(node) in self._seen:
            return self._seen[id(node)][1]
        _, built = self._seen[id(node)] = self._empty_containers.get(id(node), (node, node))
        if isinstance(node, _Array):
            built = self._array(node)
        elif isinstance(node, _Dtype):
            built = node.build()
        elif type(node) is tuple:
            built = tuple([self._build(item) for item in node])
        elif isinstance(node, list):
            items = [self._build(item) for item in node]
            built.clear()
            built.extend(items)
        elif isinstance(node, dict):
            for key, item in node.items():
                built[key] = self._build(item)
        if hasattr(node, "__dict__") and built is node and not callable(node):
            self._build(vars(node))
        self._seen[id(node)] = node, built
        return built
