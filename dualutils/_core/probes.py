"""The backend hooks that `monitor`, `testing` and `dualutils check` need."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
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


class SelfCheck(Protocol):
    """Each framework's `selfcheck` submodule. `like` is an array on the device under test."""

    @property
    def ADAPTERS(self) -> str:
        """The subpackage of dualutils that holds this framework's modules."""

    def is_accelerator(self, like: Array) -> bool: ...

    def own_device(self) -> tuple[str, Array]:
        """The name of the device that this process of a job trains on, and an array there."""

    def compile_for(self, function: Callable[..., Any], like: Array) -> Callable[..., Any]:
        """`Probes.jit`, but on an accelerator with the kernels that users get."""

    def compile_with_modules(self, function: Callable[..., Any], like: Array) -> Callable[..., Any]:
        """Likewise, for a function of arrays and of modules that it changes."""

    def new_model(self, weight: Array) -> Any:
        """A module with one parameter, which `module.weight[...]` reads and writes."""

    def move_module(self, module: Any, like: Array) -> Any: ...

    def over_processes(
        self, function: Callable[..., Any], axis: str, shared: Any, batch: Any
    ) -> Any:
        """`function(shared, batch)`, where `across=axis` means the job's processes.

        Each passes its own `batch`. `shared` and the result are the same on all.
        """

    def paths(self, like: Array) -> dict[str, Callable[[], AbstractContextManager[None]]]:
        """If the pass over the logits has a kernel here, a block that forces each path, by name."""

    def can_capture(self, like: Array) -> bool: ...

    def capture(
        self, step: Callable[[], Any], warm_up: Callable[[], Any], like: Array
    ) -> Callable[[], Any]:
        """Run `warm_up` twice, then record `step` in a CUDA graph, which runs none of its kernels.

        Each call of the result replays the graph, and returns what `step` returned.
        """


def self_check_for(framework: str) -> SelfCheck:
    hooks: SelfCheck = load_hooks(framework, "selfcheck")
    return hooks


def probes_for(backend: str) -> Probes:
    probes: Probes = load_hooks(backend, "probes")
    return probes
