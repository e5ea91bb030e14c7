"""The folder of snapshots: one checkpoint file for each step. docs/ema.md gives the format."""

import collections
import itertools
import re
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import xxhash

from dualutils import checkpoint, distributed
from dualutils._core import trees, validation
from dualutils._core.arrays import asarray
from dualutils._core.backends import backend_of, is_array
from dualutils._core.files import StrPath, as_path
from dualutils._core.processes import failing_together
from dualutils._core.storage import storage
from dualutils._core.types import Array, Tree

VERSION = 1
HEADER, OUTLINE, COPIED = "dualutils.ema", "outline", "copied"
_FILE_NAME = re.compile(r"snapshot_([0-9]{10})\.safetensors")


class Contents(NamedTuple):
    """What to write."""

    sigma_rels: Sequence[float]
    every: int
    averages: list[Tree]  # Only the first need hold the leaves that are copied.
    step: Array
    copied: frozenset[trees.Path] = frozenset()  # Floats that are not averaged: a model's buffers.
    resumed_at: int | None = None  # Later snapshots are not this run's. -1 for a new one.
    goes_on: bool = False  # The snapshot of `resumed_at` is known to be this run's.


class Header(NamedTuple):
    """What a snapshot says of itself."""

    step: int
    run: str
    id: str
    previous: tuple[int, str] | None  # The step and id of the snapshot that it follows.
    sigma_rels: tuple[float, ...]
    every: int
    layout: str  # A digest of the leaves' paths and shapes.
    dtype: str  # The coarsest in which an average is stored.
    framework: str
    resumed: bool = False  # Only its step says that `previous` is of the same run.


def file_for(folder: Path, step: int) -> Path:
    return folder / f"snapshot_{step:010d}.safetensors"


def list_steps(folder: Path) -> list[int]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(match[1]) for name in names if (match := _FILE_NAME.fullmatch(name)))


def part_name(index: int, name: str) -> str:
    """The top-level key of one array of the average at `index`."""
    return f"{index}/{name}"


def write(
    directory: StrPath,
    contents: Contents,
    dtype: Any,
    collective: bool,
    written: dict[Path, int] | None = None,
) -> Path:
    """A bare state does not know its snapshots, so `written` keeps its last in each folder."""
    together = validation.flag("collective", collective) and distributed.world_size() > 1
    with failing_together("snapshot", together):
        folder = as_path("directory", directory)
        tree, header = _encode(contents, dtype)
        if not together and not all(map(_is_local, trees.flatten(tree).values())):
            raise ValueError("the average is sharded; every process must pass collective=True")
        if not together or distributed.is_main():
            if written is not None:
                last = written.get(folder.resolve())
                _require_own_history(folder, header.step, contents.resumed_at, last)
            header = _link(folder, header, contents.resumed_at)
    path = file_for(folder, header.step)
    described = {"version": VERSION, **header._asdict()}
    checkpoint.save(path, {HEADER: described, **tree}, collective=together)
    if written is not None:
        written[folder.resolve()] = header.step
    return path


def _require_own_history(folder: Path, step: int, resumed_at: int | None, last: int | None) -> None:
    steps = list_steps(folder)
    goes_on = bool(steps) and step >= steps[-1] == last
    if goes_on and resumed_at is not None and resumed_at < steps[-1] < step:
        raise ValueError(
            f"resumed_at would set aside this run's own snapshot of step {last}. Pass it only to "
            f"the first snapshot. If the run did go back, move the later ones out of {folder}"
        )
    if not goes_on and resumed_at is None and steps and steps[0] < step:
        raise ValueError(
            f"{folder} holds snapshots from before step {step}, which may be another run's. For "
            "this one call pass resumed_at=, the step that the run started from (0 if it is new)"
        )


def _is_local(x: Any) -> bool:
    return not is_array(x) or storage(backend_of(x).name).is_local(x)


