"""The hooks that feature extractors need from a backend, and the choice of where they run."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, cast

from numpy.typing import NDArray

from dualutils._core.backends import (
    FRAMEWORKS,
    backend_of,
    chosen_backend,
    framework_of,
    imported_frameworks,
    installed_backends,
    load_backend,
    load_hooks,
)
from dualutils._core.processes import group_of
from dualutils._core.protocol import Backend
from dualutils._core.types import Array


class Vision(Protocol):
    """A framework's `vision` submodule. Images and activations are NHWC."""

    def has_started(self) -> bool:
        """Whether the program has started this framework's devices. Asking starts none."""

    def upload(self, values: NDArray[Any]) -> Array:
        """Put host data on the default accelerator, if there is one."""

    def placement(self, x: Array) -> Hashable:
        """A key that is equal for arrays that can share one copy of the weights."""

    def constants(self) -> AbstractContextManager[Any]:
        """Arrays made within may be kept: they belong to no trace and no inference mode."""

    def pack_filter(self, weight: NDArray[Any]) -> NDArray[Any]:
        """Arrange an OIHW filter as `convolve` takes it."""

    def full_precision(self, device: Any) -> AbstractContextManager[Any]:
        """Within, float32 kernels do not round their operands. Afterwards all is as it was."""

    def infer(self, network: Callable[[Array], Array], images: Array) -> Array:
        """Run `network` in full float32, on as many images at a time as suits the device."""

    def convolve(
        self, x: Array, weight: Array, bias: Array, stride: int, padding: tuple[int, int]
    ) -> Array: ...

    def max_pool(self, x: Array, stride: int, padding: int) -> Array:
        """Over 3 x 3 windows."""

    def average_pool(self, x: Array) -> Array:
        """Over 3 x 3 windows, keeping the size, with the padding left out of each mean."""


class Model(Protocol):
    """A network from a torch-only library."""

    def weights(self) -> list[NDArray[Any]]: ...

    def __call__(self, batches: Iterator[Array]) -> tuple[Array, ...]:
        """The outputs for uint8 NHWC batches, tensors or host data, that may differ in size."""


class Pretrained(Protocol):
    """The torch backend's `pretrained` submodule."""

    def dinov2(self, model: str, device: Any) -> Model: ...

    def gan_metrics_inception(self, device: Any) -> Model: ...


def hooks(backend: Backend) -> Vision:
    return cast(Vision, load_hooks(backend.name, "vision"))


def full_precision(like: Array) -> AbstractContextManager[Any]:
    """Switch TF32 off beside `like`, so that `matmul` need not go through float64 to avoid it."""
    if framework_of(like) is None:
        return nullcontext()
    backend = backend_of(like)
    return hooks(backend).full_precision(backend.device(like))


def pretrained() -> Pretrained:
    return cast(Pretrained, load_hooks("torch", "pretrained"))


def onto_framework(images: Array, like: Array) -> tuple[Backend, Array]:
    """Bring host images to `like`, or else to a framework's default accelerator."""
    if framework_of(images) is not None:
        return backend_of(images), images
    if framework_of(like) is not None:
        backend = backend_of(like)
        return backend, backend.move(backend.adopt("images", images), like)
    backend = load_backend(_framework_for_host_data())
    return backend, hooks(backend).upload(images)


def _framework_for_host_data() -> str:
    chosen = chosen_backend()
    if chosen in FRAMEWORKS:
        return chosen
    # A JAX job often imports torch for its data loader, so an import alone says little.
    imported = imported_frameworks()
    found = (
        [name for name in imported if group_of(name).is_running()]
        or [name for name in imported if hooks(load_backend(name)).has_started()]
        or imported
        or [name for name in installed_backends() if name in FRAMEWORKS]
    )
    if not found:
        raise ModuleNotFoundError(
            "the Inception network runs on torch or JAX, and neither is installed. "
            "Install dualutils with one of those extras: dualutils[torch] or dualutils[jax]",
            name="torch",
        )
    return found[0]
