"""An NNX or Linen model as a pure function of its weights, and the settings of its layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.linen import pooling
from jax.ad_checkpoint import checkpoint_name

from dualutils._core import validation
from dualutils._core.backends import is_array
from dualutils.port._tracing import jax_trace
from dualutils.port._tracing.graph import Graph, named_outputs
from dualutils.port._views import Shape, Values

Settings = dict[str, dict[str, Any]]

# What a graph does not show. By class name, which NNX and Linen share: the attributes to record,
# and the argument that switches to evaluation.
_OBSERVED: dict[str, tuple[tuple[str, ...], str | None]] = {
    "BatchNorm": (("momentum",), "use_running_average"),
    "Conv": (("padding",), None),
    "Dropout": (("rate",), "deterministic"),
    "GroupNorm": (("num_groups", "group_size"), None),
    "MultiHeadAttention": (("dropout_rate",), "deterministic"),
    "MultiHeadDotProductAttention": (("dropout_rate",), "deterministic"),
}
_settings: ContextVar[Settings] = ContextVar("settings")


@dataclass(frozen=True)
class FlaxTrace:
    """One traced call. `settings` has the attributes of some layers, by layer name."""

    graph: Graph
    settings: Settings
    is_half_precision: bool
    inputs: Sequence[Values]


class FlaxModel:
    """Never touches the user's model. `optional` weights are neither parameters nor statistics."""

    def __init__(self, model: Any, variables: Any, call: Callable[..., Any] | None) -> None:
        self._model, self._call = model, call or (lambda model, *inputs: model(*inputs))
        self.has_own_call = call is not None
        tree: Any
        if isinstance(model, nnx.Module):
            if variables is not None:
                raise TypeError("variables is for Linen; an NNX model holds its own")
            self._graphdef, tree = nnx.split(model)
            required = jax.tree.leaves_with_path(nnx.state(model, (nnx.Param, nnx.BatchStat)))
        elif isinstance(model, linen.Module):
            if not isinstance(variables, Mapping):
                raise TypeError("a Linen model needs variables=, as its init returns them")
            tree = variables if "params" in variables else {"params": variables}
            kinds = {key: tree[key] for key in ("params", "batch_stats") if key in tree}
            required = jax.tree.leaves_with_path(kinds)
        else:
            hint = "; pass its .module" if hasattr(model, "module") else ""
            raise TypeError(
                "flax_model must be an NNX or Linen module, "
                f"got {validation.qualified_type(model)}{hint}"
            )
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        self._leaves = {_name(path): leaf for path, leaf in pairs}
        self.paths = {_name(path): _keys(path) for path, _ in pairs}
        if len(self._leaves) != len(pairs):
            raise ValueError("two of flax_model's weights have the same path once joined by '/'")
        self.shapes: dict[str, Shape] = {
            name: tuple(leaf.shape)
            for name, leaf in self._leaves.items()
            if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size
        }
        self.optional = set(self.shapes) - {_name(path) for path, _ in required}

    def layer_of(self, weight: str) -> str:
        is_linen = isinstance(self._model, linen.Module)
        return "/".join(weight.split("/")[is_linen:-1]) or weight.split("/")[-1]

    def own_value(self, name: str) -> Values:
        return np.asarray(_concrete(self._leaves[name])).astype(np.float32)

    def trace(self, inputs: Sequence[Values]) -> FlaxTrace:
        """Trace in float32, or in the weights' own dtypes if the model insists on them."""
        own = [self._leaves[name].dtype for name in self.shapes]
        wide = [jnp.promote_types(dtype, np.float32) for dtype in own]
        if wide != own:
            with contextlib.suppress(TypeError):
                return self._trace(inputs, wide)
        return self._trace(inputs, own)

    def _trace(self, inputs: Sequence[Values], dtypes: Sequence[Any]) -> FlaxTrace:
        names: list[str] = []

        def function(weights: Sequence[Any], *arguments: Any) -> list[Any]:
            given = dict(zip(self.shapes, weights, strict=True))
            leaves = [given[n] if n in given else _concrete(x) for n, x in self._leaves.items()]
            model = self._bind(jax.tree.unflatten(self._structure, leaves))
            outputs = named_outputs(self._call(model, *arguments), is_array)
            names.extend(outputs)
            return list(outputs.values())

        inputs = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in inputs]
        weights = list(map(jax.ShapeDtypeStruct, self.shapes.values(), dtypes))
        with _observing() as settings, jax.default_matmul_precision("highest"):
            jaxpr = jax.make_jaxpr(function)(weights, *inputs)
        graph = jax_trace.build_graph(jaxpr, self.shapes, inputs, names)
        return FlaxTrace(graph, settings, jax_trace.uses_half_precision(jaxpr), inputs)

    def _bind(self, tree: Any) -> Any:
        if isinstance(self._model, linen.Module):
            return functools.partial(self._model.apply, tree)
        model = nnx.merge(self._graphdef, tree)
        for path, node in nnx.iter_graph(model):
            if isinstance(node, nnx.Module) and _kind(node):
                # NNX has no interceptors, so the layers of this private copy change class.
                observed = _observed_class(type(node), "/".join(map(str, path)))
                object.__setattr__(node, "__class__", observed)
        return model


