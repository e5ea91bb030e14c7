"""Writing a file so that a crash leaves either the old version or the whole new one."""

import contextlib
import os
import platform
import re
import stat
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

if sys.platform != "win32":
    import fcntl

StrPath: TypeAlias = str | os.PathLike[str]

# The first release wrote no host into the name.
_TEMPORARY_NAME = re.compile(r"\.(?P<target>.+)\.(?P<host>[0-9a-f]{8}-)?[0-9a-f]{32}\.tmp")
_HOST = f"{zlib.crc32(platform.node().encode(errors='replace')):08x}-"
# Cut short, so that the suffix cannot take a long name past the file system's limit.
_NAME_LENGTH = 50
_IDLE_SECONDS = 600
_CROWDED_ENTRIES = 100
# One slash, as pathlib drops the second; and two letters or more, as one is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")

_crowded_folders: set[Path] = set()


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
    """Open a temporary file beside `path`; on success sync it and rename it to `path`.

    As with writing in place, a link is followed and the file keeps its permissions. The temporary
    files of killed writes are removed first.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # The rename would replace a device or a pipe.
        raise OSError(f"cannot write {path}: it exists, and is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.parent not in _crowded_folders:
        with contextlib.suppress(OSError):
            remove_leftovers(target.parent, re.compile(re.escape(target.name[:_NAME_LENGTH])))
    _release_cache(target)
    with _locked_temporary(target) as (temporary, file):
        with file:
            _copy_permissions(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    _sync_folder(target.parent)


@contextlib.contextmanager
def _locked_temporary(target: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file whose lock shows, until the block ends, that its writer is alive."""
    while True:
        temporary = target.with_name(f".{target.name[:_NAME_LENGTH]}.{_HOST}{uuid.uuid4().hex}.tmp")
        with contextlib.ExitStack() as stack:
            stack.callback(temporary.unlink, missing_ok=True)
            file = stack.enter_context(temporary.open("xb"))
            if sys.platform != "win32":
                # A second descriptor keeps the lock between closing the file and renaming it.
                stack.callback(os.close, lock := os.dup(file.fileno()))
                with contextlib.suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(lock, fcntl.LOCK_EX)
            if temporary.exists():  # Until it was locked, it looked like a leftover.
                yield temporary, file
                return


def _copy_permissions(old: Path, new: Path) -> None:
    with contextlib.suppress(OSError):
        status = old.stat()
        if sys.platform != "win32":
            for owner in (-1, status.st_uid):  # Only root may give a file away.
                with contextlib.suppress(OSError):
                    os.chown(new, owner, status.st_gid)
        new.chmod(stat.S_IMODE(status.st_mode))


def remove_leftovers(folder: Path, targets: re.Pattern[str]) -> None:
    """Delete the temporary files of killed writes, and never those of live ones.

    A name with no host in it may be another program's, so it must also match `targets`.
    """
    names = os.listdir(folder)  # noqa: PTH208 (a Path for each entry is slow)
    if len(names) > _CROWDED_ENTRIES:
        _crowded_folders.add(folder)  # Listing it at every write would take quadratic time.
    for match in filter(None, map(_TEMPORARY_NAME.fullmatch, names)):
        if match["host"] or targets.fullmatch(match["target"]):
            with contextlib.suppress(OSError):
                _remove_if_dead(folder / match[0], match["host"] in (None, _HOST))


def _remove_if_dead(temporary: Path, same_host: bool) -> None:
    if sys.platform == "win32":
        temporary.unlink()  # Windows refuses while the writer has it open.
        return
    with temporary.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            known_dead = same_host  # A shared file system may keep each host's locks apart.
        except BlockingIOError:
            return
        except OSError:
            known_dead = False
        if known_dead or time.time() - temporary.stat().st_mtime > _IDLE_SECONDS:
            temporary.unlink()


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
