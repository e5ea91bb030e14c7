"""Decoding image files, as people have them, to 8-bit RGB."""

import contextlib
import io
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The most pixels, or bytes of files, that are held at once. One sample may be larger.
GROUP_BYTES = 2**27

# Pillow cannot read the last row without a plugin. They are then an error, not left out unseen.
_SUFFIXES = frozenset(
    """.png .apng .jpg .jpeg .jpe .jfif .pjpeg .mpo .webp .avif .bmp .dib .gif .tif .tiff .tga
    .ppm .pgm .pbm .pnm .pfm .jp2 .j2k .jpx .qoi .pcx .dds .psd .sgi
    .heic .heif .jxl .exr .dcm""".split()  # noqa: SIM905
)
_FILES_TO_SHOW_A_DEPTH = 16
_THREADS = min(8, os.cpu_count() or 1)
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


def require_full_depth(
    fetch: Callable[[int], bytes], name: Callable[[int], str], count: int
) -> None:
    """Refuse 16-bit files that use 12 bits or fewer. One may just be dark, so several are asked."""
    from PIL import Image

    dark = None
    for index in range(0, count, -(-count // _FILES_TO_SHOW_A_DEPTH)):
        with _naming_errors(name(index)), Image.open(io.BytesIO(fetch(index))) as image:
            if ";16" in str(image.tile):  # The mode does not tell the depth of colour.
                if _to_rgb(image).max() >= 16:
                    return
                dark = name(index)
    if dark is not None:
        raise ValueError(
            f"16-bit images such as {dark} have no value above 4,095 of 65,535, so they would be "
            "read as black. Scale them to fill 16 bits, or save them with 8"
        )


def decode_in_groups(
    fetch: Callable[[int], bytes], name: Callable[[int], str], indices: NDArray[np.int64]
) -> Iterator[list[NDArray[np.uint8]]]:
    """The images in order, as upright `(height, width, 3)` RGB, at most `GROUP_BYTES` at a time."""
    from PIL import Image, ImageOps

    def open_header(index: int) -> tuple[int, Any, int]:
        with _naming_errors(name(index)):
            # Not from a path: Pillow would map it into memory, which scrambles a turned TIFF.
            image = Image.open(io.BytesIO(content := fetch(index)))
        return index, image, max(len(content), 3 * image.width * image.height)

    def decode(index: int, image: Any) -> NDArray[np.uint8]:
        with _naming_errors(name(index)), contextlib.closing(image):
            image.load()
            # Many sound photos have malformed tags. Pillow turns the pixels first, and only then
            # fails to write those tags back; if it cannot read them at all, there is no turn.
            with contextlib.suppress(*_METADATA_ERRORS):
                ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)

    # Pillow releases the interpreter lock while it decodes.
    with ThreadPoolExecutor(_THREADS) as pool:
        group: list[tuple[int, Any]] = []
        held = 0
        for start in range(0, len(indices), _THREADS):
            for index, image, size in pool.map(open_header, indices[start : start + _THREADS]):
                if group and held + size > GROUP_BYTES:
                    yield list(pool.map(decode, *zip(*group, strict=True)))
                    group, held = [], 0
                group.append((index, image))
                held += size
        yield list(pool.map(decode, *zip(*group, strict=True)))


@contextlib.contextmanager
def _naming_errors(name: object) -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(
            f"cannot read the image {name}: it is damaged, or in a format that Pillow lacks"
        ) from None
    except Exception as error:  # Each of Pillow's decoders has its own kinds of error.
        raise ValueError(f"cannot read the image {name}: {error}") from None


def _to_rgb(image: Any) -> NDArray[np.uint8]:
    """As a viewer shows it on a white page: the colours under a transparent pixel are arbitrary."""
    from PIL import Image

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
        levels = np.asarray(image)
        grey = (levels >> (depth - 8)).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
            grey = 255 - grey
        return np.repeat(grey[..., None], 3, axis=-1)
    if image.has_transparency_data:
        image, front = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        image.paste(front, mask=front)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
