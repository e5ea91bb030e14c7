"""Decoding image files, as people have them, to 8-bit RGB."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Item = TypeVar("_Item")

# Pillow needs a plugin for the last three. Without one they are an error, not silently left out.
_SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .webp .bmp .gif .tif .tiff .ppm .pgm .avif .heic .heif .jxl".split()  # noqa: SIM905
)
_THREADS = 8
_METADATA_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags.
_WHITE_IS_ZERO, _UNSIGNED = 0, 1


def is_image(parts: Sequence[str]) -> bool:
    """Whether a relative path, in parts, has an image's suffix and is not hidden."""
    suffix = os.path.splitext(parts[-1])[1]  # noqa: PTH122 (a Path for each name is slow)
    return suffix.lower() in _SUFFIXES and not is_hidden(parts)


def is_hidden(parts: Sequence[str]) -> bool:
    return any(part.startswith(".") and part not in (".", "..") for part in parts)


def require_enough(where: object, names: Sequence[str]) -> None:
    if len(names) < 2:
        found = f"only {names[0]}" if names else "no images"
        raise ValueError(f"{where} holds {found}; expected at least 2 PNG, JPEG, WebP or BMP files")


def in_threads(
    read: Callable[[_Item], NDArray[np.uint8]], items: Sequence[_Item]
) -> list[NDArray[np.uint8]]:
    # Pillow releases the interpreter lock while it decodes.
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(read, items))


@contextlib.contextmanager
def naming_errors(name: object) -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(
            f"cannot read the image {name}: it is damaged, or in a format that Pillow lacks"
        ) from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds of error.
        raise ValueError(f"cannot read the image {name}: {error}") from None


def decoded_bytes(file: IO[bytes]) -> int:
    """The size of what `decode` would return, from the header alone."""
    from PIL import Image

    with Image.open(file) as image:
        return 3 * image.width * image.height


def decode(file: IO[bytes]) -> NDArray[np.uint8]:
    """Upright uint8 RGB, `(height, width, 3)`.

    It takes an open file because Pillow maps a path into memory, which scrambles a turned TIFF.
    """
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        image.load()
        # Many sound photos have malformed tags. Pillow turns the pixels first, and only then
        # fails to write those tags back; if it cannot read them at all, there is no turn.
        with contextlib.suppress(*_METADATA_ERRORS):
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def _to_rgb(image: Any) -> NDArray[np.uint8]:
    tags = image.tag_v2 if image.format == "TIFF" else {}
    # Pillow's mode I holds 16-bit PNG and PGM files, but also any 32-bit one.
    unknown_depth = image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM"))
    if unknown_depth or tags.get(_SAMPLE_FORMAT, [_UNSIGNED])[0] != _UNSIGNED:
        raise ValueError(
            "its pixels are signed, 32-bit or floating-point, so their range is unknown; "
            "save it with 8 or 16 unsigned bits"
        )
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip these to white. It reads 16-bit colour by high byte.
        depth = tags.get(_BITS_PER_SAMPLE, [16])[0]
        grey = (np.asarray(image) >> (depth - 8)).astype(np.uint8)
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
            grey = 255 - grey
        return np.repeat(grey[..., None], 3, axis=-1)
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.asarray(image.convert("RGB"))
