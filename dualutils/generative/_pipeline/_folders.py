"""Finding and decoding the images in a folder."""

import contextlib
import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualutils._core.files import StrPath, as_path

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


def list_images(folder: StrPath) -> list[Path]:
    """Every image under `folder`, in one order on every system. Hidden files are left out."""
    root = as_path("folder", folder)
    if not root.exists():
        raise FileNotFoundError(f"there is no folder {root}")
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is not a folder of images")
    files = _images_under(root, frozenset())
    if len(files) < 2:
        found = f"only {files[0].name}" if files else "no images"
        raise ValueError(f"{root} holds {found}; expected at least 2 PNG, JPEG, WebP or BMP files")
    return files


def _images_under(folder: Path, ancestors: frozenset[Path]) -> list[Path]:
    real = folder.resolve()
    if real in ancestors:  # A link that leads back up.
        return []
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    files = []
    for entry in sorted(visible, key=lambda entry: entry.name):
        path = Path(entry.path)
        if entry.is_dir():
            files += _images_under(path, ancestors | {real})
        elif path.suffix.lower() in _SUFFIXES:
            files.append(path)
    return files


def read_images(paths: Sequence[Path]) -> list[NDArray[np.uint8]]:
    """Each file as upright uint8 RGB, `(height, width, 3)`."""
    # Pillow releases the interpreter lock while it decodes.
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(_read_image, paths))


def _read_image(path: Path) -> NDArray[np.uint8]:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            image.load()
            # Many sound photos have malformed tags. Pillow turns the pixels first, and only then
            # fails to write those tags back; if it cannot read them at all, there is no turn.
            with contextlib.suppress(*_METADATA_ERRORS):
                ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Exception as error:  # Each of Pillow's decoders has its own kinds of error.
        raise ValueError(f"cannot read the image {path}: {error}") from None


def _to_rgb(image: Any) -> NDArray[np.uint8]:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip these to white. It reads 16-bit colour by high byte.
        grey = np.asarray(image)
        if image.mode == "F" or grey.min() < 0 or grey.max() > 0xFFFF:
            raise ValueError("its pixels are not 8 or 16 bits, so their range is unknown")
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=-1)
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.asarray(image.convert("RGB"))
