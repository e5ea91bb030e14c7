"""The mean and covariance of a set of features, and the `.npz` files that hold them."""

import contextlib
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualutils._core import trees, validation
from dualutils._core.arrays import to_numpy
from dualutils._core.files import StrPath, as_path, atomic_write
from dualutils._core.images import LAYOUTS, Layout
from dualutils._core.types import Array
from dualutils.generative import _zips

_KEYS = ("mu", "sigma", "count", "protocol", "layout")


@dataclass(frozen=True, eq=False)
class Statistics:
    """The mean and covariance of some features. Any backend's arrays become NumPy float64.

    Attributes:
        mu: The `(dim,)` mean.
        sigma: The `(dim, dim)` covariance, over n - 1.
        count: The number of samples, or None if unknown, as in files that other tools wrote.
        protocol: Names the extractor, its weights and its resizing; or None if unknown.
        layout: How the images reached an extractor of your own: "NCHW", "NHWC", or None.

    Examples:
        >>> Statistics([0.0, 1.0], np.eye(2), count=100)
        Statistics(dim=2, count=100, protocol=None)
    """

    mu: NDArray[np.float64]
    sigma: NDArray[np.float64]
    count: int | None = None
    protocol: str | None = None
    layout: Layout | None = field(default=None, metadata=trees.ADDED)

    def __post_init__(self) -> None:
        mu, sigma = host_float64("mu", self.mu), host_float64("sigma", self.sigma)
        if mu.ndim != 1 or mu.size == 0 or sigma.shape != (mu.size, mu.size):
            raise ValueError(
                f"mu must have shape (dim,) and sigma (dim, dim), got {mu.shape} and {sigma.shape}"
            )
        if self.protocol is not None:
            validation.require_type("protocol", self.protocol, str)
        if self.layout is not None:
            validation.choice("layout", self.layout, LAYOUTS)
        count = None if self.count is None else validation.integer("count", self.count, 0)
        validation.set_fields(self, mu=mu, sigma=sigma, count=count)

    def __repr__(self) -> str:
        return f"Statistics(dim={self.mu.size}, count={self.count}, protocol={self.protocol!r})"


StatisticsLike: TypeAlias = Statistics | tuple[Array, Array]


def host_float64(name: str, values: Array) -> NDArray[np.float64]:
    """A float64 copy of any backend's real numbers."""
    return host_floats(name, values).astype(np.float64, copy=False)


def host_floats(name: str, values: Array) -> NDArray[Any]:
    """A copy of any backend's real numbers: float32 if that holds their dtype, or else float64."""
    try:
        array = to_numpy(values)
    except TypeError as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be an array of real numbers, got {array.dtype}")
    return array.astype(
        np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, copy=False
    )


def read_statistics(name: str, value: Any) -> Statistics:
    """`Statistics` or a `(mu, sigma)` pair, checked to be fit for a distance."""
    if isinstance(value, (tuple, list)) and len(value) == 2:
        try:
            value = Statistics(*value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
    if not isinstance(value, Statistics):
        raise TypeError(
            f"{name} must be Statistics or a (mu, sigma) pair, got {type(value).__name__}"
        )
    sigma = value.sigma
    largest = np.abs([sigma.min(), sigma.max()]).max()
    if not (np.isfinite(value.mu).all() and np.isfinite(largest)):
        raise ValueError(
            f"{name} holds NaN or infinite values: so did its features, or there were fewer than 2"
        )
    # Row sums against column sums: a test of symmetry that needs no transposed copy.
    skew = np.abs(sigma.sum(axis=0) - sigma.sum(axis=1)).max()
    if max(skew, -sigma.diagonal().min()) > 1e-3 * largest:
        raise ValueError(f"{name}: sigma must be a covariance, symmetric with no negative variance")
    return value


def require_same_protocol(
    name: str, protocol: str | None, other_name: str, other: str | None
) -> None:
    if None not in (protocol, other) and protocol != other:
        raise ValueError(
            f"{name} has protocol {protocol!r} but {other_name} has {other!r}; "
            "compute both with the same extractor"
        )


def other_layout(name: str, layout: Layout | None, other_name: str, other: Layout | None) -> str:
    return (
        f"{name} came from {layout} images but {other_name} from {other}, so their features do not "
        "match. Give the extractor one layout (for a path, statistics takes layout=); or, if each "
        "had the layout that it needs, pass (mu, sigma)"
    )


def require_same_dim(name: str, dim: int, other_name: str, other: int) -> None:
    if dim != other:
        raise ValueError(
            f"{name} has {dim} features but {other_name} has {other}; "
            "compute both with the same extractor, and with one of your own, the same layout="
        )


def save_statistics(path: StrPath, statistics: StatisticsLike) -> None:
    """Write an `.npz` file that pytorch-fid and pytorch-gan-metrics read too.

    Args:
        path: The file, which is replaced atomically. Missing folders are made.
        statistics: `Statistics`, or a pair of a `(dim,)` mean and a `(dim, dim)` covariance.

    Raises:
        ValueError: If the statistics are not finite, or `sigma` is not a covariance; or if `path`
            holds anything but statistics.
    """
    statistics = read_statistics("statistics", statistics)
    arrays: dict[str, Any] = {k: v for k, v in vars(statistics).items() if v is not None}
    require_replaceable(path := as_path("path", path))
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def require_replaceable(path: Path) -> None:
    """Samples come in `.npz` files too, so one slip could put their statistics in their place."""
    if not (path.is_file() and path.stat().st_size):
        return
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if all(name.removesuffix(".npy") in _KEYS for name in archive.namelist()):
            return
    raise ValueError(
        f"{path} holds images or other data, which writing statistics there would destroy; "
        "choose another path, or delete it first"
    )


def load_statistics(path: StrPath) -> Statistics:
    """Read saved statistics, ours or another tool's. Nothing is unpickled.

    Args:
        path: An `.npz` file with `mu` and `sigma`, and perhaps `count`, `protocol` and `layout`.
            Other keys are ignored.

    Returns:
        The statistics.

    Raises:
        ValueError: If the file is damaged, lacks a key, or expands past the limit for archives.
    """
    location = as_path("path", path)
    with location.open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError(f"it is cut short, or not an .npz file; {_zips.UNPACK_OTHERS}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                used = [
                    m for m in archive.zip.infolist() if m.filename.removesuffix(".npy") in _KEYS
                ]
                _zips.require_readable(location, used)
                statistics = _unpack(archive)
        except Exception as error:  # Damage surfaces as a dozen kinds of error.
            raise ValueError(f"cannot read statistics from {path}: {error}") from None
    return read_statistics(str(path), statistics)


def _unpack(archive: Any) -> Statistics:
    if missing := [key for key in ("mu", "sigma") if key not in archive]:
        raise ValueError(f"it lacks {' and '.join(missing)}; its keys are {sorted(archive)}")
    optional = {key: archive[key].item() for key in _KEYS[2:] if key in archive}
    return Statistics(archive["mu"], archive["sigma"], **optional)
