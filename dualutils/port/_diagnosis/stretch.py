"""What a cause gets to look at, and what it gives back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dualutils.port._tracing.graph import Node
from dualutils.port._views import Values


@dataclass(frozen=True)
class Side:
    """One framework's operations from the last checked values to the next."""

    nodes: Sequence[Node]
    value: Callable[[Node], Any]
    layer_of: Callable[[str], str]

    @functools.cached_property
    def activations(self) -> dict[Node, Values]:
        """The floating-point values that flow in and through, in order."""
        nodes = {*self.nodes, *(x for node in self.nodes for x in node.inputs)}
        values = {n: self.value(n) for n in sorted(nodes, key=lambda n: n.index) if n.is_activation}
        arrays = {n: x for n, x in values.items() if isinstance(x, np.ndarray)}
        return {n: x for n, x in arrays.items() if x.dtype.kind == "f" and x.size}


@dataclass(frozen=True)
class Stretch:
    """The same stretch of both models. `error` is how far apart they are at its end."""

    torch: Side
    flax: Side
    error: float
    tolerance: float
    partners: Mapping[Node, Node]  # torch's convolution for each of Flax's.
    sources: Callable[[str], Sequence[str]]  # The torch weights behind a Flax weight.
    settings: Mapping[str, Mapping[str, Any]]  # Attributes of Flax layers, by name.
    has_experts: bool

    @property
    def differs(self) -> bool:
        return self.error > self.tolerance

    def layers_of(self, torch_weight: str, flax_weight: str) -> tuple[str, str]:
        return self.torch.layer_of(torch_weight), self.flax.layer_of(flax_weight)


class Cause(NamedTuple):
    """Without `layers`, it is reported at the layer that ends the stretch."""

    sentence: str
    layers: tuple[str, str] | None = None  # torch's, then Flax's.
    error: float | None = None  # Without it, the stretch's.
    explains: float = np.inf  # The largest error of the stretch that it can account for.
