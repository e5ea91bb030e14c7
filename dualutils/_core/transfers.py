"""Taking arrays to the host, bit for bit, and putting results back where they were."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from dualutils._core.backends import framework_of, load_hooks
from dualutils._core.types import Array


class Transfer(Protocol):
    """The array half of a backend's `group` submodule."""

    def is_global(self, x: Array) -> bool:
        """Whether `x` already spans the processes, as a DTensor or a JAX global array does."""

    def assemble(self, arrays: Sequence[Array], /) -> list[Array]:
        """Make global arrays whole on every process. This is collective."""

    def export(self, x: Array) -> tuple[NDArray[Any], str | None]:
        """The bits of `x`, and a tag for what NumPy cannot say: a PRNG key's kind."""

    def restore(self, values: NDArray[Any], tag: str | None, like: Array) -> Array:
        """Undo `export`, onto the device of `like` unless that is None. May keep `values`."""

    def restore_rows(self, rows: NDArray[Any], likes: Sequence[Array]) -> list[Array]:
        """Restore each row beside its `like`, in one transfer where they share a device."""


@functools.cache
def transfer_for(framework: str | None) -> Transfer:
    found: Transfer = load_hooks(framework or "numpy", "group")
    return found


def transfer_of(x: Any) -> Transfer:
    return transfer_for(framework_of(x))


def restore(value: NDArray[Any], tag: str | None, like: Array) -> Array:
    return transfer_of(like).restore(value, tag, like)
