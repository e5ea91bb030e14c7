"""Converting image batches to 8 bits, and grids of them."""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from dualutils._core import validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.files import StrPath, as_path, atomic_write
from dualutils._core.images import (
    Layout,
    ValueRange,
    channels_last,
    clip_to_uint8,
    is_uint8,
    read_layout,
    read_value_range,
)
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.generative._statistics import host_floats

# Samplers overshoot a little, and that is clipped. A wrong value_range puts many values far out.
_MARGIN = 0.25  # Of the range's width.
_TOLERATED_SHARE = 0.01
_IMAGES_TO_SHOW_A_RANGE = 16


def to_uint8(images: ArrayT | HostData, *, value_range: ValueRange = (-1, 1)) -> ArrayT:
    """Round float pixels to uint8, as saving them would: `trunc(clip(127.5 x + 128, 0, 255))`.

    The arithmetic is float32 whatever the dtype. NaN becomes 0.

    Args:
        images: Floats of any shape. uint8 passes through.
        value_range: The `(low, high)` that map to 0 and 255. Values outside are clipped.

    Returns:
        uint8 pixels of the same shape, on the same backend and device.

    Raises:
        ValueError: If floats on the host are plainly on the scale of 0 to 255, and
            `value_range` is not.

    Examples:
        >>> to_uint8([-1.0, 0.0, 1.0, 7.0]).tolist()
        [0, 128, 255, 255]
    """
    value_range = read_value_range(value_range)
    backend, (images,) = dispatch(images=images)
    if is_uint8(backend, images):
        return cast(ArrayT, images)
    values = backend.peek(images) if value_range[1] <= 1 else None
    if values is not None and values.size and values.min() >= 0 and 64 < values.max() <= 255:
        raise ValueError(
            f"images has values up to {values.max():.4g}, which value_range={value_range} would "
            "turn white; pass value_range=(0, 255)"
        )
    return cast(ArrayT, _quantize(backend, images, value_range=value_range))


@formula(per_sample=True)
def _quantize(backend: Backend, images: Array, *, value_range: ValueRange) -> Array:
    xp = backend.xp
    low, high = value_range
    scale = 255 / (high - low)
    levels = xp.astype(backend.stop_gradient(images), xp.float32) * scale + (0.5 - low * scale)
    return clip_to_uint8(backend, levels)


def image_grid(
    images: ArrayT | HostData, columns: int | None = None, *, layout: Layout | None = None
) -> ArrayT:
    """Tile a batch, row by row, into one image. Cells left over are zero.

    Args:
        images: `(N, C, H, W)` or `(N, H, W, C)`, with 1 or 3 channels.
        columns: The images in each row. By default the grid is as square as it can be.
        layout: "NCHW" or "NHWC", needed only where both fit the shape.

    Returns:
        `(C, rows * H, columns * W)`, or with C last if it came last, in the same dtype.

    Examples:
        >>> import numpy as np
        >>> image_grid(np.ones((5, 3, 8, 8))).shape
        (3, 16, 24)
    """
    backend, (images,) = dispatch(images=images)
    validation.require_real(backend, "images", images)
    layout = read_layout(images, layout)
    if images.shape[0] == 0:
        raise ValueError(f"images must hold at least one image, got shape {tuple(images.shape)}")
    if columns is None:
        columns = math.ceil(math.sqrt(images.shape[0]))
    return cast(
        ArrayT,
        _tile(backend, images, columns=validation.integer("columns", columns), layout=layout),
    )


