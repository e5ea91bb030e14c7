"""The reliability diagram and the confusion matrix."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils.plot import _canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_WRITTEN = 20  # With more classes, the cells are too small for their numbers.
_MOST_NAMED = 50


def reliability(result: Mapping[str, Any], *, ax: "Axes | None" = None) -> "Axes":
    """Draw accuracy against confidence. A calibrated model lies on the diagonal.

    Each bin is a point at its mean confidence, with a 95% Wilson interval for its accuracy, so
    that a bin of few samples looks as uncertain as it is. Bars show the bins' shares of samples.

    Args:
        result: What `Calibration.compute` returned, or a `Collection` that holds one.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    confidence, accuracy, count, ece = (
        _canvas.read_field(result, name, "Calibration.compute")
        for name in ("confidence", "bin_accuracy", "count", "ece")
    )
    ax = _canvas.axes(ax, 4.6, 4.6)
    bins, seen = len(count), count > 0
    ax.bar(
        (np.arange(bins) + 0.5) / bins,
        count / max(count.sum(), 1),
        0.92 / bins,
        color=_canvas.GREY,
        alpha=0.25,
        label="Share of samples",
    )
    ax.plot([0, 1], [0, 1], "--", color=_canvas.GREY, linewidth=1, label="Calibrated")
    x, y = confidence[seen], accuracy[seen]
    ax.vlines(x, *_wilson_interval(y, count[seen]), color=_canvas.BLUE, alpha=0.35, linewidth=2)
    label = "Accuracy, 95% interval"
    ax.plot(x, y, "o-", color=_canvas.BLUE, markersize=5, clip_on=False, zorder=3, label=label)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Accuracy", aspect="equal")
    ax.legend(loc="upper left", title=f"ECE {float(ece):.1%}", alignment="left", fontsize="small")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _wilson_interval(rate: NDArray[Any], count: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    extra = 1.96**2 / count
    middle = rate + extra / 2
    reach = np.sqrt(extra * (rate * (1 - rate) + extra / 4))
    return (middle - reach) / (1 + extra), (middle + reach) / (1 + extra)


def confusion(
    result: Mapping[str, Any],
    *,
    class_names: _canvas.ClassNames | None = None,
    normalize: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the confusion matrix, with a row for each true class.

    A cell's colour is its share of the row, on a square-root scale that keeps rare mistakes
    visible. With up to 20 classes, the cells that are not empty show their numbers.

    Args:
        result: What `Classification(..., matrix=True).compute` returned, or a `Collection` that
            holds one.
        class_names: A name for each class, in order; or an `id2label` or `label2id` dict. By
            default, its index.
        normalize: Write each cell's percentage of its row, in place of its count.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    matrix = _canvas.read_field(result, "confusion", "Classification(..., matrix=True).compute")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"result['confusion'] must be a square matrix, got shape {matrix.shape}")
    classes, normalize = len(matrix), validation.flag("normalize", normalize)
    names = _canvas.read_class_names(class_names, classes)
    side = min(max(2 + 0.36 * classes, 4), 10)
    ax = _canvas.axes(ax, side + 1, side)
    from matplotlib import colors, ticker

    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    image = ax.imshow(shares, cmap="Blues", norm=colors.PowerNorm(0.5, vmin=0, vmax=1))
    ax.figure.colorbar(
        image,
        cax=ax.inset_axes((1.04, 0, 0.04, 1)),
        label="Share of the true class",
        ticks=[0, 0.01, 0.05, 0.1, 0.25, 0.5, 1],
        format=ticker.PercentFormatter(1, decimals=0),
    )
    ax.set(xlabel="Predicted class", ylabel="True class")
    if classes <= _MOST_NAMED:
        slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(
            range(classes),
            names,
            **(slanted if max(map(len, names)) > 2 else {}),
            **_canvas.AS_TYPED,
        )
        ax.set_yticks(range(classes), names, **_canvas.AS_TYPED)
        ax.tick_params(length=0, labelsize="medium" if classes <= _MOST_WRITTEN else "small")
    if classes <= _MOST_WRITTEN:
        for row, column in np.argwhere(matrix).tolist():
            share = shares[row, column]
            percentage = f"{share:.0%}" if share >= 0.01 else "<1%"
            text = percentage if normalize else str(matrix[row, column])
            color, size = "white" if share > 0.35 else "black", min(9, 40 / len(text))
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize=size)
    return ax
