"""An average of an NNX model's weights."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import dualutils_jax as backend
from dualutils._core import trees, upgrades, validation
from dualutils._core.arrays import convert
from dualutils._core.files import StrPath
from dualutils.ema import Average, PostHocEMA, _adapting
from dualutils.ema._adapting import Parts
from dualutils.ema._base import start_average
from dualutils.flax import _variables
from dualutils.flax._stateful import UtilityState
from dualutils.flax._variables import SCRATCH, by_name, cast_like, names_of, place_like
from dualutils.flax._versions import get_value, set_value


class _LastSnapshot:
    """Who took it, and what their state said before. Copies made by `nnx.merge` share this."""

    taker = _variables.LiveModel()
    before: int | None = None
    step = -1


class ModelEMA(nnx.Module):
    """Keeps a float32 average of a model's weights. Call `update` after each optimiser step.

    Pass this object to `nnx.jit` like any module.

    Args:
        model: The model. Its `Param`s and `BatchStat`s are averaged, apart from spectral norm's
            unit vectors. All else is copied, RNG state included.
        ema: An average, or the decay of an `EMA`. By default `du.ema.PowerEMA()`.
        buffers: "copy" copies the `BatchStat`s, which are otherwise averaged.
        trainable_only: Keep nothing for frozen `Param`s. Pass the filter that the optimiser has as
            `wrt`, or True for `nnx.LoRAParam`.

    Attributes:
        module: A model, in evaluation mode, that holds the average. With `trainable_only` each
            access makes one, which shares the live model's frozen arrays.

    >>> model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    >>> ema = ModelEMA(model, 0.75)
    >>> model.kernel[...] += 1
    >>> ema.update(model)
    >>> ema.module.kernel[...].item()
    0.25
    """

    module: Any

    def __init__(
        self,
        model: nnx.Module,
        ema: float | Average | None = None,
        *,
        buffers: Literal["copy", "average"] | None = None,
        trainable_only: Any = False,
    ) -> None:
        validation.require_type("model", model, nnx.Module)
        self._settings = None if ema is None else _adapting.as_settings(ema)
        self._averaged_types = None if buffers is None else _types(_adapting.as_buffers(buffers))
        self._is_applied = False
        self._unit_vectors = _variables.spectral_norm_vectors(model)
        self._saved_scratch = frozenset(names_of(model, SCRATCH))
        self._frozen = frozenset(_variables.frozen_names(model, trainable_only))

        graph, state = nnx.split(model)
        start = [
            None if name in self._frozen else start_average(backend, jnp.asarray(x))
            for name, x in by_name(state).items()
        ]
        holder = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), start))
        holder.eval()
        if self._frozen:
            self._trainable, self._live = holder, _variables.LiveModel(model)
        else:
            self.module = holder

        self._step = UtilityState(jnp.zeros((), jnp.uint32))
        state, ours, _ = self._read()
        parts = self._begin(get_value(self._step))
        if len(parts.averages) > 1 or parts.rest is not None:
            self._extra = UtilityState(())
        if isinstance(self._settings, PostHocEMA):
            # Snapshots after this step are another history's. As state, it survives `nnx.update`.
            self._own_until = UtilityState(backend.counter(-1))
            self._last_snapshot = _LastSnapshot()
        self._store(state, ours, parts)

    def _begin(self, step: Any) -> Parts:
        """Start from the holder's arrays, under the defaults that go with `step`."""
        settings, (_, ours, names) = _adapting.as_settings(self._settings, step), self._read(step)
        first = {name: ours[name] for name in names}
        if _adapting.is_scheduled(settings):
            return Parts(
                [first, *[convert(first, "jax") for _ in range(settings._count() - 1)]], step
            )
        return _adapting.take_apart(settings, settings.init(first), step, [*first.values()])

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "module" and "_trainable" in vars(self):
                return self._with_frozen_weights()
            if name in ("_frozen", "_unit_vectors", "_saved_scratch"):
                return ()  # The first release's pickles lack these.
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _with_frozen_weights(self) -> Any:
        model = self._live.get()
        state = None if model is None else nnx.state(model)
        arrays = {} if state is None else by_name(state) | by_name(nnx.state(self._trainable))
        if model is None or not all(map(_is_concrete, arrays.values())):
            raise TypeError(
                "with trainable_only, `module` borrows from the model that this ModelEMA was "
                "built for, which is not at hand; evaluate in `with ema.applied(model):`"
            )
        module = nnx.clone(model)
        _variables.assign(module, state, {name: arrays[name] for name in by_name(state)})
        module.eval()
        return module

    @property
    def _holder(self) -> Any:
        return self._trainable if self._frozen else self.module

    def _read(self, step: Any = None) -> tuple[Any, dict[str, Any], list[str]]:
        """The average's NNX state, its arrays by name, and the names that are averaged."""
        state = nnx.state(self._holder)
        ours = by_name(state)
        default = _adapting.as_buffers(None, get_value(self._step) if step is None else step)
        marks = _variables.instances(state, self._averaged_types or _types(default))
        names = [n for n, mark in zip(ours, marks, strict=True) if mark]
        return state, ours, [name for name in names if not name.startswith(self._unit_vectors)]

    def _extras(self) -> tuple[list[dict[str, Any]], Any]:
        """The further averages, and the rest of a user's own state."""
        others, rest = get_value(self._extra) if "_extra" in vars(self) else ((), None)
        return list(others), rest

    def _store(self, state: Any, ours: dict[str, Any], parts: Parts) -> None:
        _variables.assign(self._holder, state, ours | parts.averages[0])
        set_value(self._step, parts.step)
        if "_extra" in vars(self):
            set_value(self._extra, (tuple(parts.averages[1:]), parts.rest))

    def _shared(self, ours: dict[str, Any], model: nnx.Module) -> tuple[Any, dict[str, Any], Any]:
        """The model's NNX state, its arrays by name, and the names that the average has too."""
        validation.require_type("model", model, nnx.Module)
        state = nnx.state(model)
        theirs = by_name(state)
        differing = {
            name
            for name in {*ours, *theirs}.difference(self._frozen)
            if name not in ours or name not in theirs or ours[name].shape != jnp.shape(theirs[name])
        }
        if differing and (wrong := differing - names_of(model, SCRATCH) - self._scratch()):
            mine, other = ({(n,): x[n] for n in x if n in wrong} for x in (ours, theirs))
            trees.require_same_shapes("model", other, "the average", mine)
        return state, theirs, [name for name in ours if name not in differing]

    def _scratch(self) -> set[str]:
        return names_of(self._holder, SCRATCH)

    def update(self, model: nnx.Module) -> None:
        """Move the average toward the model.

        Args:
            model: The model in training.
        """
        if self._is_applied:
            raise RuntimeError("update was called inside applied(), where the model is the average")
        state, ours, names = self._read()
        _, theirs, shared = self._shared(ours, model)
        others, rest = self._extras()
        parts = Parts([{name: ours[name] for name in names}, *others], get_value(self._step), rest)
        due: Any = True
        if _adapting.is_scheduled(settings := _adapting.as_settings(self._settings, parts.step)):
            weights, due = settings._move(backend, parts.step, [ours[n] for n in names])
            pairs = zip(parts.averages, weights, strict=True)
            parts = Parts([_blend(x, theirs, w, due) for x, w in pairs], parts.step + 1)
        else:
            parts = _adapting.update_parts(settings, parts, {n: theirs[n] for n in names})
            # A copy, since the result may be one of the model's arrays, or of the state's.
            first = {n: backend.copy(cast_like(parts.averages[0][n], ours[n])) for n in names}
            parts = parts._replace(averages=[first, *parts.averages[1:]])
        copied = {name: ours[name] for name in shared if name not in parts.averages[0]}
        self._store(state, ours | _blend(copied, theirs, 1.0, due), parts)

    @contextlib.contextmanager
    def applied(
        self, model: nnx.Module, average: Mapping[str, Any] | None = None
    ) -> Iterator[nnx.Module]:
        """Put the average into the model for a `with` block, then restore its state exactly.

        Args:
            model: The model, which the block receives. Its mode is left as it is.
            average: Arrays by name to put in instead, such as `du.ema.reconstruct` gives.
        """
        validation.require_type("model", model, nnx.Module)
        state = nnx.state(model)
        # The frozen arrays are left out, in case the block donates the model.
        before = {name: x for name, x in by_name(state).items() if name not in self._frozen}
        was_applied, self._is_applied = self._is_applied, True
        try:
            self._write(model, average)
            yield model
        finally:
            state = nnx.state(model)
            _variables.assign(
                model, state, {n: before.get(n, x) for n, x in by_name(state).items()}
            )
            self._is_applied = was_applied

    def copy_to(self, model: nnx.Module, average: Mapping[str, Any] | None = None) -> None:
        """Overwrite a model's state with the average, as before exporting it.

        Args:
            model: The model, or another of its architecture. It keeps its dtypes and sharding.
            average: Arrays by name to write instead, such as `du.ema.reconstruct` gives.
        """
        if average is None and _is_concrete(step := get_value(self._step)):
            _adapting.require_updated(step)
        self._write(model, average)

    def _write(self, model: nnx.Module, average: Mapping[str, Any] | None) -> None:
        _, ours, _ = self._read()
        state, theirs, shared = self._shared(ours, model)
        if average is not None:
            validation.require_type("average", average, Mapping)
            given = by_name(nnx.State(convert(average, "jax", copy=False)))
            needed = names_of(self._holder, nnx.Param).union(given)
            expected = {(name,): x for name, x in ours.items() if name in needed}
            trees.require_same_shapes("average", trees.flatten(given), "this ModelEMA", expected)
            ours |= given
        # Copies, so that a step that donates the model cannot take the average with it.
        values = {name: backend.copy(place_like(ours[name], theirs[name])) for name in shared}
        _variables.assign(model, state, theirs | values)

    def snapshot(self, directory: StrPath, *, dtype: Any = None, collective: bool = False) -> Path:
        """Add the averages of a `du.ema.PostHocEMA` to a folder, for `du.ema.reconstruct`.

        It notes the step in this module's NNX state, so call it before saving that step's state.

        Args:
            directory: The folder, which holds one run's snapshots.
            dtype: A floating-point type to store them in, such as "float16".
            collective: Every process calls this, shards are gathered, and the main one writes.

        Returns:
            The new file.
        """
        state = self._saved()
        state["copied"] = state["average"].keys() - self._read()[2]
        last = vars(self).get("_last_snapshot", _LastSnapshot())
        noted = int(get_value(self._own_until)) if "_own_until" in vars(self) else -1
        is_unaware = noted == last.before != last.step and last.taker.get() is not self
        if is_unaware and int(state["step"]) > last.step:
            raise ValueError(
                f"a copy of this ModelEMA took the snapshot of step {last.step}, which this state "
                "does not know. Go on with nnx.state(ema) of the copy after each snapshot; or, to "
                "rewind, use load_state_dict"
            )
        settings = _adapting.as_settings(self._settings)
        goes_on = last.before is not None and noted == last.step
        path = _adapting.snapshot_model(
            settings, state, noted, directory, dtype, collective, goes_on
        )
        last.taker, last.before, last.step = _variables.LiveModel(self), noted, int(state["step"])
        self._note_own_until(last.step)
        return path

    def _note_own_until(self, step: int) -> None:
        old, value = get_value(self._own_until), np.int32(step)
        new: jax.Array
        if getattr(old, "committed", False):
            # Unlike `device_put`, this needs no other process, and the main one may be alone here.
            new = jax.make_array_from_callback((), old.sharding, lambda _: np.asarray(value))
        else:
            new = jnp.asarray(value)
        set_value(self._own_until, new)

    def _saved(self) -> dict[str, Any]:
        late = self._scratch().difference(self._saved_scratch)
        average = {name: x for name, x in self._read()[1].items() if name not in late}
        extra = _adapting.extra_entries(*self._extras())
        return {"average": average, "step": get_value(self._step), **extra}

    def state_dict(self) -> dict[str, Any]:
        """The state, for a checkpoint. The arrays are copies, since `update` donates its own.

        Returns:
            `{"average": arrays by name, "step": calls so far}`. A `PostHocEMA` adds "others", a
            list of its further averages, and an average of your own adds its "state".
        """
        saved: dict[str, Any] = convert(self._saved(), "jax")
        return saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the average. If anything does not fit, nothing changes.

        Args:
            state: What `state_dict` returned. It holds no settings: this object's apply, or where
                none were given, the defaults of the state's release.
        """
        own, rest = self._saved(), self._extras()[1]
        is_first = upgrades.has_first_defaults(trees.flatten(state).get(("step",)))
        if is_first != upgrades.has_first_defaults(own["step"]):
            own["step"] = own["step"].astype(jnp.int32 if is_first else jnp.uint32)
            (_, *others), _, rest = self._begin(own["step"])
            own |= _adapting.extra_entries(others, rest)
        given = trees.flatten(convert(state, "jax"))
        trees.require_same_shapes("state", given, "this ModelEMA", trees.flatten(own))
        own.pop("state", None)
        new = trees.map_leaves(lambda path, x: place_like(given[path], x), own)
        rest = _adapting.restore_rest(rest, given, place_like)
        averages = [new["average"], *new.get("others", ())]
        self._store(*self._read()[:2], Parts(averages, new["step"], rest))
        if "_own_until" in vars(self):
            self._note_own_until(int(new["step"]))
            self._last_snapshot.before = None


def _types(buffers: str) -> tuple[type, ...]:
    return (nnx.Param,) if buffers == "copy" else (nnx.Param, nnx.BatchStat)


def _blend(averages: dict[str, Any], targets: dict[str, Any], weight: Any, due: Any) -> Any:
    moved = backend.blend([*averages.values()], [targets[n] for n in averages], weight, due, True)
    return dict(zip(averages, moved, strict=True))


def _is_concrete(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and not (isinstance(x, jax.Array) and x.is_deleted())
