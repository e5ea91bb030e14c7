"""The record of one forward pass, in the same terms for both frameworks.

Models are compared by their operations, not their classes. So a subclass, a functional call on a
bare weight and a scanned block all look like the layers that they compute.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dualutils.port._views import Shape, View, group

SMALL = 2**16  # Weights up to this size are kept. Of the others, only the last few are.
# These move or repeat elements, and compute nothing.
LAYOUT_OPS = frozenset({"view", "reshape", "transpose", "squeeze", "broadcast_in_dim", "clone"})
_ROLE_OF_OP = {
    "mul": "scale",
    "add": "shift",
    "sub": "mean",
    "gather": "table",
    "embedding": "table",
    "index": "table",
    "matmul": "kernel",
    "conv": "kernel",
}


@dataclass(eq=False, repr=False)
class Node:
    """One value. A weight has a `view`; the rest have a `value`, or a way to `compute` it."""

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    params: Mapping[str, Any] = field(default_factory=dict)
    view: View | None = None
    value: Any = None
    compute: Callable[..., Any] | None = None
    in_jax: Callable[..., Any] | None = None  # The same, by JAX itself and in the model's dtypes.
    index: int = 0
    users: list["Node"] = field(default_factory=list)
    # Bit sets: the model's inputs that this depends on, and the sites that reach it directly.
    arguments: int = 0
    sources: int = 0
    uses_weights: bool = False
    is_rounded: bool = False  # Something before this was rounded to half precision.

    @property
    def is_activation(self) -> bool:
        return bool(self.arguments or self.sources)

    @property
    def is_computed_weight(self) -> bool:
        """Whether this depends on weights, and on nothing else."""
        return self.uses_weights and not self.is_activation

    @property
    def scalar(self) -> float | None:
        """The number that this is, if it is a constant one."""
        if self.is_activation or self.uses_weights or not isinstance(self.value, np.ndarray):
            return None
        is_uniform = self.value.size and (self.value == self.value.flat[0]).all()
        return float(self.value.flat[0].real) if is_uniform else None

    def added_scalar(self) -> float | None:
        """`c`, if this is `x + c`."""
        scalars = [node.scalar for node in self.inputs] if self.op == "add" else []
        return next((scalar for scalar in scalars if scalar is not None), None)


@dataclass(eq=False)
class Site:
    """A matrix product or convolution of an activation with a weight: a layer's heart.

    `operand` views `input` as `(..., features)`. `kernel` has the shape `shape`, which is
    `(*window, features, outputs)`; it is None if the weight is computed, as under weight norm.
    `factors` are the sizes of the input's axes that make up the features, if there are several.
    """

    input: Node
    operand: View
    output: Node
    shape: Shape
    kernel: View | None
    weight: str
    factors: Shape = ()
    bias: View | None = None
    index: int = 0


class Use(NamedTuple):
    """A weight, or a slice of a stacked one, and what the model first does with it."""

    view: View
    role: str
    shift: float  # 1 where the model uses `1 + weight`.
    applied_to: Node


class Graph:
    """Nodes in the order of execution."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self.nodes: list[Node] = []
        self.sites: list[Site] = []
        self.outputs: dict[str, Node] = {}
        self.marks: dict[str, int] = {}  # Where some layers that leave no node were called.

    def add(self, node: Node) -> Node:
        node.index, node.uses_weights = len(self.nodes), node.view is not None
        for source in dict.fromkeys(node.inputs):
            source.users.append(node)
            node.arguments |= source.arguments
            node.sources |= source.sources
            node.uses_weights |= source.uses_weights
            node.is_rounded |= source.is_rounded
        self.nodes.append(node)
        return node

    def add_sites(self, output: Node, sites: Iterable[Site]) -> None:
        output.sources = 0
        for site in sites:
            site.index = len(self.sites)
            output.sources |= 1 << site.index
            self.sites.append(site)

    def add_product(self, node: Node, operands: Sequence[Node], axes: Sequence[Any]) -> None:
        """Record the sites of a matrix product. `axes` has each operand's (batch, contracted)."""
        side = _weight_side(operands)
        if side is None:
            return
        x, weight = operands[1 - side], operands[side]
        # An einsum lists these axes in the order of their letters, on which nothing may depend.
        (x_batch, batch), (x_inner, inner) = map(_in_order, axes[1 - side], axes[side])
        factors = tuple(x.shape[axis] for axis in x_inner if x.shape[axis] > 1)
        rows = [[axis] for axis in _other_axes(x, x_batch, x_inner)]
        operand = View.whole("", x.shape).merge(x_batch, *rows, x_inner)
        columns = _other_axes(weight, batch, inner)
        if order := node.params.get("order"):  # The outputs count as the model goes on to use them.
            first = len(batch) + side * len(rows)
            columns = [columns[i - first] for i in order if 0 <= i - first < len(columns)]
        sites = []
        for part in _joined_parts(weight, columns):
            kernel = (part.view or View.whole("", part.shape)).merge(batch, inner, columns)
            # A vmapped layer is one site for each member. torch instead repeats one kernel.
            members = kernel.shape[0] if kernel.axes[0].any() else 1
            for member in range(members):
                own = kernel.take(0, [member]).merge([0, 1], [2])
                data = operand if members == 1 else operand.take(0, [member])
                name = weight_behind(part)
                sites.append(Site(x, data, node, own.shape, part.view and own, name, factors))
        self.add_sites(node, sites)

    def attach_biases(self) -> None:
        """Give each site the weight that is added straight to its output, if one is."""
        for node, sites in group(self.sites, lambda site: site.output).items():
            while len(node.users) == 1 and node.users[0].op in LAYOUT_OPS:
                node = node.users[0]
            if sites[0].bias is not None or len(node.users) != 1 or node.users[0].op != "add":
                continue
            (addend,) = [x for x in node.users[0].inputs if x is not node] or [node]
            while addend.view is None and addend.op in LAYOUT_OPS:
                addend = addend.inputs[0]
            views = [part.view for part in _joined_parts(addend, range(len(addend.shape)))]
            flat = [view.merge(range(len(view.shape))) for view in views if view]
            if len(flat) == 1 and flat[0].size == len(sites) * (n := sites[0].shape[-1]):
                flat = [flat[0].take(0, slice(i * n, i * n + n)) for i in range(len(sites))]
            if [view.size for view in flat] == [site.shape[-1] for site in sites]:
                for site, view in zip(sites, flat, strict=True):
                    site.bias = view

    @functools.cached_property
    def leaves(self) -> dict[str, list[Node]]:
        """For each weight in use, its views that something computes with."""
        used = (x for x in self.nodes if x.view and (x.users or x in self.outputs.values()))
        return group(used, lambda x: x.view and x.view.weight)

    @functools.cached_property
    def uses(self) -> dict[Node, Use]:
        """What each leaf is a use of. Leaves that divide a weight between them are separate."""
        uses = {}
        for name, leaves in self.leaves.items():
            whole = View.whole(name, self.shapes[name])
            regions = {leaf.view.region for leaf in leaves if leaf.view}
            is_divided = len(regions) > 1 and sum(r[-1] for r in regions) == whole.size
            first: dict[Any, Use] = {}
            for leaf in leaves:
                view = leaf.view if is_divided and leaf.view else whole
                if view.region not in first:
                    first[view.region] = Use(view, *_first_use(leaf))
                uses[leaf] = first[view.region]
        return dict(sorted(uses.items(), key=lambda item: item[1].applied_to.index))


