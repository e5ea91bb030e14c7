"""Making a run's folder, and the guards on emptying one."""

import os
import shutil
from pathlib import Path

from dualutils._core import validation
from dualutils._core.files import StrPath, as_path
from dualutils.run._config import CONFIG_NAME


def prepare_directory(path: StrPath, *, overwrite: bool = False, resume: bool = False) -> Path:
    """Make the folder and its parents, and return it. It never asks a question.

    A folder that holds anything raises `FileExistsError`, unless `resume` keeps its contents or
    `overwrite` deletes them. `overwrite` refuses the root, the home folder, the working folder,
    their parents, and what an empty run name leads to: a path with no last name, such as
    "runs/", or a folder of other runs.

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
    if not (real / CONFIG_NAME).exists():
        for config in real.glob(f"*/{CONFIG_NAME}"):
            return f"it holds other runs, such as {config.parent.name!r}"
    return None


def _delete_contents(folder: Path) -> None:
    # The folder itself stays, as it may be a link or a mount point.
    for entry in list(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
