"""What a backend provides: an array API namespace, and hooks for what truly differs.

Each backend is a module that satisfies `Backend`. Hooks that only one topic needs, outside the
training step, live in a submodule of the backend instead; see `backends.load_hooks`.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from dualutils._core.protocol.averaging import Averaging
from dualutils._core.protocol.head import Head
from dualutils._core.protocol.logits import Logits
from dualutils._core.protocol.ranking import Ranking
from dualutils._core.protocol.rows import Rows
from dualutils._core.protocol.tables import Tables
from dualutils._core.types import Across, Array, Kind, Replicas

if TYPE_CHECKING:
    from dualutils._core.backends import BackendName


class Backend(Averaging, Head, Logits, Ranking, Rows, Tables, Protocol):
    @property
    def name(self) -> "BackendName": ...

    @property
    def xp(self) -> Any: ...

    # Conversion

    def adopt(self, name: str, value: Any, like: Array = None, *, narrow: bool = False) -> Array:
        """Make host data an array on `like`'s device; `narrow` asks for float64 as float32."""

    def to_dlpack(self, x: Array) -> Array:
        """Return `x` in a form that DLPack can export, or None if there is none."""

    def to_numpy(self, x: Array) -> NDArray[Any]:
        """Bring `x` to the host, bit for bit. The result may share its memory."""

    def peek(self, x: Any) -> NDArray[Any] | None:
        """View the values of `x`, unless they are traced or on an accelerator."""

    def device(self, x: Array) -> Any:
        """The `device=` that puts a new array beside `x`; None if the framework sees to it."""

    def can_follow(self, x: Array, like: Array) -> bool:
        """Whether `x` is on the host, and must be moved to the accelerator that `like` is on."""

    def move(self, x: Array, like: Array) -> Array:
        """Put `x` on `like`'s device, or whole on each of its devices."""

    # Dtypes

    def kind(self, x: Array) -> Kind: ...

    def find_dtype(self, name: str) -> Any:
        """The dtype with this NumPy name, or None."""

    def widen(self, x: Array) -> Array:
        """Cast to float32, unless `x` is float64 or complex. May return `x` itself."""

    def as_index(self, x: Array) -> Array:
        """Cast to the framework's own index integer."""

    def copy(self, x: Array) -> Array:
        """A copy that shares no memory and no gradient with `x`."""

    def matmul(self, a: Array, b: Array) -> Array:
        """`a @ b` at the operands' full precision: no TF32, and no autocast."""

    # Compilation and gradients

    def compile(
        self, formula: Callable[..., Any], per_sample: bool, donate: bool
    ) -> Callable[..., Any]:
        """Prepare a formula to run; see `dualutils._core.dispatch.formula`."""

    def stop_gradient(self, x: Array) -> Array: ...

    def scale_gradient(self, x: Array, rate: Array) -> Array: ...

    # Collectives inside a step. Both are differentiable.

    def find_replicas(self, across: Across, arrays: Sequence[Array]) -> Replicas: ...

    def count_replicas(self, replicas: Replicas) -> int: ...

    def all_sum(self, arrays: Sequence[Array], replicas: Replicas) -> list[Array]: ...

    def all_stack(self, arrays: Sequence[Array], replicas: Replicas) -> list[Array]:
        """Every replica's arrays, each stacked along a new first axis."""
