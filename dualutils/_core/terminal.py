"""What the library prints: plain-text tables and progress bars."""

import sys
from collections.abc import Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns.

    >>> print(format_table(["name", "n"], [["a", "10"]]))
    name  n
    a     10
    """
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def is_live() -> bool:
    """Whether standard error can redraw a line."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def progress_bar(
    description: str, total: int | None, *, unit: str, shown: bool = True, start: int = 0
) -> Any:
    """On standard error: a live bar on a terminal, and an occasional one in a log."""
    from tqdm.auto import tqdm

    live = is_live()
    return tqdm(
        desc=description,
        total=total,
        initial=start,
        dynamic_ncols=live,
        unit=unit,
        unit_scale=unit == "B",
        disable=not shown,
        leave=not live,
        mininterval=0.1 if live else 30.0,
        maxinterval=60.0,
    )
