"""Running the pass over the logits of a linear head, without ever holding all of them."""

from collections.abc import Sequence
from typing import Any, Protocol

from dualutils._core.types import Array


class Head(Protocol):
    def product_dtype(self, x: Array) -> Any:
        """The dtype in which a matrix product would now take `x`."""

    def whole_layer(self, *arrays: Array) -> tuple[Array, ...]:
        """A head's hidden states, weight and bias, in a form that this process can multiply."""

    def summarize_head(
        self, reference: Any, head: Any, rows: Sequence[Array], slopes: Sequence[Array] | None
    ) -> tuple[Sequence[Array], Array]:
        """A summary's `FIELDS`, whose backward pass computes the logits again; and a carrier.

        `rows` are the labels, mask and temperature. `slopes` are a loss's derivatives by the first
        four fields, with the second as a multiple of the logsumexp, and None for 0. The carrier
        is a 0 that has this loss's gradient, taken while each chunk was at hand, which saves one
        product in four. It is None if there are no `slopes`, or if they are better not used.
        """
