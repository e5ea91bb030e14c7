"""The tensors of a `ModelEMA`, and how they are kept in step with a model that changes."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import dualutils_torch as backend
from dualutils._core import trees, validation
from dualutils.ema._base import start_average
from dualutils.torch import _cloning, _modes, _weights
from dualutils.torch._weights import Slot
from dualutils_torch import averaging

Pairs = tuple[list[Tensor], list[Tensor]]

_CACHE_BYTES = 2**20


class Pairing(NamedTuple):
    """Each tensor of the average, once, with its source in the model."""

    names: list[str]  # Of those that are averaged.
    averages: list[list[Tensor]]  # A list for each average.
    sources: list[Tensor]
    copied: Pairs


class Plan(NamedTuple):
    """The multi-tensor calls that update the average from one model."""

    model: nn.Module
    watch: _weights.Watch
    pairing: Pairing
    averaged: list[tuple[int, Pairs]]  # Each with the index of its average.
    copied: list[Pairs]
    frozen: list[Tensor]
    reactive: list[nn.Module]  # In the average's module.
    samples: list[tuple[Tensor, torch.device, torch.dtype]]

    def still_fits(self) -> bool:
        # `to`, `half` and `requires_grad_` change parameters without replacing them.
        return (
            all(x.device == device and x.dtype == dtype for x, device, dtype in self.samples)
            and not any([x.requires_grad for x in self.frozen])  # noqa: C419
            and self.watch.unchanged()
        )


class AveragedTensors:
    """The base of `ModelEMA`. Its attributes' names are in pickles."""

    _averaged: set[str]

    # The defaults of what the first release's pickles lack.
    _frozen: frozenset[str] = frozenset()
    _others: Sequence[dict[str, Tensor]] = ()  # Further averages, of the names in `_averaged`.
    _rest: Any = None  # The rest of a user's own state.
    _refusal: str | None = None  # Why `_module` holds the tensors, but cannot run.
    _folds = False  # If `eval` changes the weights, `_module` stays in training mode.
    _shown: nn.Module | None = None  # What `module` gave, until the average changes.
    _was_shown = False

    def __init__(self, model: nn.Module, device: Any, trainable_only: bool) -> None:
        self._device = device
        self._plan: Plan | None = None
        _weights.reshard(model)
        _weights.require_values(model)
        slots = _weights.slots(model)
        parameters = {name: slot.tensor for name, slot in slots.items() if slot.is_parameter}
        if trainable_only:
            self._frozen = frozenset(n for n, x in parameters.items() if not x.requires_grad)
            if len(self._frozen) == len(parameters):
                raise ValueError("trainable_only is set, but no parameter of model requires grad")
        unique = {id(slot.tensor): (name, slot) for name, slot in slots.items()}
        self._folds = _modes.folds(model)
        with _modes.training(model) if self._folds else contextlib.nullcontext():
            starts = {
                key: slot.tensor if name in self._frozen else self._start(slot)
                for key, (name, slot) in unique.items()
            }
            self._module, self._refusal = _cloning.clone_or_skeleton(model, starts)
        if not self._folds:
            self._module.eval()
        elif self._frozen:
            self._refusal = "this model's `eval` would change the frozen weights that it shares"

    def _names_to_average(self, buffers: str) -> set[str]:
        def is_wanted(slot: Slot) -> bool:
            return buffers == "average" or (buffers == "statistics" and slot.is_statistic)

        slots = self._slots().items()
        return {
            n for n, slot in slots if slot.is_parameter or (is_wanted(slot) and slot.has_a_mean)
        }

    def _show(self) -> nn.Module:
        """The module in evaluation mode, with nothing left that it derived from older weights."""
        if self._shown is None and self._folds:
            self._shown = _cloning.clone_or_skeleton(self._module, {})[0]
            self._shown.eval()
        elif self._shown is None:
            with _modes.training(self._module):
                self._shown, self._was_shown = self._module, True
        return self._shown

    def _drop_caches(self, reactive: Sequence[nn.Module]) -> None:
        """Call it when the average has changed, since users may hold on to `module`."""
        self._shown = None
        for module in filter(_modes.holds_a_cache, reactive) if self._was_shown else ():
            with _modes.training(module):
                pass

    def _start(self, slot: Slot) -> Tensor:
        average = start_average(backend, slot.tensor.detach().to(device=self._device))
        return nn.Parameter(average, requires_grad=False) if slot.is_parameter else average

    def _slots(self) -> dict[str, Slot]:
        return {n: s for n, s in _weights.slots(self._module).items() if n not in self._frozen}

    def _plan_for(self, model: nn.Module) -> Plan:
        plan = self._plan
        if plan is not None and plan.model is model and plan.still_fits():
            return plan
        validation.require_type("model", model, nn.Module)
        _weights.reshard(model)
        theirs = _weights.slots(model)
        self._require_same_parameters(theirs)
        with torch.inference_mode(False), torch.no_grad():
            frozen = self._share_frozen(theirs)
            if self._device is None:
                self._follow_devices(theirs)
        pairing = self._pair(model)
        averaged = [
            (index, group)
            for batch in _batches(pairing)
            for index, averages in enumerate(pairing.averages)
            for group in averaging.group_pairs(averages[batch], pairing.sources[batch])
        ]
        ends = [side[end] for _, group in averaged for side in group for end in (0, -1)]
        self._plan = Plan(
            model,
            _weights.Watch(model, self._module),
            pairing,
            averaged,
            averaging.group_pairs(*pairing.copied),
            frozen,
            _modes.reactive_modules(self._module),
            [(x, x.device, x.dtype) for x in ends],
        )
        return self._plan

    def _share_frozen(self, theirs: dict[str, Slot]) -> list[Tensor]:
        """Point `module` at the model's frozen parameters, and return them."""
        for name, slot in _weights.slots(self._module).items():
            if name in self._frozen:
                live: Any = theirs[name].tensor
                slot.owner._parameters[slot.key] = live
        return [theirs[name].tensor for name in self._frozen]

    def _follow_devices(self, theirs: dict[str, Slot]) -> None:
        ours = self._slots()
        moves = {
            name: device
            for name, slot in ours.items()
            if name in theirs and (device := theirs[name].tensor.device) != slot.tensor.device
            if device.type != "meta"
        }
        if not moves:
            return
        devices = {id(ours[name].tensor): device for name, device in moves.items()}
        for other in self._others:
            devices |= {id(x): moves[name] for name, x in other.items() if name in moves}
        moved: dict[int, Tensor] = {}  # So that tied tensors stay tied.

        def move(x: Tensor) -> Tensor:
            if id(x) in devices and id(x) not in moved:
                moved[id(x)] = x.to(devices[id(x)])
            return moved.get(id(x), x)

        self._others = [{name: move(x) for name, x in other.items()} for other in self._others]
        self._rest = trees.map_leaves(
            lambda path, x: x.to(moves[path[-1]]) if path[-1] in moves else x, self._rest
        )
        for name in moves:
            slot, new = ours[name], move(ours[name].tensor)
            if slot.is_parameter and not isinstance(new, nn.Parameter):
                new = moved[id(slot.tensor)] = nn.Parameter(new, requires_grad=False)
            setattr(slot.owner, slot.key, new)

    def _require_same_parameters(self, theirs: dict[str, Slot]) -> None:
        ours = _weights.slots(self._module)
        try:
            trees.require_same_paths("model", _parameters(theirs), "the average", _parameters(ours))
        except ValueError as error:
            raise ValueError(
                f"{error}. Pruning, a parametrization or an adapter changes a model's weights: "
                "add it before the average begins, or begin a new one"
            ) from None
        for name, slot in ours.items():
            if name not in self._frozen:
                _require_fit(name, slot, theirs.get(name))

    def _pair(self, model: nn.Module) -> Pairing:
        ours, theirs = self._slots(), _weights.slots(model)
        pairing = Pairing([], [[] for _ in range(1 + len(self._others))], [], ([], []))
        seen = set()
        for name, source in theirs.items():
            if name in self._frozen:
                if source.tensor.requires_grad:
                    raise ValueError(
                        f"{name} was frozen when this average began with trainable_only=True, and "
                        "now trains. Leave that argument out, or begin a new average"
                    )
                continue
            slot = ours.get(name)
            if slot is None or slot.tensor.shape != source.tensor.shape or slot.is_read_only:
                average = self._replace_buffer(name, source)
            else:
                average = slot.tensor
            if id(average) in seen:
                continue
            seen.add(id(average))
            if name in self._averaged:
                pairing.names.append(name)
                pairing.sources.append(source.tensor)
                pairing.averages[0].append(average)
                for index, other in enumerate(self._others):
                    pairing.averages[index + 1].append(other[name])
            else:
                pairing.copied[0].append(average)
                pairing.copied[1].append(source.tensor)
        return pairing

    def _replace_buffer(self, name: str, source: Slot) -> Tensor:
        """Follow a buffer that has appeared, been resized or become read-only, as caches do."""
        owner = dict(_weights.named_modules(self._module)).get(name.removesuffix(source.key))
        if owner is None:
            raise ValueError(f"model's {name} is unexpected: the average lacks its module")
        with torch.inference_mode(False):
            new = self._start(source)
            for other in self._others if name in self._averaged else ():
                other[name] = new.clone()
        vars(owner).pop(source.key, None)
        owner.register_buffer(source.key, new, persistent=source.is_saved)
        return new

    def _fit_buffers(self, values: dict[str, Any]) -> None:
        """Make the buffers writable and as large as `values`, which are about to be copied in."""
        for name, slot in self._slots().items():
            if name in values and (slot.tensor.shape != values[name].shape or slot.is_read_only):
                blank = slot.tensor.new_zeros(values[name].shape)
                self._replace_buffer(name, Slot(slot.owner, slot.key, blank))

    def __getstate__(self) -> dict[str, Any]:
        # The plan points into the live model, which a copy or a pickle must not take along.
        return {**vars(self), "_plan": None, "_shown": None}


