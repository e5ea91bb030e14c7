"""An exponential moving average of an NNX model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

import dualutils_jax as backend
from dualutils._core import trees, validation
from dualutils._core.arrays import convert
from dualutils.ema._average import EMA, as_settings, schedule, start_average
from dualutils.flax._stateful import UtilityState


class ModelEMA(nnx.Module):
    """Keeps a float32 average of a model's weights. Call `update` after each optimiser step.

    `ema` is a decay or an `EMA`. `Param`s are averaged, as are `BatchStat`s with
    `buffers="average"`; all else, RNG state included, is copied. `module` is a model, in
    evaluation mode, that holds the average. Pass this object to `nnx.jit` like any module.

    >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    >>> ema = ModelEMA(model, 0.75)
    >>> model.kernel[...] += 1
    >>> ema.update(model)
    >>> ema.module.kernel[...].item()
    0.25
    """

    def __init__(
        self,
        model: nnx.Module,
        ema: float | EMA = 0.9999,
        *,
        buffers: Literal["copy", "average"] = "copy",
    ) -> None:
        validation.require_type("model", model, nnx.Module)
        self._settings = as_settings(ema)
        average_buffers = validation.choice("buffers", buffers, ("copy", "average")) == "average"
        self._averaged_types = (nnx.Param, nnx.BatchStat) if average_buffers else (nnx.Param,)
        self._is_applied = False
        graph, state = nnx.split(model)
        start = jax.tree.map(lambda x: start_average(backend, jnp.asarray(x)), state)
        self.module: Any = nnx.merge(graph, start)
        self.module.eval()
        self._step = UtilityState(backend.counter(0))

    def update(self, model: nnx.Module) -> None:
        """Move the average toward `model`."""
        if self._is_applied:
            raise RuntimeError("update was called inside applied(), where the model is the average")
        state, ours, theirs = self._match(model)
        weight, due, step = schedule(backend, self._settings, self._step.get_value())
        is_averaged = jax.tree.leaves(_mark(state, self._averaged_types))
        for averaged in set(is_averaged):
            chosen = [i for i, mark in enumerate(is_averaged) if mark == averaged]
            pairs = [ours[i] for i in chosen], [theirs[i] for i in chosen]
            moved = backend.blend(*pairs, weight if averaged else None, due, True)
            for i, average in zip(chosen, moved, strict=True):
                ours[i] = average
        nnx.update(self.module, jax.tree.unflatten(jax.tree.structure(state), ours))
        self._step.set_value(step)

    def _match(self, model: nnx.Module) -> tuple[Any, list[jax.Array], list[jax.Array]]:
        """The average's state, its arrays, and the model's arrays in the same order."""
        validation.require_type("model", model, nnx.Module)
        state = nnx.state(self.module)
        ours, theirs = _by_name(state), _by_name(nnx.state(model))
        trees.require_same_shapes("model", theirs, "the average", ours)
        return state, list(ours.values()), [theirs[path] for path in ours]

    @contextlib.contextmanager
    def applied(self, model: nnx.Module) -> Iterator[nnx.Module]:
        """Put the average into `model` for a `with` block, then restore its state exactly."""
        _, ours, theirs = self._match(model)
        structure = jax.tree.structure(nnx.state(model))
        # Copies, so that a step that donates the model cannot take the average with it.
        average = [backend.copy(_cast_like(a, b)) for a, b in zip(ours, theirs, strict=True)]
        was_applied, self._is_applied = self._is_applied, True
        try:
            nnx.update(model, jax.tree.unflatten(structure, average))
            yield model
        finally:
            nnx.update(model, jax.tree.unflatten(structure, theirs))
            self._is_applied = was_applied

    def state_dict(self) -> dict[str, Any]:
        """`{"average": arrays by name, "step": calls so far}`, copied, as `update` donates."""
        average = {name: x for (name,), x in _by_name(nnx.state(self.module)).items()}
        saved: dict[str, Any] = convert({"average": average, "step": self._step[...]}, "jax")
        return saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. If anything does not fit, nothing changes."""
        current = nnx.state(self.module)
        own = {("average", *path): x for path, x in _by_name(current).items()}
        own["step",] = self._step[...]
        given = trees.flatten(convert(state, "jax"))
        trees.require_same_shapes("state", given, "this ModelEMA", own)
        *average, step = [_place_like(given[path], x) for path, x in own.items()]
        nnx.update(self.module, jax.tree.unflatten(jax.tree.structure(current), average))
        self._step.set_value(step)


def _by_name(state: Any) -> dict[trees.Path, Any]:
    """A state's arrays by dotted name, in the order of its leaves."""
    pairs = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {(jax.tree_util.keystr(path, simple=True, separator="."),): x for path, x in pairs}


def _mark(state: Any, types: tuple[type, ...]) -> Any:
    """For each array of a state, whether it is in a variable of one of `types`."""
    return jax.tree.map(
        lambda node: [isinstance(node, types)] * len(jax.tree.leaves(node)),
        state,
        is_leaf=lambda node: isinstance(node, nnx.Variable),
    )


def _cast_like(x: Any, like: Any) -> jax.Array:
    x, like = jnp.asarray(x), jnp.asarray(like)
    cast: jax.Array = x if x.dtype == like.dtype else x.astype(like.dtype)
    return cast


def _place_like(x: Any, like: jax.Array) -> jax.Array:
    cast = _cast_like(x, like)
    return jax.device_put(cast, like.sharding) if like.committed else cast
