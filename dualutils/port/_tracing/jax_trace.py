"""Turning a jaxpr into a flat graph: calls are inlined, and scans unrolled."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from dualutils.port._tracing import numpy_ops
from dualutils.port._tracing.graph import Graph, Node, conv_site
from dualutils.port._tracing.numpy_ops import Params
from dualutils.port._views import Shape, Values, View
from dualutils_jax.versions import scan_counts

SAME_POOL = "dualutils_same_pool"
_RENAMED = {"dot_general": "matmul", "conv_general_dilated": "conv", "add_any": "add"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
_IDENTITIES = {"copy", "device_put", "name", "optimization_barrier", "stop_gradient"}
_IDENTITIES |= {"mesh_cast", "reduce_precision", "reshard", "sharding_constraint"}
_FOLDED_SIZE = 64  # Constants up to this size are computed at once: epsilons, indices and such.


def build_graph(
    closed: Any, shapes: Mapping[str, Shape], inputs: Sequence[Values], outputs: Sequence[str]
) -> Graph:
    """The graph of a closed jaxpr that takes the weights in `shapes`, and then `inputs`."""
    builder = _Builder(Graph(shapes))
    arguments = [builder.weight(View.whole(name, shape)) for name, shape in shapes.items()]
    for i, x in enumerate(inputs):
        arguments.append(builder.graph.add(Node("input", (), x.shape, value=x, arguments=1 << i)))
    builder.graph.outputs = dict(zip(outputs, builder.call(closed, arguments), strict=True))
    builder.graph.attach_biases()
    return builder.graph


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def weight(self, view: View) -> Node:
        return self.graph.add(Node("weight", (), view.shape, view=view))

    def constant(self, value: Any, dtype: Any) -> Node:
        node = Node("constant", (), np.shape(value), is_rounded=_is_half(dtype))
        node.value = _to_host(value, dtype)
        return self.graph.add(node)

    def call(self, closed: Any, arguments: Sequence[Node]) -> list[Node]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = self.constant(value, var.aval.dtype)

        def read(var: Any) -> Node:
            is_literal = isinstance(var, Literal)
            return self.constant(var.val, var.aval.dtype) if is_literal else nodes[var]

        for eqn, after in zip(jaxpr.eqns, [*jaxpr.eqns[1:], *jaxpr.eqns[:1]], strict=True):
            is_next = after.invars[:1] == eqn.outvars
            order = after.params.get("permutation") if is_next else None
            results = self.equation(eqn, [read(var) for var in eqn.invars], order)
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: Any, inputs: list[Node], order: Shape | None) -> Sequence[Node]:
        """`order` is how the result is transposed straight away, as an einsum's is."""
        op, params = _RENAMED.get(eqn.primitive.name, eqn.primitive.name), eqn.params
        params = {**params, "order": order} if op == "matmul" else params
        avals = [var.aval for var in eqn.outvars]
        if op in _CALLS:
            key = next(key for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in params)
            return self.call(params[key], inputs)
        if op == "scan":
            return self.scan(params, inputs, avals)
        if op == "name":
            self.graph.marks.setdefault(params["name"], len(self.graph.nodes))
        if op in _IDENTITIES or (op == "convert_element_type" and _is_float_cast(eqn)):
            return inputs
        if op == "split":
            starts = np.cumsum([0, *params["sizes"]]).tolist()
            parts = zip(starts, avals, strict=False)
            return [self.cut(inputs[0], {params["axis"]: start}, aval) for start, aval in parts]
        if op == "dynamic_slice" and all(start.scalar is not None for start in inputs[1:]):
            limits = zip(inputs[1:], params["slice_sizes"], inputs[0].shape, strict=True)
            starts = [min(max(int(start.scalar or 0), 0), n - size) for start, size, n in limits]
            return [self.cut(inputs[0], dict(enumerate(starts)), avals[0])]
        exact = _in_jax(eqn)
        if eqn.primitive.multiple_results:
            parent = self.graph.add(Node(op, tuple(inputs), (), compute=exact))
            parent.is_rounded |= _has_half(eqn)
            return [self.item(parent, i, aval) for i, aval in enumerate(avals)]
        if op.startswith("reduce_window"):
            params = {**params, "same": SAME_POOL in str(eqn.source_info.name_stack)}
        is_plain = not any(_is_key(var.aval.dtype) for var in eqn.invars)
        widened = is_plain and numpy_ops.find(op, params)
        node = self.node(op, params, inputs, avals[0], widened or exact)
        node.in_jax = lambda *values: _to_host(exact(*values), avals[0].dtype)
        node.is_rounded |= not widened and _has_half(eqn)
        return [node]

    def node(
        self, op: str, params: Params, inputs: Sequence[Node], aval: Any, run: Callable[..., Any]
    ) -> Node:
        shape, dtype = aval.shape, aval.dtype
        if inputs and inputs[0].view and (view := _view_after(op, params, inputs[0].view, shape)):
            return self.weight(view)
        node = self.graph.add(Node(op, tuple(inputs), tuple(shape), params))
        node.compute = lambda *values: _to_host(run(*values), dtype)
        is_constant = not node.is_activation and all(x.value is not None for x in inputs)
        if is_constant and math.prod(shape) <= _FOLDED_SIZE:
            with np.errstate(all="ignore"):
                node.value = node.compute(*[x.value for x in inputs])
        elif op == "matmul":
            (x_inner, y_inner), (x_batch, y_batch) = params["dimension_numbers"]
            self.graph.add_product(node, inputs, [(x_batch, x_inner), (y_batch, y_inner)])
        elif op == "conv" and inputs[1].is_computed_weight:
            (batch, channels, *space), (out, into, *window), _ = params["dimension_numbers"]
            x, weight = inputs
            kernel = (weight.view or View.whole("", weight.shape)).transpose([*window, into, out])
            site = conv_site(x, [batch, *space, channels], weight, kernel, node)
            self.graph.add_sites(node, [site])
        return node

    def cut(self, x: Node, starts: Mapping[int, int], aval: Any) -> Node:
        first = [starts.get(axis, 0) for axis in range(aval.ndim)]
        limits = np.add(first, aval.shape).tolist()
        params = {"start_indices": first, "limit_indices": limits, "strides": None}
        return self.node("slice", params, [x], aval, lambda y: y[numpy_ops.slices(params)])

    def scan(self, params: Params, inputs: list[Node], avals: list[Any]) -> list[Node]:
        body, (fixed, carried) = params["jaxpr"], scan_counts(params, len(inputs))
        carry, stacked = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        rows, steps = body.in_avals[fixed + carried :], {}
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            items = [self.item(x, i, aval) for x, aval in zip(stacked, rows, strict=True)]
            results = self.call(body, [*inputs[:fixed], *carry, *items])
            carry, steps[i] = results[:carried], results[carried:]
        columns = zip(*[steps[i] for i in sorted(steps)], strict=True)
        return carry + [
            self.stack(column, aval) for column, aval in zip(columns, avals[carried:], strict=True)
        ]

    def item(self, x: Node, i: int, aval: Any) -> Node:
        if x.view is not None:
            return self.weight(x.view.take(0, [i]).reshape(x.shape[1:]) or x.view)
        return self.node("item", {}, [x], aval, lambda xs: xs[i])

    def stack(self, items: Sequence[Node], aval: Any) -> Node:
        # NNX hands a scanned module's weights back, stacked again.
        views = [item.view for item in items if item.view]
        if len(views) == len(items) and self.graph.shapes[views[0].weight] == aval.shape:
            whole = View.whole(views[0].weight, aval.shape)
            if all(view.region == whole.take(0, [i]).region for i, view in enumerate(views)):
                return self.weight(whole)
        stack = jnp.stack if _is_key(aval.dtype) else np.stack
        return self.node("stack", {}, items, aval, lambda *xs: stack(xs))


