"""Recording the operations of a torch model, below the level of its modules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dualutils.port._tracing.graph import Graph, Node, conv_site
from dualutils.port._views import Shape, Values, View

# Each layer's kernel is scaled to give outputs of this size. Then no signal fades or explodes,
# however deep the model, and a residual stream keeps its tokens apart.
_OUTPUT_SIZE = 0.7

# The arguments that hold the two factors of a product.
_PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_NORM_ROLES = {
    "weight": "scale",
    "bias": "shift",
    "running_mean": "mean",
    "running_var": "variance",
}
_SCALAR_OPERAND_OPS = {"add", "sub", "mul", "div"}


class Recorder(TorchDispatchMode):
    """Builds `graph` while the model runs. Kernels in `to_rescale` are rescaled on first use."""

    def __init__(self, weights: Mapping[str, Tensor], to_rescale: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph({name: tuple(x.shape) for name, x in weights.items()})
        self._weights, self._to_rescale = weights, set(to_rescale)
        self._names = {_storage(x): name for name, x in weights.items()}
        self._last_write: dict[int, tuple[Node, Any]] = {}

    def add_input(self, position: int, x: Tensor) -> None:
        node = Node("input", (), tuple(x.shape), value=_copy(x), arguments=1 << position)
        self._last_write[_storage(x)] = self.graph.add(node), _layout(x)

    def node_of(self, x: Tensor) -> Node:
        """Views make no node until they are used, since their base may yet be written to."""
        shape: Shape = tuple(x.shape)
        if (name := self._names.get(_storage(x))) and x.numel():
            view = View.strided(name, shape, x.stride(), int(x.storage_offset()))
            return self.graph.add(Node("weight", (), shape, view=view))
        base, layout = self._last_write.get(_storage(x), (None, None))
        if base is None:
            return self.graph.add(Node("constant", (), shape, value=_copy(x)))
        if layout == _layout(x):
            return base
        return self.graph.add(Node("view", (base,), shape, value=_copy(x)))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = without_half_precision(kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        op, schema = func.overloadpacket.__name__.strip("_"), func._schema.arguments
        params = {a.name: a.default_value for a in schema}
        params |= dict(zip(params, args, strict=False)) | kwargs
        operands = {key: self._operands(op, key, value) for key, value in params.items()}
        inputs = tuple(node for nodes in operands.values() for node in nodes)
        params = {key: value for key, value in params.items() if not operands[key]}
        is_layer = op in _PRODUCTS or op == "convolution"
        if is_layer or "norm" in op:
            roles = _NORM_ROLES
            if is_layer:
                roles = {key: "kernel" if key in _factors(op) else "shift" for key in operands}
            params["roles"] = [
                roles.get(k, "other") for k, nodes in operands.items() for _ in nodes
            ]

        result = func(*args, **kwargs)
        if is_layer and self._rescale(inputs, result):
            result = func(*args, **kwargs)
        self._to_rescale -= {node.view.weight for node in inputs if node.view}

        for position, x in enumerate(result if isinstance(result, (tuple, list)) else [result]):
            if isinstance(x, Tensor) and x.numel():
                name = "matmul" if op in _PRODUCTS else "conv" if is_layer else op
                name = {"unsafe_view": "view", "cat": "concatenate"}.get(name, name)
                node = Node("item" if position else name, inputs, tuple(x.shape), params)
                node.value = _copy(x)
                self._last_write[_storage(x)] = self.graph.add(node), _layout(x)
                if is_layer:
                    self._add_sites(op, node, {k: v[0] for k, v in operands.items() if v})
        return result

    def _operands(self, op: str, key: str, value: Any) -> list[Node]:
        if op in _SCALAR_OPERAND_OPS and key == "other" and isinstance(value, (int, float)):
            return [self.graph.add(Node("constant", (), (), value=np.asarray(value)))]
        values = value if isinstance(value, (list, tuple)) else [value]
        return [self.node_of(x) for x in values if isinstance(x, Tensor)]

    def _rescale(self, inputs: Sequence[Node], output: Tensor) -> bool:
        names = [x.view.weight for x in inputs if x.view and x.view.weight in self._to_rescale]
        size = float(output.square().mean().sqrt())
        has_signal = any(x.arguments and x.value.any() for x in inputs)
        if len(names) != 1 or not has_signal or not 0 < size < np.inf:
            return False
        self._weights[names[0]].data.mul_(_OUTPUT_SIZE / size)
        return True

    def _add_sites(self, op: str, node: Node, operands: Mapping[str, Node]) -> None:
        count = len(self.graph.sites)
        if op == "convolution":
            x, weight, bias = operands["input"], operands["weight"], operands.get("bias")
            if weight.is_computed_weight:
                kernel = _conv_kernel(weight.view or View.whole("", weight.shape), node.params)
                site = conv_site(x, [0, *range(2, len(x.shape)), 1], weight, kernel, node)
                self.graph.add_sites(node, [site])
        else:
            x, y = (operands[key] for key in _PRODUCTS[op])
            bias = operands["self"] if "add" in op else None
            batch = [0] if len(x.shape) == 3 else []
            self.graph.add_product(node, [x, y], [(batch, [len(batch) + 1]), (batch, [len(batch)])])
        for site in self.graph.sites[count:]:
            if bias and bias.view and bias.view.size == site.shape[-1]:
                site.bias = bias.view.merge(range(len(bias.shape)))


def _factors(op: str) -> tuple[str, str]:
    return _PRODUCTS.get(op, ("input", "weight"))


def _conv_kernel(weight: View, params: Mapping[str, Any]) -> View:
    """As XLA takes it, for which a transposed convolution is a plain one on a dilated input."""
    rank = len(weight.shape)
    if not params["transposed"]:
        return weight.transpose([*range(2, rank), 1, 0])
    groups = params["groups"]
    grouped = weight.reshape((groups, weight.shape[0] // groups, *weight.shape[1:]))
    assert grouped is not None
    window = range(3, rank + 1)
    return grouped.flip(window).merge(*[[axis] for axis in window], [1], [0, 2])


def without_half_precision(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The copy that runs is float32, so a cast that its code spells out must be too."""
    halves = (torch.bfloat16, torch.float16)
    return {
        key: torch.float32 if key == "dtype" and value in halves else value
        for key, value in (kwargs or {}).items()
    }


class FullPrecision(TorchDispatchMode):
    """Runs a model as `Recorder` does, and records nothing."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **without_half_precision(kwargs))


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _layout(x: Tensor) -> Any:
    return x.storage_offset(), tuple(x.shape), x.stride()


def _copy(x: Tensor) -> Values:
    x = x.detach()
    return np.array((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True), order="C")
