"""The images in a folder."""

import os
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dualutils.generative._pipeline import _decoding


class Folder:
    """Every image under `root`, once, in one order on every system. Hidden files are left out."""

    def __init__(self, root: Path) -> None:
        real = root.resolve()
        self.files = _images_under(root, real, visited=set())
        _decoding.require_enough(root, [path.name for path in self.files[:2]])

    def __len__(self) -> int:
        return len(self.files)

    def name(self, index: int) -> str:
        return str(self.files[index])

    def read(
        self, batches: Iterable[NDArray[np.int64]]
    ) -> Generator[Iterator[list[NDArray[np.uint8]]], None, None]:
        def fetch(index: int) -> bytes:
            return self.files[index].read_bytes()

        _decoding.require_full_depth(fetch, self.name, len(self))
        for indices in batches:
            yield _decoding.decode_in_groups(fetch, self.name, indices)


def _images_under(folder: Path, root: Path, visited: set[Path]) -> list[Path]:
    real = folder.resolve()
    if real in visited:  # A link that leads back up, or a second link to one place.
        return []
    visited.add(real)
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not _decoding.is_hidden([entry.name])]
    files = []
    for entry in sorted(visible, key=lambda entry: entry.name):
        path = Path(entry.path)
        if entry.is_symlink() and _is_listed_anyway(path, root):
            continue
        if entry.is_dir():
            files += _images_under(path, root, visited)
        elif _decoding.is_image([entry.name]):
            files.append(path)
    return files


def _is_listed_anyway(link: Path, root: Path) -> bool:
    """Whether a link, such as `latest`, leads to something that is found under its own name."""
    target = Path(os.path.realpath(link))
    if not (target.exists() and target.is_relative_to(root)):
        return False
    parts = target.relative_to(root).parts
    return not _decoding.is_hidden(parts) if target.is_dir() else _decoding.is_image(parts)
