"""Finding the torch layer calls that get the same input as a Flax one."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dualutils.port._search import alignment
from dualutils.port._search.alignment import Layout
from dualutils.port._search.assignment import Assignment
from dualutils.port._search.problem import Problem
from dualutils.port._tracing.graph import Node, Site
from dualutils.port._views import Shape, Values, group

_MOST_DUE_CALLS = 8
_UNRELATED = 0.7  # An error above this says nothing about which call is meant.


class Fit(NamedTuple):
    """The calls whose input is closest. There are several for siblings such as q, k and v."""

    error: float
    calls: Sequence[Site]
    layout: Layout


class TorchCalls:
    """torch's sites. `visited` are those whose input a Flax site has had."""

    def __init__(self, problem: Problem, assignment: Assignment) -> None:
        self._problem, self._assignment, self._tolerance = problem, assignment, problem.tolerance
        self.visited: set[Site] = set()
        plain = (site for site in problem.torch.sites if site not in problem.expert_sites)
        self._by_shape = group(plain, lambda site: site.shape[:-1])  # Whatever their outputs.
        self._signatures = {
            shape: np.stack([alignment.signature(self.input_of(site)) for site in sites])
            for shape, sites in self._by_shape.items()
        }

    def input_of(self, call: Site) -> Values:
        return call.operand.read(self._problem.torch_value(call.input))

    def is_reached(self, node: Node) -> bool:
        """Whether the last site before a torch node has found its partner."""
        if not node.sources:
            return True
        last = self._problem.torch.sites[node.sources.bit_length() - 1]
        return last in self.visited or self._assignment.taken_size(last.weight) > 0

    def fit(self, site: Site, value: Values, layouts: Sequence[Layout]) -> Fit:
        """The calls whose input is `value`, or else the closest of those that are due."""
        flat, allowed = np.reshape(value, -1), self._problem.allowed.get(site.weight)

        def closest(calls: Iterable[Site]) -> Fit:
            calls = [call for call in calls if allowed is None or call.weight in allowed]
            return self._closest(flat, layouts, calls)

        fit = closest(self._alike(site, flat[layouts[0].addresses]))
        return fit if fit.error <= self._tolerance else closest(self._due(site))

    def _alike(self, site: Site, value: Values) -> Iterable[Site]:
        """The calls whose input may be `value`, in whatever order."""
        shape, own = site.shape[:-1], alignment.signature(value)
        if shape not in self._signatures:
            return []
        is_equal = (np.abs(self._signatures[shape] - own) <= 4 * self._tolerance * own).all(axis=1)
        return itertools.compress(self._by_shape[shape], is_equal)

    def _due(self, site: Site) -> list[Site]:
        """The calls that the order of execution suggests."""
        if not site.input.is_activation and not site.input.uses_weights:
            return []  # A fixed matrix on a weight, as in resizing, may be no layer in torch.
        waiting = list(filter(self._is_waiting, self._by_shape.get(site.shape[:-1], [])))
        reached = (call for call in waiting if self.is_reached(call.input))
        if due := list(itertools.islice(reached, _MOST_DUE_CALLS)):
            return due
        # A layer of another kind may hold this kernel, as a convolution does a patch embedding's.
        size = math.prod(site.shape)
        others = (call for call in self._problem.torch.sites if math.prod(call.shape) == size)
        if any(self._is_waiting(call) and self.is_reached(call.input) for call in others):
            return []
        return [call for call in waiting if call.shape == site.shape][:3]

    def _is_waiting(self, call: Site) -> bool:
        if call not in self.visited:
            return True
        size = math.prod(self._problem.torch.shapes[call.weight])
        return call.kernel is not None and self._assignment.taken_size(call.weight) < size

    def _closest(self, flat: Values, layouts: Sequence[Layout], calls: Sequence[Site]) -> Fit:
        if not calls:
            return Fit(math.inf, calls, layouts[0])
        inputs, rows = {call: self.input_of(call) for call in calls}, _rows_of(calls[0])
        layouts = sorted(layouts, key=lambda layout: layout.rows != rows[: len(layout.rows)])
        best = Fit(math.inf, calls, layouts[0])
        for layout in layouts:
            ours = flat[layout.addresses]
            errors = {call: alignment.relative_error(ours, x) for call, x in inputs.items()}
            least = min(errors.values())
            if least <= self._tolerance:
                return Fit(least, [c for c in calls if errors[c] <= self._tolerance], layout)
            # Short of agreement, a less likely layout must be clearly better.
            if least < best.error * (0.5 if layout.features is best.layout.features else 0.8):
                best = Fit(least, [c for c in calls if errors[c] <= 1.001 * least], layout)
        return best._replace(calls=calls) if best.error > _UNRELATED else best


def _rows_of(call: Site) -> Shape:
    """The leading axes of a call's input, which torch flattens before a matrix product."""
    is_flattened = len(call.input.shape) == 2 and call.input.op == "view"
    shape = call.input.inputs[0].shape if is_flattened else call.operand.shape
    return tuple(size for size in shape if size > 1)
