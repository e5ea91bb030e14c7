"""An average of a torch model's weights."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

import dualutils_torch as backend
from dualutils import distributed
from dualutils._core import trees, upgrades, validation
from dualutils._core.arrays import convert
from dualutils._core.files import StrPath
from dualutils.ema import Average, _adapting
from dualutils.ema._adapting import Parts
from dualutils.torch import _modes, _weights
from dualutils.torch._averaged import AveragedTensors, Pairing, Plan
from dualutils_torch import averaging


class ModelEMA(AveragedTensors):
    """Keeps a float32 average of a model's weights. Call `update` after each optimiser step.

    Args:
        model: The model, which may be wrapped in DDP or `torch.compile`, or sharded by FSDP2.
        ema: An average, or the decay of an `EMA`. By default `du.ema.PowerEMA()`.
        buffers: By default the running statistics of norms are averaged, and other buffers are
            copied. "copy" copies them all. "average" averages all that are dense and finite
            floats, apart from spectral norm's unit vectors.
        device: Where to keep the average, such as "cpu". By default it follows the model.
        trainable_only: Keep nothing for parameters that do not require grad now, as with LoRA.
            `module` shares them with the model, and `state_dict` leaves them out.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> ema = ModelEMA(model, 0.75)
    >>> _ = nn.init.ones_(model.weight)
    >>> ema.update(model)
    >>> ema.module.weight.item()
    0.25
    """

    _resumed_at: int | None = None
    _given: tuple[Any, str | None] | None = None  # `ema` and `buffers`. Older pickles lack it.
    _set_aside: dict[str, Tensor] | None = None  # The model's own tensors, inside `applied`.
    _copied: tuple[int, int] | None = None  # The id of the model and the step of `copy_to`.

    def __init__(
        self,
        model: nn.Module,
        ema: float | Average | None = None,
        *,
        buffers: Literal["copy", "average"] | None = None,
        device: torch.device | str | None = None,
        trainable_only: bool = False,
    ) -> None:
        validation.require_type("model", model, nn.Module)
        super().__init__(model, device, validation.flag("trainable_only", trainable_only))
        self._given, self._resumed_at = (ema, buffers), -1
        self._begin(torch.zeros((), dtype=torch.int64, device="cpu"))

    def _begin(self, step: Tensor) -> None:
        """Start from the tensors of `_module`, under the defaults that go with `step`."""
        assert self._given is not None
        self._settings = settings = _adapting.as_settings(self._given[0], step)
        self._averaged = self._names_to_average(_adapting.as_buffers(self._given[1], step))
        self._step, self._others, self._rest, self._plan = step, [], None, None
        slots = {name: slot for name, slot in self._slots().items() if name in self._averaged}
        tied = {id(slot.tensor): name for name, slot in reversed(slots.items())}
        first = {n: s.tensor.detach() for n, s in slots.items() if tied[id(s.tensor)] == n}
        if _adapting.is_scheduled(settings):
            others = [_cloned(first) for _ in range(settings._count() - 1)]
        else:
            parts = _adapting.take_apart(settings, settings.init(first), step, [*first.values()])
            others, self._step, self._rest = parts.averages[1:], parts.step, parts.rest
            _copy_by_name(first, parts.averages[0])
        self._others = [{n: x[tied[id(s.tensor)]] for n, s in slots.items()} for x in others]

    @property
    def module(self) -> nn.Module:
        """A copy of the model, in evaluation mode, that holds the average.

        If `eval` changes the model's weights, as when it folds an adapter in, this is a new copy
        after each update. Otherwise it is always the same module.

        Raises:
            TypeError: If the model cannot be copied, as under FSDP. Use `applied` then.
        """
        if self._refusal is not None:
            raise TypeError(f"{self._refusal}; evaluate in `with ema.applied(model):`")
        return self._show()

    def update(self, model: nn.Module) -> None:
        """Move the average toward the model.

        Args:
            model: The model in training, wrapped or not.
        """
        if self._set_aside is not None:
            raise RuntimeError("update was called inside applied(), where the model is the average")
        if self._folds and not model.training:
            with _modes.training(model):
                self.update(model)
            return
        with torch.no_grad():
            if torch.compiler.is_compiling():
                self._require_same_parameters(_weights.slots(model))
                plan, pairing = None, self._pair(model)
            else:
                plan = self._plan_for(model)
                pairing = plan.pairing
            if _adapting.is_scheduled(self._settings):
                self._run_schedule(plan, pairing)
            else:
                self._run_own_update(pairing)
            self._drop_caches(() if plan is None else plan.reactive)

    def _run_schedule(self, plan: Plan | None, pairing: Pairing) -> None:
        weights, due = self._settings._move(backend, self._step, pairing.averages[0])
        if plan is None:
            for averages, weight in zip(pairing.averages, weights, strict=True):
                backend.blend(averages, pairing.sources, weight, due, True)
            backend.blend(*pairing.copied, 1.0, due, True)
        elif due:
            for index, group in plan.averaged:
                averaging.blend_group(*group, weights[index])
            for group in plan.copied:
                averaging.blend_group(*group, 1)
        self._step = self._step + 1

    def _run_own_update(self, pairing: Pairing) -> None:
        ours = [_by_name(pairing.names, averages) for averages in pairing.averages]
        params = _by_name(pairing.names, pairing.sources)
        params = {name: x.to(ours[0][name].device) for name, x in params.items()}
        moved = _adapting.update_parts(self._settings, Parts(ours, self._step, self._rest), params)
        for own, average in zip(ours, moved.averages, strict=True):
            _copy_by_name(own, average)
        backend.blend(*pairing.copied, 1.0, True, True)
        self._step, self._rest = moved.step, moved.rest

    @contextlib.contextmanager
    def applied(
        self, model: nn.Module, average: Mapping[str, Any] | None = None
    ) -> Iterator[nn.Module]:
        """Put the average into the model for a `with` block, then restore its tensors exactly.

        Args:
            model: The model, which the block receives. It keeps the mode that the block gives it,
                unless that mode changes its weights.
            average: Arrays by name to put in instead, such as `du.ema.reconstruct` gives.
        """
        slots, values = self._values_for(model, average)
        # A buffer of another size is a cache that has grown since the last update.
        fitting = [(slots[n], x) for n, x in values.items() if x.shape == slots[n].tensor.shape]
        slots = _weights.slots(model) if self._folds else slots  # It may fold into frozen weights.
        unique = {id(slot.tensor): slot for slot in slots.values()}
        copies = {
            k: s.tensor if s.is_read_only else backend.copy(s.tensor) for k, s in unique.items()
        }
        originals = [(slot, copies[id(slot.tensor)]) for slot in slots.values()]
        modes, outer = _modes.modes_of(model), self._set_aside
        self._set_aside = outer or {name: copies[id(slot.tensor)] for name, slot in slots.items()}
        try:
            with _modes.training(model):
                _weights.write(fitting)
            yield model
        finally:
            self._set_aside = outer
            _weights.reshard(model)
            with _modes.training(model):
                _weights.write(originals)
            if self._folds:  # Folding again would round, so it goes back to the mode it had.
                _modes.set_modes(modes)
                _weights.write(originals)

    def copy_to(self, model: nn.Module, average: Mapping[str, Any] | None = None) -> None:
        """Overwrite a model's weights and buffers with the average, as before exporting it.

        Args:
            model: The model, or another of its architecture. It keeps its dtypes and devices.
            average: Arrays by name to write instead, such as `du.ema.reconstruct` gives.
        """
        slots, values = self._values_for(model, average)
        if average is None:
            _adapting.require_updated(self._step)
        pairs = [(slots[name], x) for name, x in values.items()]
        with _modes.training(model):
            _weights.write([(s, x) for s, x in pairs if s.is_saved or x.shape == s.tensor.shape])
        self._copied = id(_weights.unwrap(model)), int(self._step)

    def _is_in(self, model: nn.Module) -> bool:
        """Whether `applied` or `copy_to` has put this average, or a chosen one, in the model."""
        copied = id(_weights.unwrap(model)), int(self._step)
        return self._set_aside is not None or self._copied == copied

    def _values_for(
        self, model: nn.Module, average: Mapping[str, Any] | None
    ) -> tuple[dict[str, _weights.Slot], dict[str, Tensor]]:
        """The model's slots, and the values for those that the average has too."""
        validation.require_type("model", model, nn.Module)
        _weights.reshard(model)
        theirs, ours = _weights.slots(model), self._slots()
        self._require_same_parameters(theirs)
        values = {name: slot.tensor for name, slot in ours.items()}
        if average is not None:
            validation.require_type("average", average, Mapping)
            given = convert(dict(average), "torch", copy=False)
            # A tied weight needs only one of its names, and buffers may be left out.
            by_id = {id(values[name]): x for name, x in given.items() if name in values}
            expected = {
                (name,): slot.tensor if slot.is_parameter else given[name]
                for name, slot in ours.items()
                if name in given or (slot.is_parameter and id(slot.tensor) not in by_id)
            }
            trees.require_same_shapes("average", trees.flatten(given), "this ModelEMA", expected)
            values = {n: _weights.shard_like(by_id.get(id(x), x), x) for n, x in values.items()}
        slots = {name: slot for name, slot in theirs.items() if name not in self._frozen}
        return slots, {name: x for name, x in values.items() if name in slots}

    def sync_buffers(self) -> None:
        """Give every process the main one's buffers, so that all evaluate the model that is saved.

        Under DDP each process has its own BatchNorm statistics. Every process must call this;
        in a single one it does nothing.
        """
        if distributed.world_size() == 1:
            return
        names = [n for n, slot in self._slots().items() if slot.is_saved and not slot.is_parameter]

        def buffers() -> list[dict[str, Tensor]]:
            return [{n: x[n] for n in names if n in x} for x in self._saved_averages()]

        received = distributed.broadcast(buffers())
        if not distributed.is_main():
            self._fit_buffers(received[0])
            for own, values in zip(buffers(), received, strict=True):
                _copy_by_name(own, values)

    def snapshot(self, directory: StrPath, *, dtype: Any = None, collective: bool = False) -> Path:
        """Add the averages of a `du.ema.PostHocEMA` to a folder, for `du.ema.reconstruct`.

        Args:
            directory: The folder, which holds one run's snapshots.
            dtype: A floating-point type to store them in, such as "float16".
            collective: Every process calls this, shards are gathered, and the main one writes.

        Returns:
            The new file.
        """
        state = self.state_dict()
        state["copied"] = state["average"].keys() - self._averaged
        path = _adapting.snapshot_model(
            self._settings, state, self._resumed_at, directory, dtype, collective
        )
        self._resumed_at = None
        return path

    def _saved_averages(self) -> list[dict[str, Tensor]]:
        first = {n: slot.tensor.detach() for n, slot in self._slots().items() if slot.is_saved}
        return [first, *[{n: x for n, x in other.items() if n in first} for other in self._others]]

    def state_dict(self) -> dict[str, Any]:
        """The state, for a checkpoint. The tensors are not copies.

        Returns:
            `{"average": tensors by name, "step": calls so far}`. A `PostHocEMA` adds "others", a
            list of its further averages, and an average of your own adds its "state".
        """
        first, *others = self._saved_averages()
        return {"average": first, "step": self._step, **_adapting.extra_entries(others, self._rest)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the average. If anything does not fit, nothing changes.

        Args:
            state: What `state_dict` returned. Buffers take the saved sizes. It holds no settings:
                this object's apply, or where none were given, the defaults of the state's release.
        """
        given = trees.flatten(convert(state, "torch", copy=False))
        dtype = torch.int32 if upgrades.has_first_defaults(given.get(("step",))) else torch.int64
        before = dict(vars(self))
        try:
            if dtype != self._step.dtype and self._given is not None:
                self._begin(self._step.to(dtype))
            self._require_fit(given)
        except Exception:
            vars(self).update(before)
            raise
        self._fit_buffers({path[1]: x for path, x in given.items() if path[0] == "average"})
        for path, own in trees.flatten(self.state_dict()).items():
            if path[0] in ("average", "others"):
                own.copy_(_weights.shard_like(given[path], own))
        self._rest = _adapting.restore_rest(self._rest, given, _restored)
        self._step = backend.counter(given["step",]).to(dtype, copy=True)
        self._resumed_at = int(self._step)
        self._drop_caches(_modes.reactive_modules(self._module))

    def _require_fit(self, given: dict[trees.Path, Any]) -> None:
        resizable = {name for name, slot in self._slots().items() if not slot.is_parameter}
        expected = {
            path: given.get(path, x) if path[0] != "step" and path[-1] in resizable else x
            for path, x in trees.flatten(self.state_dict()).items()
        }
        trees.require_same_shapes("state", given, "this ModelEMA", expected)


def _by_name(names: list[str], tensors: list[Tensor]) -> dict[str, Tensor]:
    return {n: x.detach() if x.requires_grad else x for n, x in zip(names, tensors, strict=True)}


def _cloned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.clone() for name, x in tensors.items()}


def _copy_by_name(targets: dict[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        if values[name] is not target:
            target.copy_(values[name])


def _restored(value: Any, like: Any) -> Any:
    if not isinstance(like, Tensor):
        return convert(torch.as_tensor(value), "numpy")
    return torch.empty_like(like).copy_(_weights.shard_like(torch.as_tensor(value), like))
