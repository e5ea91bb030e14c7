"""Writing a file so that a crash leaves either the old version or the whole new one."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]

_TEMPORARY_NAME = re.compile(r"\.(.+)\.[0-9a-f]{32}\.tmp")
# One slash, as pathlib drops the second; and two letters or more, as one is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def as_path(name: str, value: StrPath) -> Path:
    """A path argument, with `~` expanded. To pathlib, an empty one is the working folder."""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a string or a path, got {type(value).__name__}")
    if not os.fspath(value).strip():
        raise ValueError(f"{name} is empty")
    if _URL.match(os.fspath(value)):  # Or a bucket's files would end up in a local folder "gs:".
        raise ValueError(f"{name} must be a local or mounted path, got the URL '{value}'")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib's raises for "~name")


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Open a temporary file beside `path`; on success sync it and rename it to `path`."""
    target = Path(path)
    if target.exists() and not target.is_file():  # The rename would replace a device or a pipe.
        raise OSError(f"cannot write {target}: it exists, and is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    # Cut short, so that the suffix cannot take a long name past the file system's limit.
    temporary = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex}.tmp")
    _release_cache(target)
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(target.parent)


def remove_leftovers(folder: Path, targets: re.Pattern[str]) -> None:
    """Delete the temporary files of killed writes, for the file names that `targets` matches."""
    for path in folder.iterdir():
        if (match := _TEMPORARY_NAME.fullmatch(path.name)) and targets.fullmatch(match[1]):
            path.unlink(missing_ok=True)


def _release_cache(old: Path) -> None:
    # The new version can then reuse the old one's page cache, instead of taking as much again.
    with contextlib.suppress(OSError):
        if hasattr(os, "posix_fadvise") and old.is_file():
            with old.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync_folder(folder: Path) -> None:
    # This makes the rename itself durable. Windows and some network mounts do not allow it.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
