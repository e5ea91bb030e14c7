"""Smoothing windows, and convolution with them along the bins."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.types import Array
from dualutils.imbalance import _bins

WindowKind: TypeAlias = Literal["gaussian", "normal", "laplace", "triang"]


def kernel_window(
    kind: WindowKind = "gaussian", size: int = 5, sigma: float = 2.0, *, bins: int = 1
) -> NDArray[np.float64]:
    """A symmetric smoothing window. It is a setting, so always NumPy.

    Args:
        kind: "triang", "laplace", "normal" or "gaussian". The last is the papers' window: a normal
            curve whose tails wrap around, which makes it flatter.
        size: The odd number of taps.
        sigma: The curve's scale, in taps. "triang" has none.
        bins: The odd number of bins over which each tap is spread evenly.

    Returns:
        The `(size * bins,)` float64 window, with a peak of `1 / bins`.

    >>> kernel_window("triang", 3).tolist()
    [0.5, 1.0, 0.5]
    """
    kind = validation.choice("kind", kind, get_args(WindowKind))
    size, bins = _odd("size", size), _odd("bins", bins)
    sigma = validation.number("sigma", sigma, 0, above=True)
    half = size // 2
    reach = int(4 * sigma + 0.5) if kind == "gaussian" else half
    offsets = np.arange(-reach, reach + 1)
    with np.errstate(over="ignore"):  # A tiny sigma rightly leaves only the centre.
        if kind == "triang":
            curve = 1 - np.abs(offsets) / (half + 1)
        elif kind == "laplace":
            curve = np.exp(-np.abs(offsets) / sigma)
        else:
            curve = np.exp(-((offsets / sigma) ** 2) / 2)
    taps = np.bincount((offsets + half) % size, curve, size)
    taps = taps + taps[::-1]  # The two sides were summed in opposite orders.
    window: NDArray[np.float64] = np.repeat(taps / taps.max(), bins) / bins
    return window


def _odd(name: str, value: Any) -> int:
    if validation.integer(name, value) % 2 == 0:
        raise ValueError(f"{name} must be odd, so that the window has a centre, got {value}")
    return int(value)


def read_window(window: Any) -> tuple[float, ...]:
    taps = _bins.read_vector("window", window)
    if len(taps) % 2 == 0:
        raise ValueError(f"window must have an odd length, to have a centre, got {len(taps)}")
    if not (np.isfinite(taps).all() and (taps >= 0).all() and taps[len(taps) // 2] > 0):
        raise ValueError(
            f"window must be finite and not negative, with a positive centre, got {taps.tolist()}"
        )
    return tuple(taps.tolist())


def convolve(padded: Array, window: Sequence[float]) -> Array:
    """Convolve along axis 0, which has been padded by half a window at each end."""
    size = padded.shape[0] - len(window) + 1
    return sum([tap * padded[i : i + size] for i, tap in enumerate(window[::-1])])