def _encode(contents: Contents, dtype: Any) -> tuple[dict[str, Any], Header]:
    averages = [trees.flatten(average) for average in contents.averages]
    names = _unique_names(averages[0])
    parts, copied = {}, {}
    for path, x in averages[0].items():
        if path in contents.copied or backend_of(x).kind(x) not in ("float", "complex"):
            copied[names[path]] = x
            continue
        for index, average in enumerate(averages):
            parts[part_name(index, names[path])] = _narrow(path, average[path], dtype)
    if not parts:
        raise ValueError("state holds no floating-point weights")
    coarsest = max(parts.values(), key=lambda x: epsilon(_dtype_name(x)))
    layout = sorted((repr(path), tuple(x.shape)) for path, x in averages[0].items())
    header = Header(
        step=int(contents.step),
        run=uuid.uuid4().hex,
        id=uuid.uuid4().hex,
        previous=None,
        sigma_rels=tuple(contents.sigma_rels),
        every=contents.every,
        layout=xxhash.xxh3_64_hexdigest(repr(layout).encode()),
        dtype=_dtype_name(coarsest),
        framework=backend_of(coarsest).name,
        resumed=contents.resumed_at is not None and not contents.goes_on,
    )
    outline = trees.refill(contents.averages[0], names.values())
    return {OUTLINE: outline, COPIED: copied, **parts}, header


def _dtype_name(x: Array) -> str:
    return str(x.dtype).removeprefix("torch.")


def epsilon(dtype: str) -> float:
    """The spacing of a floating-point type's numbers at 1."""
    return float(ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype)).eps)  # type: ignore[no-untyped-call]


def _unique_names(leaves: dict[trees.Path, Any]) -> dict[trees.Path, str]:
    names = {path: ".".join(map(str, path)) for path in leaves}
    counts = collections.Counter(names.values())
    return {path: name if counts[name] == 1 else repr(path) for path, name in names.items()}


def _narrow(path: trees.Path, x: Array, dtype: Any) -> Array:
    backend = backend_of(x)
    if dtype is None or backend.kind(x) == "complex":
        return x
    with np.errstate(over="ignore"):
        stored = asarray(x, dtype=dtype)
    if backend.kind(stored) != "float" or stored.dtype.itemsize < 2:
        raise ValueError(f"dtype must be a floating-point type of 16 bits or more, got {dtype!r}")
    if backend.xp.any(backend.xp.isinf(stored) & backend.xp.isfinite(x)):
        name = trees.describe("state.average", path)
        raise ValueError(f"{name} overflows {_dtype_name(stored)}; store it in a wider dtype")
    return stored


def _link(folder: Path, header: Header, resumed_at: int | None) -> Header:
    """Make `header` the successor of the last snapshot that belongs to its history."""
    steps = list_steps(folder)
    last_own = header.step - 1 if resumed_at is None else min(resumed_at, header.step - 1)
    for step in reversed([step for step in steps if step <= last_own]):
        try:
            previous = read_header(folder, step)
        except ValueError as error:  # Training need not stop for an old file.
            warn(str(error))
            continue
        if difference := what_differs(previous, header):
            raise ValueError(
                f"{file_for(folder, step)} is from another run: {difference}. "
                "Give each run a folder of its own"
            )
        header = header._replace(run=previous.run, previous=(step, previous.id))
        break
    abandoned = [step for step in steps if step > last_own]
    if abandoned and (abandoned != [header.step] or resumed_at == -1):
        _set_aside(folder, abandoned)
    return header


def _set_aside(folder: Path, steps: list[int]) -> None:
    aside = next(p for n in itertools.count(1) if not (p := folder / f"rewound_{n}").exists())
    aside.mkdir()
    for step in reversed(steps):  # Latest first, so that a crash leaves an unbroken history.
        file_for(folder, step).rename(file_for(aside, step))
    warn(
        f"this run is new, or has gone back, so the snapshots of steps {steps[0]} to {steps[-1]} "
        f"were moved to {aside}. Keep that folder if their run may be resumed"
    )


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def read_header(folder: Path, step: int) -> Header:
    path = file_for(folder, step)
    with open_snapshot(path) as parts:
        saved = parts.get(HEADER)
    version = saved.get("version") if isinstance(saved, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} is a snapshot of the newer version {version}, and this release reads "
            f"version {VERSION}; upgrade dualutils"
        )
    if version != VERSION or not set(Header._fields) <= {*saved, "resumed"}:
        raise ValueError(f"{path} is not a snapshot of a PostHocEMA; move it out of the folder")
    header = Header(**{field: saved[field] for field in Header._fields if field in saved})
    if header.step != step:
        raise ValueError(f"{path} holds the snapshot of step {header.step}; it has been renamed")
    return header


def what_differs(header: Header, expected: Header) -> str | None:
    for field in ("sigma_rels", "every"):
        if getattr(header, field) != getattr(expected, field):
            return f"it has {field}={getattr(header, field)}, not {getattr(expected, field)}"
    return "its weights have other names or shapes" if header.layout != expected.layout else None


def open_snapshot(path: Path) -> Any:
    return checkpoint.open_parts(path, backend="numpy")
