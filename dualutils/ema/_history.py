"""Making sure that a folder's snapshots are one whole run, before they are added up."""

import collections
import math
import re
from pathlib import Path

import numpy as np

from dualutils._core import trees
from dualutils.ema._snapshots import (
    OUTLINE,
    Header,
    file_for,
    list_steps,
    open_snapshot,
    part_name,
    read_header,
    warn,
    what_differs,
)

_ALIKE = 0.05  # Two snapshots this close, as a share of the next move, count as one.
_COPY_NAME = re.compile(r"snapshot_([0-9]{10}).*\.safetensors", re.IGNORECASE)


def require_no_later_copy(folder: Path, last: int) -> None:
    """A transfer that broke off, or a cloud drive, leaves a snapshot under another name."""
    for path in sorted(folder.iterdir() if folder.is_dir() else []):
        match = _COPY_NAME.search(path.name)
        # A Mac's `._` file outlives its snapshot, and a `.tmp` is being written by training.
        is_harmless = path.name.startswith("._") or path.suffix == ".tmp"
        if match and int(match[1]) > last and not is_harmless:
            raise ValueError(
                f"{path} stands for a later snapshot than any in the folder. Finish copying it, "
                f"as {file_for(folder, int(match[1])).name}, or pass step= for an earlier one"
            )


def read_history(folder: Path, steps: list[int]) -> list[Header]:
    """The headers of these snapshots, once it is sure that each continues the one before."""
    headers = [read_header(folder, step) for step in steps]
    runs = collections.Counter(header.run for header in reversed(headers))
    own = next(header for header in headers if header.run == runs.most_common(1)[0][0])
    for header in headers:
        if header.run != own.run:
            difference = what_differs(header, own) or "it does not share their history"
            raise ValueError(
                f"{file_for(folder, header.step)} is from another run than "
                f"{file_for(folder, own.step).name} and the rest: {difference}. Move it out"
            )
    for before, header in zip([None, *headers], headers, strict=False):
        if header.previous is not None and header.previous[0] not in steps:
            warn(
                f"{file_for(folder, header.previous[0])} is missing, so the fit is coarser "
                f"before step {header.step}"
            )
        elif before is not None and header.previous != (before.step, before.id):
            raise ValueError(
                f"{file_for(folder, header.step)} does not continue "
                f"{file_for(folder, before.step).name}: one is from before a rewind. Move it out"
            )
        if before is not None and header.resumed:
            _require_one_history(folder, before, header)
    return headers


def _require_one_history(folder: Path, before: Header, header: Header) -> None:
    """A state does not name its run, so a resumed one may be of a run that was set aside.

    Which it is cannot be told from the values: a trial with a higher rate often lies nearer.
    """
    new, linked = file_for(folder, header.step), file_for(folder, before.step)
    for aside in sorted(folder.glob("rewound_*")):
        steps = [step for step in list_steps(aside) if step < header.step]
        try:
            rival = read_header(aside, max([s for s in steps if s <= before.step] or steps[:1]))
            is_overtaken = rival.run == header.run and rival.step != before.step
            if is_overtaken or what_differs(rival, header):
                continue
            gap = _distance(linked, file_for(aside, rival.step))
        except ValueError:  # It has no earlier snapshot that can be read.
            continue
        if gap > _ALIKE * _distance(linked, new):
            raise ValueError(
                f"{new} is of a resumed run, which may continue either the snapshots before it or "
                f"those in {aside}. Move the ones that are not its own out of {folder}"
            )


def _distance(first: Path, second: Path) -> float:
    """Between the first averages of two snapshots."""
    with open_snapshot(first) as ours, open_snapshot(second) as theirs:
        parts = [part_name(0, name) for name in trees.flatten(ours[OUTLINE]).values()]
        shared = [part for part in parts if part in ours and part in theirs]
        gaps = (np.subtract(ours[part], theirs[part], dtype=np.complex64) for part in shared)
        return math.hypot(*(np.linalg.norm(gap.ravel()) for gap in gaps))
