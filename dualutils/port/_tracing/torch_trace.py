"""Recording the operations of a torch model, below the level of its modules."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dualutils.port._recipes import Reader, Window
from dualutils.port._tracing.graph import Graph, Node, conv_site
from dualutils.port._views import Shape, Values, View, c_strides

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


class Runner(TorchDispatchMode):
    """Runs a model in full precision on the CPU, and lends each operation the weights it reads.

    The model holds only `blanks`: memory that is never touched, and so costs nothing.
    """

    def __init__(self, blanks: Mapping[str, Tensor], read: Reader) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names, self._read = {_storage(x): name for name, x in blanks.items()}, read

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("dtype") in (torch.bfloat16, torch.float16):
            kwargs["dtype"] = torch.float32
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Tensor, self.filled, (args, kwargs))
        return func(*args, **kwargs)

    def filled(self, x: Tensor) -> Tensor:
        if (name := self._names.get(_storage(x))) is None:
            return x
        weight = torch.from_numpy(self._read(name))
        return weight.as_strided(x.shape, x.stride(), x.storage_offset())


class Recorder(Runner):
    """Builds `graph` while the model runs. Kernels in `to_rescale` are rescaled on first use."""

    def __init__(self, blanks: Mapping[str, Tensor], read: Reader, to_rescale: set[str]) -> None:
        super().__init__(blanks, read)
        self.graph = Graph({name: tuple(x.shape) for name, x in blanks.items()})
        self.gains: dict[str, float] = {}  # `read` must apply these to what it draws again.
        self._to_rescale = set(to_rescale)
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
        return self.graph.add(Node("view", (base,), shape, _limits(x, layout), value=_copy(x)))

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op, schema = func.overloadpacket.__name__.strip("_"), func._schema.arguments
        params = {a.name: a.default_value for a in schema}
        params |= dict(zip(params, args, strict=False)) | kwargs
        operands = {key: self._operands(op, key, value) for key, value in params.items()}
        inputs = tuple(node for nodes in operands.values() for node in nodes)
        params = {key: value for key, value in params.items() if not operands[key]}
        is_layer = op in _PRODUCTS or op == "convolution"
        keys = [key for key, nodes in operands.items() for _ in nodes]
        if is_layer:
            factors = _PRODUCTS.get(op, ("input", "weight"))
            params["roles"] = ["kernel" if key in factors else "shift" for key in keys]
        elif "norm" in op:
            params["roles"] = [_NORM_ROLES.get(key, "other") for key in keys]

        result = super()._run(func, args, kwargs)
        if is_layer and self._rescale(inputs, result):
            result = super()._run(func, args, kwargs)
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
        self._read(names[0])[...] *= _OUTPUT_SIZE / size
        self.gains[names[0]] = _OUTPUT_SIZE / size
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


def _limits(x: Tensor, base: Any) -> dict[str, Any]:
    """The part of a convolution's output, or any contiguous value, that a view of it spans."""
    offset, shape, strides = base
    ends = Window("", x.storage_offset() - offset, x.stride()).ends(x.shape)
    if strides != c_strides(shape) or not 0 <= ends[0] <= ends[1] < math.prod(shape):
        return {}
    first, last = np.transpose(np.unravel_index(ends, shape or (1,)))
    return {"start_indices": first, "limit_indices": last + 1}


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _layout(x: Tensor) -> Any:
    return x.storage_offset(), tuple(x.shape), x.stride()


def _copy(x: Tensor) -> Values:
    x = x.detach()
    return np.array((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True), order="C")