def _keys(path: Sequence[Any]) -> tuple[str | int, ...]:
    """A leaf's path, without the attributes by which variables and boxes hold their arrays."""
    keys = [key for key in path if not isinstance(key, jax.tree_util.GetAttrKey)]
    return tuple(key.idx if hasattr(key, "idx") else key.key for key in keys)


def _name(path: Sequence[Any]) -> str:
    return "/".join(map(str, _keys(path)))


def _concrete(leaf: Any) -> Any:
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), leaf.shape)
    return np.zeros(leaf.shape, leaf.dtype)


def _kind(module: Any) -> str | None:
    classes = [cls for cls in type(module).__mro__ if cls.__module__.startswith("flax.")]
    return next((cls.__name__ for cls in classes if cls.__name__ in _OBSERVED), None)


def _observe(
    module: Any, layer: str, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Record a layer's settings, and call it in evaluation mode whichever mode it is in."""
    kind = _kind(module)
    if kind is None:
        return call(*args, **kwargs)
    attributes, switch = _OBSERVED[kind]
    settings = _settings.get().setdefault(layer, {"kind": kind})
    settings.update({name: getattr(module, name, None) for name in attributes})
    is_positional = len(args) > 1 and "Attention" not in kind
    if switch is not None:
        given = args[1] if is_positional else kwargs.get(switch)
        if (getattr(module, switch) if given is None else given) is False:
            settings["training"] = True
            checkpoint_name(0.0, layer)  # Marks the place in the jaxpr.
            if is_positional:
                args = (args[0], True, *args[2:])
            elif given is None:
                object.__setattr__(module, switch, True)  # Linen refuses to be told twice.
            else:
                kwargs = {**kwargs, switch: True}
    return call(*args, **kwargs)


@functools.cache
def _observed_class(cls: Any, layer: str) -> Any:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _observe(self, layer, functools.partial(cls.__call__, self), args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": __call__})


@contextlib.contextmanager
def _observing() -> Iterator[Settings]:
    def interceptor(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__" or context.module.scope is None:
            return call(*args, **kwargs)
        return _observe(context.module, "/".join(context.module.path), call, args, kwargs)

    # Pools are plain functions, and a jaxpr no longer says whether their padding was SAME.
    def labelled_pool(
        x: Any, init: Any, reduce: Any, window: Any, strides: Any, padding: Any
    ) -> Any:
        with jax.named_scope(jax_trace.SAME_POOL if padding == "SAME" else "pool"):
            return pool(x, init, reduce, window, strides, padding)

    pool: Callable[..., Any] = pooling.pool
    settings = Settings()
    token = _settings.set(settings)
    pooling.pool = labelled_pool
    try:
        with linen.intercept_methods(interceptor):
            yield settings
    finally:
        pooling.pool = pool
        _settings.reset(token)
