"""What checkpoints and snapshots need from a backend, beyond the hooks that every topic shares."""

from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from dualutils._core.backends import BACKENDS, backend_of, is_array, load_hooks
from dualutils._core.types import Array


class Storage(Protocol):
    """A backend's `storage` module. A PRNG key is its integer data and its generator's name."""

    def describe(self, x: Array) -> tuple[np.dtype[Any], tuple[int, ...], str | None]:
        """The dtype and shape that `fetch` would give, and the generator if `x` is a key.

        `x` may be abstract. Raises `TypeError` for a kind of array that cannot be stored.
        """

    def is_readable(self, x: Array) -> bool:
        """False for an array without values: traced, donated, lazy, or on the meta device.

        Raises `TypeError` for a kind of array whose values cannot be taken out.
        """

    def is_local(self, x: Array) -> bool:
        """Whether this process holds all of `x`."""

    def fetch(self, x: Array) -> NDArray[Any]:
        """All of `x` on the host. Unless it is local, every process must call this."""

    def fetch_is_view(self, x: Array) -> bool:
        """Whether what `fetch` gives may share the memory of `x`."""

    def wrap_on_host(self, values: NDArray[Any], key_impl: str | None) -> Array:
        """`values` as the backend's array on the host; left in NumPy if its dtype would change."""

    def place(self, values: NDArray[Any], like: Array) -> Array:
        """`values` on the devices of `like`, which `describe`s the same. Never communicates."""

    def spell_constant(self, value: Any) -> tuple[str, str] | None:
        """The kind and the text of a dtype or device object; None for anything else."""

    def find_constant(self, kind: str, text: str) -> Any:
        """The reverse of `spell_constant`, or None."""


class Pickles(Protocol):
    """The torch backend's `pickles` module."""

    def read(self, file: BinaryIO) -> Any:
        """What `torch.save` wrote, with tensors on the CPU. Runs no code from the file."""


def storage(name: str) -> Storage:
    hooks: Storage = load_hooks(name, "storage")
    return hooks


def storage_if_installed(name: str) -> Storage | None:
    try:
        return storage(name)
    except ModuleNotFoundError:
        return None


def owner_of(value: Any) -> str | None:
    """The backend that an array, an abstract array, a dtype or a device belongs to."""
    if is_array(value):
        return backend_of(value).name
    package = type(value).__module__.partition(".")[0]
    return package if package in BACKENDS else None
