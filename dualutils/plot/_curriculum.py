"""A picture of what the curriculum did during a run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dualutils.plot import _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SOURCE = "the compute of DataParameters.for_run"


def curriculum(result: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how the trained and held-out samples parted, and what was then left out.

    Args:
        result: What `compute` returned, of the settings from `DataParameters.for_run`.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    left_out = _canvas.read_field(result, "left_out", _SOURCE)
    history: Mapping[str, Any] = result["history"]
    epoch, began = history["epoch"], result["began"]

    ax = _canvas.axes(ax, 7, 4)
    ax.plot(epoch, history["trained"], color=_canvas.BLUE, label="p(label), trained")
    ax.plot(epoch, history["held_out"], "--", color=_canvas.BLUE, label="p(label), held out")
    ax.plot(epoch, history["wrong_share"], color=_canvas.ORANGE, label="Estimated share wrong")
    area: dict[str, Any] = {"step": "post", "color": _canvas.ORANGE, "alpha": 0.2, "linewidth": 0}
    ax.fill_between(epoch, history["left_out"], label="Share left out", **area)
    title = f"Left out {len(left_out):,} samples" if len(left_out) else "No sample is left out"
    if began is not None:
        ax.axvline(began, color=_canvas.GREY, linewidth=0.8)
        title += f", beginning after epoch {began:.3g}"
    ax.set_title(title)
    ax.set(xlabel="Epoch", xlim=(0, None), ylim=(0, 1))
    ax.legend(frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.14))
    ax.spines[["top", "right"]].set_visible(False)
    return ax