def _weight_side(operands: Sequence[Node]) -> int | None:
    """Which operand of a product is the weight. Attention's products have none."""
    stored = [side for side in (1, 0) if operands[side].view]
    computed = [side for side in (1, 0) if operands[side].is_computed_weight]
    return next(iter(stored or computed), None)


def _in_order(axes: Sequence[int], partners: Sequence[int]) -> tuple[list[int], list[int]]:
    return sorted(axes), [partner for _, partner in sorted(zip(axes, partners, strict=True))]


def _other_axes(node: Node, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(node.shape)) if not any(axis in axes for axes in taken)]


def _joined_parts(node: Node, axes: Sequence[int]) -> Sequence[Node]:
    """The weights that were concatenated along one of `axes` to make `node`, or else itself."""
    is_joined = node.op == "concatenate" and node.params.get("dimension") in axes
    return node.inputs if is_joined and all(part.view for part in node.inputs) else [node]


def weight_behind(node: Node) -> str:
    """The largest weight that a value computed from weights alone depends on."""
    views = [ancestor.view for ancestor in ancestors([node], set()) if ancestor.view]
    return max(views, key=lambda view: view.size).weight


def _first_use(leaf: Node) -> tuple[str, float, Node]:
    node, role, shift = leaf, None, 0.0
    while node.users and not node.is_activation:
        user = node.users[0]
        if role is None and user.op not in LAYOUT_OPS:
            scalar = user.added_scalar()
            if scalar == 1:
                shift = 1.0
            elif scalar is not None:
                role = "variance"
            elif "roles" in user.params:
                role = user.params["roles"][user.inputs.index(node)]
            else:
                role = _ROLE_OF_OP.get(user.op, "other")
        node = user
    if role == "kernel":
        node = next((x for x in node.inputs if x.is_activation), node)
    return role or "other", shift, node