def _view_after(op: str, params: Params, view: View, shape: Shape) -> View | None:
    if op == "transpose":
        return view.transpose(params["permutation"])
    if op == "rev":
        return view.flip(params["dimensions"])
    if op == "slice" and 0 not in shape:
        cuts = enumerate(numpy_ops.slices(params))
        return functools.reduce(lambda view, cut: view.take(*cut), cuts, view)
    if op in ("reshape", "squeeze", "broadcast_in_dim") and math.prod(shape) == view.size:
        return None if op == "reshape" and params.get("dimensions") else view.reshape(shape)
    return None


def _in_jax(eqn: Any) -> Callable[..., Any]:
    params = dict(eqn.params)
    if eqn.primitive.name == "conv_general_dilated":
        params["preferred_element_type"] = None
        return lambda x, kernel: eqn.primitive.bind(x, kernel.astype(x.dtype), **params)

    def run(*values: Any) -> Any:
        pairs = zip(values, eqn.invars, strict=True)
        operands = [jnp.asarray(value, var.aval.dtype) for value, var in pairs]
        return eqn.primitive.bind(*operands, **params)

    return run


def _is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.extended))


def _is_float_cast(eqn: Any) -> bool:
    avals = eqn.invars[0].aval, eqn.outvars[0].aval
    return all(jnp.issubdtype(x.dtype, jnp.floating) for x in avals) and avals[1].dtype.itemsize > 1


def _to_host(value: Any, dtype: Any) -> Any:
    """Half precision is widened: it would drown the differences that matching looks for."""
    if _is_key(dtype):
        return value
    return np.asarray(value).astype(np.float32 if _is_half(dtype) else dtype, copy=False)


def _is_half(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def _has_half(eqn: Any) -> bool:
    dtypes = [getattr(var.aval, "dtype", None) for var in (*eqn.invars, *eqn.outvars)]
    inner = [p for p in eqn.params.values() if hasattr(p, "eqns")]
    return any(map(_is_half, dtypes)) or any(map(uses_half_precision, inner))


def uses_half_precision(jaxpr: Any) -> bool:
    """Whether anything in a jaxpr is computed in fewer than 32 bits."""
    return any(map(_has_half, getattr(jaxpr, "jaxpr", jaxpr).eqns))
