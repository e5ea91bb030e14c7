"""Each bin's feature statistics at the end of an epoch, and their smoothing along the bins."""

from dualutils._core.moments import Moments, divide, sizes
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.imbalance import _window


def statistics(backend: Backend, moments: Moments, probabilistic: bool) -> tuple[Array, Array]:
    """Each bin's mean and variance; if `probabilistic`, `[M | Q]` and V."""
    size, mean = sizes(backend, moments), moments.origin + moments.offset
    if not probabilistic:
        return mean, divide(backend, moments.squares, size - 1)
    half = mean.shape[1] // 2
    noise = mean[:, half:]
    uncertainty = divide(backend, noise, size)
    var = divide(backend, moments.squares[:, :half] + (size - 1) * noise, size)
    return backend.xp.concat([mean[:, :half], uncertainty], axis=1), var


def smoothed(
    backend: Backend, mean: Array, var: Array, seen: Array, window: tuple[float, ...]
) -> tuple[Array, Array]:
    """Weighted means over the neighbours ever seen. The others hold zeros, and so add nothing."""
    xp = backend.xp
    ids = _reflected(backend, mean, len(window) // 2)

    def convolve(x: Array, power: int = 1) -> Array:
        return _window.convolve(backend.take_rows(x, ids), [tap**power for tap in window])

    weight = xp.where(seen, convolve(backend.widen(seen)), 1.0)
    if mean.shape == var.shape:
        return convolve(mean) / weight, convolve(var) / weight
    half = var.shape[1]  # Probabilistic, so the means are followed by their variances.
    parts = [convolve(mean[:, :half]) / weight, convolve(mean[:, half:], 2) / (weight * weight)]
    return xp.concat(parts, axis=1), convolve(var) / weight


def _reflected(backend: Backend, table: Array, margin: int) -> Array:
    """`numpy.pad(range(len(table)), margin, "reflect")`, made on the table's device."""
    xp, size = backend.xp, table.shape[0]
    period = max(2 * (size - 1), 1)
    steps = backend.as_index(xp.arange(-margin, size + margin, device=backend.device(table)))
    return xp.minimum(steps % period, -steps % period)
