"""What the matcher is given."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dualutils.port._recipes import Reader
from dualutils.port._search import alignment, experts
from dualutils.port._tracing.graph import Graph, Node, Site
from dualutils.port._views import Shape, Values, View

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

    @functools.cached_property
    def banks(self) -> dict[Site, list[experts.Bank]]:
        """Both models' experts, by router. Unless both have routers, these are ordinary layers."""
        ours, theirs = experts.find_banks(self.flax), experts.find_banks(self.torch)
        return ours | theirs if ours and theirs else {}

    @functools.cached_property
    def expert_sites(self) -> set[Site]:
        """The layers that `banks` hold."""
        found = set()
        for graph in (self.flax, self.torch):
            own = [bank for site in graph.sites for bank in self.banks.get(site, ())]
            names = {view.weight for bank in own for view in bank}
            found |= {site for site in graph.sites if site.weight in names}
        return found

    @functools.cached_property
    def vocabularies(self) -> dict[int, int]:
        """For the length of each table of tokens that Flax has padded, torch's."""
        ours, theirs = _token_tables(self.flax), _token_tables(self.torch)
        pairs = itertools.product(ours - theirs, sorted(theirs - ours))
        return {a[0]: b[0] for a, b in pairs if a[1:] == b[1:] and a[0] > b[0]}

    def unpadded(self, view: View, axis: int) -> View:
        return view.take(axis, slice(self.vocabularies.get(view.shape[axis])))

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


def _token_tables(graph: Graph) -> set[Shape]:
    tables = (use for use in graph.uses.values() if use.role == "table")
    return {use.view.shape for use in tables if use.applied_to.arguments}


def tolerance_after(nodes: Iterable[Node]) -> float:
    return HALF_TOLERANCE if any(node.is_rounded for node in nodes) else TOLERANCE
