"""What the matcher is given."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dualutils.port._recipes import Reader
from dualutils.port._search import alignment
from dualutils.port._tracing.graph import Graph, Node
from dualutils.port._views import Values

# For one layer's input. Rounding gives about 1e-6, and the wrong GELU 2e-4.
TOLERANCE = 2e-5
# Layers are replayed in float32, but the constants of a model in half precision have been rounded.
HALF_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Problem:
    """Two graphs, and what the user has said about their weights."""

    torch: Graph
    flax: Graph
    read_torch: Reader
    given: Mapping[str, Callable[[], Values]]  # Flax weights whose values are settled.
    allowed: Mapping[str, Sequence[str]]  # For some Flax weights, the torch weights to try.
    excluded: Collection[str]  # Torch weights that are not to be paired.
    buffers: Collection[str]
    optional: Mapping[str, Callable[[], Values]]  # Flax state that may keep its own value.
    summed_biases: Mapping[str, tuple[str, int]]

    @functools.cached_property
    def outputs(self) -> list[tuple[Node, Node]]:
        """Pairs of a Flax output and torch's."""
        names = alignment.pair_outputs(list(self.flax.outputs), list(self.torch.outputs))
        return [(self.flax.outputs[ours], self.torch.outputs[theirs]) for ours, theirs in names]

    @functools.cached_property
    def tolerance(self) -> float:
        return tolerance_after(self.flax.nodes)

    def is_gross(self, error: float) -> bool:
        """Whether an error is large enough to come from a wrong pairing, and not a formula."""
        return error > max(1e-3, self.tolerance)

    def torch_value(self, node: Node) -> Values:
        view = node.view
        value: Values = node.value if view is None else view.read(self.read_torch(view.weight))
        return value

    def fallback(self, name: str) -> Values | float:
        """The value of a Flax weight that has no partner: its own, or one that does nothing."""
        if value := self.given.get(name) or self.optional.get(name):
            return value()
        use = self.flax.uses[self.flax.leaves[name][0]]
        return float(use.role in ("scale", "variance")) - use.shift


def tolerance_after(nodes: Iterable[Node]) -> float:
    return HALF_TOLERANCE if any(node.is_rounded for node in nodes) else TOLERANCE
