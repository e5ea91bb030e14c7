"""The backend hooks that `monitor`, `testing` and `dualutils check` need."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dualutils._core.backends import load_hooks
from dualutils._core.types import Array


class Reading(Protocol):
    """A scalar on its way to the host. Later changes to its source do not reach it."""

    def ready(self) -> bool:
        """Whether `result` would return without waiting."""

    def result(self) -> float: ...


class Probes(Protocol):
    """Each backend's `probes` submodule."""

    @property
    def COMPILER(self) -> str | None:
        """The name of what `jit` applies; None without a compiler or gradients."""

    def read_scalar(self, x: Any) -> float | Reading:
        """The value of a one-element array, or a `Reading` if that would mean waiting."""

    def peak_memory(self) -> int | None:
        """The most bytes in use on an accelerator so far. Never starts a device."""

    def devices(self) -> dict[str, Array]:
        """For each model of device on this machine, its name and an array to pass as `like=`."""

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile `function` whole, holding constant whatever in its arguments is not an array."""

    def gradients(self, objective: Callable[..., Array], arrays: Sequence[Array]) -> list[Array]:
        """The gradient of the scalar `objective(*arrays)` for each array; zero if it is unused."""


def probes_for(backend: str) -> Probes:
    probes: Probes = load_hooks(backend, "probes")
    return probes