def ancestors(nodes: Iterable[Node], known: set[Node]) -> list[Node]:
    """The nodes and all that they depend on, in order, stopping short of those `known`."""
    found: set[Node] = set()
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node not in found and node not in known:
            found.add(node)
            stack += node.inputs
    return sorted(found, key=lambda node: node.index)


def conv_site(x: Node, x_order: Sequence[int], weight: Node, kernel: View, output: Node) -> Site:
    """`x_order` puts the channels last, and `kernel` is `(*window, in, out)`."""
    rank = len(kernel.shape)
    if math.prod(kernel.shape[:-2]) == 1:  # It can then pair with a linear layer.
        kernel = kernel.merge(range(rank - 1), [rank - 1])
    x = without_zero_padding(x)[0]
    operand = View.whole("", x.shape).transpose(x_order)
    return Site(x, operand, output, kernel.shape, weight.view and kernel, weight_behind(weight))


def without_zero_padding(x: Node) -> tuple[Node, list[tuple[int, int]]]:
    """What was padded with zeros to make `x`, and by how much along each axis."""
    rank = len(x.shape)
    if x.op == "constant_pad_nd" and x.params["value"] == 0:
        amounts = [*x.params["pad"], *[0] * (2 * rank)]
        padding = [(amounts[2 * axis], amounts[2 * axis + 1]) for axis in range(rank)][::-1]
    elif x.op == "pad" and x.inputs[1].scalar == 0:
        padding = [(low, high) for low, high, _ in x.params["padding_config"]]
    else:
        return x, [(0, 0)] * rank
    return x.inputs[0], padding


def named_outputs(outputs: Any, is_array: Callable[[Any], bool], name: str = "") -> dict[str, Any]:
    """The arrays in what a model returns, in the order in which it gives them."""
    if is_array(outputs):
        return {name: outputs}
    if isinstance(outputs, Mapping):
        children = dict(outputs)
    elif isinstance(outputs, (list, tuple)):
        children = dict(enumerate(outputs))
    elif hasattr(outputs, "__dataclass_fields__"):
        children = {key: getattr(outputs, key) for key in outputs.__dataclass_fields__}
    else:
        return {}
    named = [named_outputs(child, is_array, f"{name}[{key!r}]") for key, child in children.items()]
    return {path: array for arrays in named for path, array in arrays.items()}
