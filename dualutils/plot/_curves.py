"""A picture of the scalars that runs have logged."""

import math
import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

import dualutils as du
from dualutils._core.files import StrPath, as_path
from dualutils.plot import _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = _canvas.BLUE, _canvas.ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#e6ab02", _canvas.GREY
_STYLES = [{"color": colour, "linestyle": x} for x in ("-", "--", ":", "-.") for colour in _COLOURS]
_FILE = "scalars.jsonl"
_MOST_PANELS, _MOST_POINTS, _MOST_MARKERS = 24, 250, 30
_LOG_RATIO = 20  # A peak this far above the median would flatten the rest on a linear axis.


def curves(
    *runs: StrPath | Iterable[StrPath] | Mapping[str, StrPath],
    names: str | Iterable[str] | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Draw what runs have logged: a panel for each scalar, with a line for each run.

    A curve of over 250 points is drawn as the means of neighbouring points, in a band from their
    least to their greatest. A cross at the top marks NaN or infinity. A positive scalar whose peak
    is over 20 times its median gets a logarithmic axis.

    Args:
        *runs: The folders of `run.Run` or `monitor.ScalarLog`, which may still be going; or
            the folder that holds them; or a list; or a dict, by the legend's labels. At most 28.
        names: The scalars to draw, at most 24. By default, all.
        ax: The matplotlib axes to draw one scalar on. By default there is a new figure.

    Returns:
        The figure, whose `axes` are in the order of the names.
    """
    logs = {label: du.monitor.read_scalars(path) for label, path in _by_label(runs).items()}
    names = _choose(names, logs, _MOST_PANELS if ax is None else 1)
    panels = [ax] if ax is not None else _new_panels(len(names))
    lines: dict[str, Any] = {}
    for panel, name in zip(panels, names, strict=True):
        for (label, log), style in zip(logs.items(), _STYLES, strict=False):
            if name in log:
                lines.setdefault(label, _draw(panel, *log[name], style))
        values = np.concatenate([log[name][1] for log in logs.values() if name in log])
        values = values[np.isfinite(values)]
        if len(values) and values.min() > 0 and values.max() / _LOG_RATIO > np.median(values):
            panel.set_yscale("log")
        panel.set_title(_wrapped(name), **_canvas.AS_TYPED)
        panel.set_xlabel("Step")
        panel.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
        panel.spines[["top", "right"]].set_visible(False)
    figure = cast("Figure", panels[0].figure)
    if len(logs) > 1:
        labels = [label for label in logs if label in lines]
        options: dict[str, Any] = {"frameon": False}
        if ax is None:
            options |= {"loc": "outside lower center", "ncols": (columns := min(len(panels), 2))}
            figure.set_figheight(figure.get_figheight() + 0.22 * len(labels) / columns)
        # Named afterwards, since matplotlib may drop a label that begins with an underscore.
        legend = (ax or figure).legend([lines[x] for x in labels], [" "] * len(labels), **options)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=_wrapped(label), **_canvas.AS_TYPED)
    return figure


def _by_label(runs: tuple[Any, ...]) -> dict[str, Any]:
    given = runs[0] if len(runs) == 1 and isinstance(runs[0], Iterable) else runs
    if isinstance(given, Mapping):
        labelled = {str(label): path for label, path in given.items()}
    else:
        paths = [as_path("runs", x) for x in (runs if isinstance(given, (str, bytes)) else given)]
        paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
        if len(paths) == 1 and not (paths[0] / _FILE).exists():
            paths = sorted(file.parent for file in paths[0].glob(f"*/{_FILE}")) or paths
        shared = os.path.commonpath(paths) if paths else ""
        labelled = {str(path.relative_to(shared)): path for path in paths}
    if not 0 < len(labelled) <= len(_STYLES):
        raise ValueError(f"runs must be 1 to {len(_STYLES)} folders, got {len(labelled)}")
    return labelled


def _choose(names: str | Iterable[str] | None, logs: dict[str, Any], most: int) -> list[str]:
    logged = list(dict.fromkeys(name for log in logs.values() for name in log))
    if not logged:
        raise ValueError("nothing has been logged yet; call run.log(...) in the loop")
    chosen = logged if names is None else [names] if isinstance(names, str) else list(names)
    choices = textwrap.shorten(", ".join(map(repr, logged)), 500)
    if missing := [name for name in chosen if name not in logged]:
        raise ValueError(f"no run has logged {missing[0]!r}; names may be {choices}")
    if not 0 < len(chosen) <= most:
        count = "one scalar for ax" if most == 1 else f"1 to {most} scalars"
        raise ValueError(f"names must choose {count}, got {len(chosen)}; there are {choices}")
    return chosen


def _new_panels(count: int) -> list["Axes"]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = _canvas.figure(4.2 * columns, 3 * rows)
    panels = [figure.add_subplot(rows, columns, 1)]
    panels += [figure.add_subplot(rows, columns, i + 1, sharex=panels[0]) for i in range(1, count)]
    return panels


def _draw(ax: "Axes", steps: NDArray[Any], values: NDArray[Any], style: dict[str, Any]) -> Any:
    size = math.ceil(len(steps) / _MOST_POINTS)
    starts, finite = np.arange(0, len(steps), size), np.isfinite(values)
    middles = (steps[starts] + np.maximum.reduceat(steps, starts)) / 2
    counts = np.add.reduceat(finite, starts)
    means = np.add.reduceat(np.where(finite, values, 0), starts) / np.where(counts, counts, np.nan)
    colour = style["color"]
    if size > 1:
        known = np.where(finite, values, np.nan)
        band = np.fmin.reduceat(known, starts), np.fmax.reduceat(known, starts)
        ax.fill_between(middles, *band, color=colour, alpha=0.15, linewidth=0)
    marker = "." if finite.sum() <= _MOST_MARKERS else ""
    (line,) = ax.plot(middles, means, marker=marker, linewidth=1.3, **style)
    if len(bad := middles[np.add.reduceat(~finite, starts) > 0]):
        top = ax.get_xaxis_transform()
        ax.plot(bad, np.ones(len(bad)), "x", color=colour, transform=top, clip_on=False)
        if not ax.texts:
            ax.text(bad[0], 0.96, "not finite", transform=top, ha="center", va="top", color=colour)
    return line


def _wrapped(text: str) -> str:
    # A folder's name may hold bytes that are no text, for which no font has a glyph.
    return textwrap.fill(text.encode(errors="backslashreplace").decode(), 40)
