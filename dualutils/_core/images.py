"""Image batches: their layout, their range of values, and 8-bit pixels."""

from typing import Any, Literal, TypeAlias

from dualutils._core import validation
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

Layout: TypeAlias = Literal["NCHW", "NHWC"]
ValueRange: TypeAlias = tuple[float, float]

LAYOUTS = ("NCHW", "NHWC")
CHANNELS = (1, 3)


def fitting_layouts(images: Array) -> list[Layout]:
    """The layouts in which this shape is a batch of grey or colour images."""
    shape = tuple(images.shape)
    if len(shape) != 4 or 0 in shape[1:]:
        return []
    channels: dict[Layout, int] = {"NCHW": shape[1], "NHWC": shape[3]}
    return [layout for layout, count in channels.items() if count in CHANNELS]


def read_layout(images: Array, layout: Layout | None, name: str = "images") -> Layout:
    """Check a batch's shape against `layout`, or find the only layout that fits it."""
    shape, fitting = tuple(images.shape), fitting_layouts(images)
    if layout is not None and validation.choice("layout", layout, LAYOUTS) in fitting:
        return layout
    if layout is not None or not fitting:
        raise ValueError(
            f"{name} must be a batch in {layout or 'NCHW or NHWC'} layout with 1 or 3 channels, "
            f"got shape {shape}"
        )
    if len(fitting) > 1:
        raise ValueError(f"{name} of shape {shape} could be NCHW or NHWC; pass layout=")
    return fitting[0]


def channels_last(backend: Backend, images: Array, layout: Layout) -> Array:
    return images if layout == "NHWC" else backend.xp.permute_dims(images, (0, 2, 3, 1))


def read_value_range(value_range: Any) -> ValueRange:
    if not isinstance(value_range, (tuple, list)) or len(value_range) != 2:
        raise TypeError(f"value_range must be a pair such as (-1, 1), got {value_range!r}")
    low = validation.number("value_range[0]", value_range[0])
    return low, validation.number("value_range[1]", value_range[1], low, above=True)


def is_uint8(backend: Backend, images: Array, name: str = "images") -> bool:
    """Tell 8-bit pixels from float ones. Any other dtype is an error."""
    if images is None:
        raise TypeError(f"{name} must be an array, got None")
    if images.dtype != backend.xp.uint8 and backend.kind(images) != "float":
        raise TypeError(f"{name} must be uint8 or floating-point, got {images.dtype}")
    return bool(images.dtype == backend.xp.uint8)


def clip_to_uint8(backend: Backend, x: Array) -> Array:
    """Cast floats, with NaN as 0. Left alone, torch and NumPy would wrap where JAX saturates."""
    xp = backend.xp
    return xp.astype(xp.where(x > 0, xp.where(x < 255, x, 255.0), 0.0), xp.uint8)
