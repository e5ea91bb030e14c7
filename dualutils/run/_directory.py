"""A run's folder: making it, holding it for one job, and the guards on emptying it."""

import contextlib
import errno
import fnmatch
import json
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dualutils._core import trees, validation
from dualutils._core.files import StrPath, as_path
from dualutils.run._config import CONFIG_NAME, load_config, save_config

if sys.platform != "win32":
    import fcntl

_RUN_FILES = ("log.txt", "step_[0-9]*.safetensors")
_LOCK = ".lock"

# A process never conflicts with its own lock, and closing the file a second time would drop it.
_held: dict[Path, int] = {}


def prepare_directory(path: StrPath, *, overwrite: bool = False, resume: bool = False) -> Path:
    """Make the folder and its parents, and return it. It never asks a question.

    In a job, call it on the main process, and then `distributed.barrier`.

    Args:
        path: The run's folder.
        overwrite: Delete what the folder holds. This is refused for the root, the home folder,
            the working folder, their parents, and what an empty run name leads to: a path with no
            last name, such as "runs/", or a folder with other runs in it at any depth. A
            `config.json` of its own marks a folder as one run, whatever its subfolders hold.
        resume: Keep what the folder holds.

    Returns:
        The folder, with `~` expanded.

    Raises:
        FileExistsError: If the folder holds anything, and neither flag is set.
        ValueError: If `overwrite` is refused. Nothing has been deleted.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as runs:
    ...     prepare_directory(f"{runs}/baseline").is_dir()
    True
    """
    folder = as_path("path", path)
    overwrite, resume = validation.flag("overwrite", overwrite), validation.flag("resume", resume)
    if overwrite and resume:
        raise ValueError("overwrite deletes the run that resume would continue; pass only one")
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"{folder} exists, and is not a folder")
    if overwrite and (reason := _reason_to_keep(folder, os.fspath(path))):
        raise ValueError(f"refusing to overwrite {os.fspath(path)!r}: {reason}")
    folder.mkdir(parents=True, exist_ok=True)
    if overwrite:
        with locked(folder) if (folder / _LOCK).exists() else contextlib.nullcontext():
            _delete_contents(folder)
    elif not resume and any(folder.iterdir()):
        raise FileExistsError(
            f"{folder} is not empty. Pass resume=True to continue that run, or overwrite=True to "
            "delete it"
        )
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder against other jobs. The lock ends with this process, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / _LOCK
    if _held.get(path) == os.getpid():
        raise RuntimeError(f"{folder} is in use by another Run of this process")
    with path.open("a+b", buffering=0) as file:
        try:
            if sys.platform != "win32":
                # Not flock, which a killed job's forked workers would go on holding.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Otherwise it has no locks.
                holder = path.read_text(errors="replace") or "another job"
                raise RuntimeError(
                    f"{folder} is in use by {holder}. Stop that job, or choose another folder"
                ) from None
        file.truncate(0)
        file.write(f"process {os.getpid()} on {platform.node()}".encode(errors="replace"))
        _held[path] = os.getpid()
        try:
            yield
        finally:
            del _held[path]


def replace_config(folder: Path, config: Any) -> list[str]:
    """Store `config`, and return a line for each setting in which the stored one differed."""
    old = load_config(folder) if (folder / CONFIG_NAME).exists() else None
    new = load_config(save_config(folder, config))
    return [] if old is None else list(_differences(old, new, ()))


def _differences(old: Any, new: Any, path: trees.Path) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key, ...), new.get(key, ...), (*path, key))
        return
    was, now = ("absent" if x is ... else json.dumps(x, ensure_ascii=False) for x in (old, new))
    if was != now:
        yield f"{trees.describe('config', path)} was {was}, and is now {now}"


def _reason_to_keep(folder: Path, spelling: str) -> str | None:
    real = folder.resolve()
    if real == real.parent:
        return "it is the root folder"
    if real.exists():
        for name, protected in (("home", Path.home()), ("working", Path.cwd())):
            protected = protected.resolve()
            # samefile also sees through bind mounts and file systems that ignore case.
            if any(p.exists() and real.samefile(p) for p in (protected, *protected.parents)):
                return f"it is the {name} folder or a parent of it"
    # pathlib would drop the very ending that is being looked for.
    if os.path.split(spelling)[1].strip() in ("", ".", ".."):
        return "it does not end in a folder's name, so the run's name may be empty"
    if (run := _find_run_inside(real)) is not None:
        return (
            f"it holds other runs, such as {run.relative_to(real).as_posix()!r}. If it is one "
            "run, mark it as one with save_config"
        )
    return None


def _find_run_inside(folder: Path) -> Path | None:
    """A run below `folder`, unless that is a run itself, whose parts may have configs too."""
    if not folder.exists() or (folder / CONFIG_NAME).exists():
        return None
    for config in folder.glob(f"*/{CONFIG_NAME}"):  # Unlike the walk, this sees through a link.
        return config.parent
    holders: dict[str, list[Path]] = {kind: [] for kind in _RUN_FILES}
    for parent, _, files in os.walk(folder):
        if CONFIG_NAME in files:
            return Path(parent)
        for kind in _RUN_FILES:
            if fnmatch.filter(files, kind):
                holders[kind].append(Path(parent))
    if any(folder in found for found in holders.values()):
        return None
    # Runs need not save a config. One run may keep each kind of file in one subfolder of its own.
    for found in holders.values():
        if len(found) > 1 or (found and found[0].parent != folder):
            return found[0]
    return None


def _delete_contents(folder: Path) -> None:
    # The folder itself stays, as it may be a link or a mount point.
    for entry in list(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
