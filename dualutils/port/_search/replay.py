"""Evaluating the Flax graph on demand, and again only where a weight has changed."""

import gc
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dualutils.port._tracing.graph import SMALL, Node
from dualutils.port._views import Values, View


class Replay:
    """A forced node holds torch's value, so that one difference does not hide the next."""

    def __init__(self, read_weight: Callable[[View], Values], *, in_jax: bool = False) -> None:
        self._read_weight, self._in_jax = read_weight, in_jax
        self._computed: dict[Node, Any] = {}
        self._forced: dict[Node, Values] = {}

    def value(self, node: Node) -> Any:
        stack = [node]
        with np.errstate(all="ignore"):
            while stack:
                top = stack[-1]
                if self._is_known(top):
                    stack.pop()
                elif missing := [x for x in top.inputs if not self._is_known(x)]:
                    stack += missing
                else:
                    large = [
                        x for x in top.inputs if x.is_computed_weight and math.prod(x.shape) > SMALL
                    ]
                    # JAX would make another copy of a large weight.
                    compute = (top.in_jax if self._in_jax and not large else None) or top.compute
                    assert compute is not None
                    self._computed[top] = compute(*map(self._known_value, top.inputs))
                    for x in large:  # Joined or normalised weights would add up to a model too.
                        self._computed.pop(x, None)
                        gc.collect(0)  # JAX lets go of a host array only at a collection.
        return self._known_value(node)

    def unforced_value(self, node: Node) -> Any:
        """What Flax made of a node before it was forced."""
        if node not in self._forced or node.compute is None:
            return self.value(node)
        with np.errstate(all="ignore"):
            return node.compute(*map(self.value, node.inputs))

    def _is_known(self, node: Node) -> bool:
        is_stored = node in self._computed or node in self._forced
        return is_stored or node.compute is None or node.value is not None

    def _known_value(self, node: Node) -> Any:
        if node.view is not None:  # Never stored: that would be one more copy of the model.
            return self._read_weight(node.view)
        if node in self._forced:
            return self._forced[node]
        return self._computed[node] if node.value is None else node.value

    def force(self, node: Node, value: Values) -> None:
        self._forced[node] = value
        self.invalidate([node])

    def invalidate(self, changed: Iterable[Node]) -> None:
        """Forget what was computed from these nodes."""
        stack = [user for node in changed for user in node.users]
        while stack:
            node = stack.pop()
            was_stored = node not in self._forced and self._computed.pop(node, None) is not None
            if was_stored or node.is_computed_weight:
                stack += node.users