def _batches(pairing: Pairing) -> list[slice]:
    """On a CPU, several averages take turns on each batch of weights while it is in the cache."""
    if len(pairing.averages) == 1 or not all(x.is_cpu for x in pairing.sources):
        return [slice(None)]
    starts, size = [0], 0
    for index, source in enumerate(pairing.sources):
        size += source.numel() * source.itemsize
        if size >= _CACHE_BYTES:
            starts, size = [*starts, index + 1], 0
    return [slice(*ends) for ends in itertools.pairwise([*starts, None])]


def _require_fit(name: str, ours: Slot, theirs: Slot | None) -> None:
    average = ours.tensor
    if theirs is None:
        return
    if average.shape != theirs.tensor.shape:
        if ours.is_parameter:
            raise ValueError(
                f"model's {name} has shape {tuple(theirs.tensor.shape)}, "
                f"but its average has {tuple(average.shape)}"
            )
    elif average.is_floating_point() and average.itemsize < 4 and not ours.is_read_only:
        raise TypeError(
            f"the average of {name} was cast to {average.dtype}, too coarse to move; "
            "cast copy.deepcopy(ema.module) instead"
        )


def _parameters(slots: dict[str, Slot]) -> dict[trees.Path, Tensor]:
    return {(name,): slot.tensor for name, slot in slots.items() if slot.is_parameter}
