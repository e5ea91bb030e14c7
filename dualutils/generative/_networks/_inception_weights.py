"""Finding, downloading, checking and caching the Inception network's weights."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualutils._core.arrays import to_numpy
from dualutils._core.backends import missing_extra
from dualutils._core.files import StrPath, as_path, atomic_write
from dualutils._core.terminal import progress_bar
from dualutils._core.types import Array
from dualutils.checkpoint import load_torch
from dualutils.generative._networks import _inception_layers

FILE_NAME = "pt_inception-2015-12-05-6726825d.pth"
URL = f"https://github.com/w86763777/pytorch-gan-metrics/releases/download/v0.1.0/{FILE_NAME}"
SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
SOURCE_VARIABLE = "DUALUTILS_INCEPTION_WEIGHTS"
CACHE_VARIABLE = "DUALUTILS_CACHE"

_TIMEOUT_SECONDS = 60

Weights: TypeAlias = dict[str, NDArray[np.float32]]


def read(weights: StrPath | Mapping[str, Array] | None) -> Weights:
    """The arrays that the network uses, checked, from any source that `Inception` accepts."""
    if isinstance(weights, Mapping):
        return _checked("weights", weights)
    if weights is None:
        weights = os.environ.get(SOURCE_VARIABLE) or URL
        if weights.startswith(("http://", "https://")):
            return _read_standard(weights)
    if not isinstance(weights, (str, os.PathLike)):
        raise TypeError(
            f"weights must be a file or a mapping of names to arrays, got {type(weights).__name__}"
        )
    path = as_path("weights", weights)
    if not path.is_file():
        raise FileNotFoundError(f"there is no Inception weight file at {path}")
    return (
        _read_safetensors(path) if path.suffix == ".safetensors" else _read_pth(path, _hash(path))
    )


def _cache() -> Path:
    import platformdirs

    folder = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("dualutils", False)
    return Path(folder).expanduser()


def _converted(digest: str) -> Path:
    # Named by the original's hash, so a local copy of the standard file also serves the default.
    return _cache() / f"inception-{digest[:16]}.safetensors"


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_standard(url: str) -> Weights:
    from filelock import FileLock

    if _converted(SHA256).exists():
        return _read_cached(SHA256)
    path = _cache() / FILE_NAME
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"cannot make the cache {path.parent}; set {CACHE_VARIABLE}: {error}"
        ) from None
    with FileLock(f"{path}.lock"):
        # Another rank may have done all this while we waited.
        if _converted(SHA256).exists():
            return _read_cached(SHA256)
        if not path.exists():
            _download(url, path)
        elif (digest := _hash(path)) != SHA256:
            raise ValueError(
                f"{path} has SHA-256 {digest}, expected {SHA256}; replace or delete it"
            )
        return _read_pth(path, SHA256)


def _download(url: str, path: Path) -> None:
    import http.client
    import urllib.request

    digest = hashlib.sha256()
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            atomic_write(path) as file,
            progress_bar(FILE_NAME, getattr(response, "length", None), unit="B") as bar,
        ):
            while chunk := response.read(1 << 20):
                file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
            if digest.hexdigest() != SHA256:
                raise OSError(f"what arrived has SHA-256 {digest.hexdigest()}, expected {SHA256}")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"cannot download the Inception weights from {url} ({error}). Fetch that file "
            f"elsewhere and put it at {path}, or name a copy in {SOURCE_VARIABLE}"
        ) from None


def _read_pth(path: Path, digest: str) -> Weights:
    from safetensors.numpy import save

    converted = _converted(digest)
    if converted.exists():
        return _read_cached(digest)
    try:
        state = load_torch(path)
    except ModuleNotFoundError as error:
        feature = f"converting {path}, once, to {converted} (or copy that from another machine)"
        raise missing_extra(feature, "torch", error) from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} must hold a state dict, got {type(state).__name__}")
    weights = _checked(str(path), state)
    # A cache that cannot be written only costs this conversion again.
    with contextlib.suppress(OSError), atomic_write(converted) as file:
        file.write(save(weights))
    return weights


def _read_cached(digest: str) -> Weights:
    try:
        return _read_safetensors(_converted(digest))
    except ValueError as error:
        raise ValueError(f"{error}. Delete this cached file, and it will be made again") from None


def _read_safetensors(path: Path) -> Weights:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return _checked(str(path), load_file(path))
    except SafetensorError as error:
        raise ValueError(f"cannot read weights from {path}: {error}") from None


def _checked(source: str, arrays: Mapping[str, Any]) -> Weights:
    weights = {}
    for name, shape in _inception_layers.weight_shapes().items():
        if name not in arrays:
            raise ValueError(f"{source} lacks {name!r}, so it is not the FID Inception-v3")
        weights[name] = np.ascontiguousarray(to_numpy(arrays[name]), np.float32)
        if weights[name].shape != shape:
            raise ValueError(
                f"{source} has shape {weights[name].shape} for {name!r}, but the FID Inception-v3 "
                f"has {shape}. It is not torchvision's Inception-v3"
            )
        if not np.isfinite(weights[name]).all():
            raise ValueError(f"{source} has NaN or infinite values in {name!r}")
    return weights
