"""Making a run's folder, and the guards on emptying one."""

import fnmatch
import os
import shutil
from pathlib import Path

from dualutils._core import validation
from dualutils._core.files import StrPath, as_path
from dualutils.run._config import CONFIG_NAME

_RUN_FILES = ("log.txt", "step_[0-9]*.safetensors")


def prepare_directory(path: StrPath, *, overwrite: bool = False, resume: bool = False) -> Path:
    """Make the folder and its parents, and return it. It never asks a question.

    Args:
        path: The run's folder.
        overwrite: Delete what the folder holds. This is refused for the root, the home folder,
            the working folder, their parents, and what an empty run name leads to: a path with no
            last name, such as "runs/", or a folder with other runs in it at any depth.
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
        _delete_contents(folder)
    elif not resume and any(folder.iterdir()):
        raise FileExistsError(
            f"{folder} is not empty. Pass resume=True to continue that run, or overwrite=True to "
            "delete it"
        )
    return folder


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
