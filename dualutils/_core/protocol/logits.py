"""Running the pass over the logits, and the primitives that its reference needs."""

from collections.abc import Sequence
from typing import Any, Protocol

from dualutils._core.types import Array


class Reference(Protocol):
    """The pass in array operations. `batch` is `(logits, labels, mask, temperature)`."""

    def forward(self, *batch: Array) -> tuple[Array, ...]:
        """A summary's `FIELDS`, and two for `backward`. Only the first four may have a gradient."""

    def differentiable(self, *batch: Array) -> tuple[Array, ...]:
        """`forward`, at a little more cost, in a form that a framework can differentiate."""

    def backward(
        self, batch: Sequence[Array], saved: Sequence[Array], upstream: Sequence[Array]
    ) -> Array:
        """The logits' gradient, which is linear in the four `upstream` ones. None is 0 there.

        `saved` are the third result and the last two.
        """


class Logits(Protocol):
    def summarize(self, reference: Any, *batch: Array) -> tuple[Array, ...]:
        """A `Reference`'s `forward` with its `backward` attached, or kernels that give the same."""

    def uses_kernel(self, logits: Array) -> bool:
        """Whether `summarize` would run a kernel. Raises if one is forced, and cannot run."""

    def block_size(self, logits: Array, *others: Array) -> int | None:
        """About how many logits the reference should take at a time, writing with `out=`.

        None for all of them at once, in operations that can be compiled and differentiated.
        `others` are the upstream gradients, if any.
        """

    def pick(self, x: Array, ids: Array) -> Array:
        """The entry of each `(..., C)` row at its `(..., 1)` id, whatever axis is sharded."""

    def put(self, x: Array, ids: Array, value: float) -> Array:
        """`x` with those entries set to `value`, in place if possible."""

    def add_at(self, x: Array, ids: Array, values: Array) -> Array:
        """`x` with `(..., 1)` `values` added to those entries, in place if possible."""

    def log_softmax(self, x: Array) -> Array:
        """Along the last axis."""
