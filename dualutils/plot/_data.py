"""Pictures of a dataset: its suspect labels, and how its labels are spread."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.arrays import to_numpy
from dualutils._core.types import Array
from dualutils.plot import _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROW_HEIGHT = 1.36  # In image widths: an image, and two lines of caption.


def suspects(
    result: Any,
    images: Any,
    labels: Array,
    *,
    count: int = 12,
    columns: int = 6,
    class_names: _canvas.ClassNames | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the samples most likely to be mislabelled, with their given and suggested labels.

    Args:
        result: What `LabelAudit.compute` returned.
        images: Anything for which `images[i]` is sample i's image, `(H, W)`, `(H, W, C)` or
            `(C, H, W)`, with 1, 3 or 4 channels. Only the images that are drawn are read. Colour
            images of uint8 are drawn as they are, and others are stretched to their own range.
        labels: The `(N,)` labels that training used.
        count: How many suspects to draw at most, the worst first.
        columns: How many go in a row.
        class_names: A name for each class, in order; or an `id2label` or `label2id` dict. By
            default, its index.
        ax: The matplotlib axes to draw the whole grid on. By default, those of a new figure.

    Returns:
        The axes.
    """
    found, suggested = (
        _canvas.read_field(result, name, "LabelAudit.compute") for name in ("suspects", "suggested")
    )
    given = validation.per_sample("labels", to_numpy(labels), suggested.shape).astype(np.int64)
    shown = found[: validation.integer("count", count)].tolist()
    columns = min(validation.integer("columns", columns), max(len(shown), 1))
    pictures = [_read_image(f"images[{i}]", images[i]) for i in shown]
    classes = max(given.max(initial=0), suggested.max(initial=0)) + 1
    names = _canvas.read_class_names(class_names, int(classes))

    rows = max(math.ceil(len(shown) / columns), 1)
    ax = _canvas.axes(ax, 1.4 * max(columns, 3), 1.4 * rows * _ROW_HEIGHT + 0.4)
    caption: dict[str, Any] = {"ha": "center", "va": "top", "fontsize": "small"} | _canvas.AS_TYPED
    for place, (i, picture) in enumerate(zip(shown, pictures, strict=True)):
        x, y = place % columns + 0.5, place // columns * _ROW_HEIGHT + 0.5
        height, width = 0.45 * np.array(picture.shape[:2]) / max(picture.shape[:2])
        ax.imshow(picture, cmap="gray", extent=(x - width, x + width, y + height, y - height))
        ax.text(x, y + 0.5, f"#{i} given: {names[given[i]]}", color=_canvas.ORANGE, **caption)
        ax.text(x, y + 0.64, f"suggested: {names[suggested[i]]}", color=_canvas.BLUE, **caption)
    ax.set(xlim=(0, columns), ylim=(rows * _ROW_HEIGHT, 0), aspect="equal")
    ax.set_title(f"{len(shown)} of {len(found)} suspect labels" if shown else "No suspect labels")
    ax.set_axis_off()
    return ax


def _read_image(name: str, image: Any) -> NDArray[Any]:
    """`(H, W)`, `(H, W, 3)` or `(H, W, 4)`, in a range that matplotlib takes."""
    if isinstance(image, (tuple, dict)):
        raise TypeError(f"{name} must be an image alone, got a {type(image).__name__}")
    pixels, channels = to_numpy(image), (1, 3, 4)
    if pixels.ndim == 3 and pixels.shape[0] in channels and pixels.shape[2] not in channels:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] not in channels):
        raise ValueError(
            f"{name} must have shape (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 channels, "
            f"got {pixels.shape}"
        )
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.dtype == np.uint8:
        return pixels
    pixels = pixels.astype(np.float64)
    stretched: NDArray[Any] = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return stretched


def label_density(
    density: Array, edges: Array, *, smoothed: Array = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw how many labels lie in each bin.

    Args:
        density: The `(B,)` result of `imbalance.label_density`.
        edges: The `(B + 1,)` edges that it was given. An infinite end is drawn as one more bin
            of the usual width.
        smoothed: Its `(B,)` result with a `window`, to draw as a line. The line is scaled to the
            total of `density`, since a window need not sum to 1.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    counts, bounds = (to_numpy(x).astype(np.float64) for x in (density, edges))
    if counts.ndim != 1 or bounds.shape != (len(counts) + 1,):
        raise ValueError(
            f"density must be the result of imbalance.label_density, with a count for each bin "
            f"between the edges; got shapes {counts.shape} and {bounds.shape}"
        )
    line = None if smoothed is None else to_numpy(smoothed).astype(np.float64)
    if line is not None and line.shape != counts.shape:
        raise ValueError(f"smoothed must have density's shape, {counts.shape}, got {line.shape}")
    finite = bounds[np.isfinite(bounds)] if np.isfinite(bounds).any() else np.zeros(1)
    width = float(np.median(np.diff(finite))) if len(finite) > 1 else 1.0
    bounds = np.nan_to_num(bounds, neginf=finite[0] - width, posinf=finite[-1] + width)

    ax = _canvas.axes(ax, 6, 3.4)
    ax.stairs(counts, bounds, fill=True, color=_canvas.BLUE, alpha=0.45, label="Counted")
    if line is not None:
        scaled = line * (counts.sum() / (line.sum() or 1))
        ax.plot((bounds[:-1] + bounds[1:]) / 2, scaled, color=_canvas.ORANGE, label="Smoothed")
        ax.legend(frameon=False)
    ax.set(xlabel="Label", ylabel="Samples", xlim=(bounds[0], bounds[-1]), ylim=(0, None))
    ax.spines[["top", "right"]].set_visible(False)
    return ax