@formula()
def _tile(backend: Backend, images: Array, *, columns: int, layout: Layout) -> Array:
    xp = backend.xp
    images = channels_last(backend, images, layout)
    count, height, width, channels = images.shape
    rows = -(-count // columns)
    blank = xp.broadcast_to(xp.zeros_like(images[:1]), (rows * columns - count, *images.shape[1:]))
    cells = xp.reshape(xp.concat([images, blank]), (rows, columns, height, width, channels))
    lines = xp.permute_dims(cells, (0, 2, 1, 3, 4))
    grid = xp.reshape(lines, (rows * height, columns * width, channels))
    return grid if layout == "NHWC" else xp.permute_dims(grid, (2, 0, 1))


def save_image_grid(
    images: Array,
    path: StrPath,
    *,
    columns: int | None = None,
    value_range: ValueRange | None = None,
    layout: Layout | None = None,
) -> None:
    """Write `image_grid(to_uint8(images))` to an image file.

    Args:
        images: `(N, C, H, W)` or `(N, H, W, C)`, with 1 or 3 channels: uint8 or floats.
        path: The file, which is replaced atomically. Its suffix chooses the format.
        columns: The images in each row. By default the grid is as square as it can be.
        value_range: The `(low, high)` of float pixels. Values outside are clipped. By default
            whichever of (0, 1), (-1, 1) and (0, 255) suits them.
        layout: "NCHW" or "NHWC", needed only where both fit the shape.
    """
    from PIL import Image

    path = as_path("path", path)
    file_format = Image.registered_extensions().get(path.suffix.lower())
    if file_format is None or file_format not in Image.SAVE:
        raise ValueError(f"path must end in an image suffix such as .png or .jpg, got '{path}'")
    backend, (images,) = dispatch(images=images)
    layout = read_layout(images, layout)
    if value_range is None:
        value_range = (
            (0, 255) if is_uint8(backend, images) else _usual_range(host_floats("images", images))
        )
    pixels = to_uint8(images, value_range=value_range)
    grid = backend.to_numpy(image_grid(pixels, columns, layout=layout))
    if layout == "NCHW":
        grid = grid.transpose(1, 2, 0)
    with atomic_write(path) as file:
        Image.fromarray(grid[..., 0] if grid.shape[-1] == 1 else grid).save(file, file_format)


def _usual_range(pixels: NDArray[Any]) -> ValueRange:
    finite = pixels[np.isfinite(pixels)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if low >= 0 and high <= 1:
        return 0, 1
    # An untrained generator overshoots (-1, 1) on both sides.
    if high <= 16 * max(-low, 0.5) or np.mean(finite > 2) < _TOLERATED_SHARE:
        return -1, 1
    if high > 255 * (1 + _MARGIN):
        raise ValueError(f"images has values from {low:.4g} to {high:.4g}; pass their value_range")
    return 0, 255


class PixelCheck:
    """`to_uint8` for the batches of a score, which a wrong range would falsify in silence."""

    def __init__(self, value_range: ValueRange | None, clip: bool) -> None:
        self._value_range, self._clip = value_range, clip
        self._extremes: list[NDArray[Any]] = []  # Of each of the first images.

    def to_uint8(self, backend: Backend, name: str, images: Array, numbers: NDArray[Any]) -> Array:
        """`numbers` names the leading images; any after those are padding. Waits for the device."""
        value_range = self._value_range
        if is_uint8(backend, images, name):
            return images
        if value_range is None:
            raise ValueError(
                f"{name} has dtype {images.dtype}, so pass value_range=(-1, 1) or (0, 1), "
                "or give uint8"
            )
        survey = backend.to_numpy(_survey(backend, images, value_range=value_range))[: len(numbers)]
        finite, far_out, lowest, highest = survey.T
        if not finite.all():
            raise ValueError(
                f"{name} holds NaN or infinite pixels, in sample {numbers[finite.argmin()]}"
            )
        if not self._clip and len(numbers) and far_out.mean() > _TOLERATED_SHARE:
            raise ValueError(
                f"{name} has values from {lowest.min():.4g} to {highest.max():.4g}, and "
                f"{far_out.mean():.0%} lie far outside value_range=({value_range[0]:g}, "
                f"{value_range[1]:g}). Correct value_range; or, if the generator overshoots it, "
                "pass clip=True to clip them and go on"
            )
        if len(self._extremes) < _IMAGES_TO_SHOW_A_RANGE:
            self._extremes.extend(survey[:, 2:])
            if len(self._extremes) >= _IMAGES_TO_SHOW_A_RANGE:
                _refuse_narrower(name, np.min(self._extremes), np.max(self._extremes), value_range)
        return _quantize(backend, images, value_range=value_range)


def _refuse_narrower(name: str, lowest: float, highest: float, value_range: ValueRange) -> None:
    """An untrained generator's images are pale too, so a narrow spread alone proves nothing."""
    low, width = -1 if lowest < -0.1 else 0, value_range[1] - value_range[0]
    fills = max(abs(lowest - low), abs(highest - 1)) <= 0.1 * (1 - low)
    stops_at_zero = 0 <= lowest < 1 / 256 and 0.25 < highest <= 1
    is_all_but_lost = width >= 64 and 0 < max(-lowest, highest) <= 2
    if is_all_but_lost or ((fills or stops_at_zero) and width >= 2 * (1 - low)):
        raise ValueError(
            f"{name} has values from {lowest:.3g} to {highest:.3g}, which looks like "
            f"value_range=({low}, 1), not ({value_range[0]:g}, {value_range[1]:g}). "
            "If the images really are so pale, round them yourself with to_uint8"
        )


@formula()
def _survey(backend: Backend, images: Array, *, value_range: ValueRange) -> Array:
    """A row per image: whether it is finite, its share far out of range, its lowest and highest."""
    xp, within = backend.xp, tuple(range(1, images.ndim))
    images = xp.astype(backend.stop_gradient(images), xp.float32)
    low, high = value_range
    margin = _MARGIN * (high - low)
    far_out = xp.astype((images < low - margin) | (images > high + margin), xp.float32)
    finite = xp.astype(xp.all(xp.isfinite(images), axis=within), xp.float32)
    extremes = [xp.min(images, axis=within), xp.max(images, axis=within)]
    return xp.stack([finite, xp.mean(far_out, axis=within), *extremes], axis=1)
