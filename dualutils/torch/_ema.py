"""An exponential moving average of a torch model."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import dualutils_torch as backend
from dualutils._core import trees, validation
from dualutils._core.arrays import convert
from dualutils.ema._average import EMA, as_settings, schedule, start_average
from dualutils.torch import _weights
from dualutils_torch import averaging

_Pairs = tuple[list[Tensor], list[Tensor]]


class _Plan(NamedTuple):
    """The multi-tensor calls that update the average from one model."""

    model: nn.Module
    watch: _weights.Watch
    averaged: list[_Pairs]
    copied: list[_Pairs]


class ModelEMA:
    """Keeps a float32 average of a model's weights. Call `update` after each optimiser step.

    `ema` is a decay or an `EMA`. Buffers are copied, or with `buffers="average"` averaged if they
    are finite floats. `device` keeps the average elsewhere, such as on the CPU.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> ema = ModelEMA(model, 0.75)
    >>> _ = nn.init.ones_(model.weight)
    >>> ema.update(model)
    >>> ema.module.weight.item()
    0.25
    """

    def __init__(
        self,
        model: nn.Module,
        ema: float | EMA = 0.9999,
        *,
        buffers: Literal["copy", "average"] = "copy",
        device: torch.device | str | None = None,
    ) -> None:
        validation.require_type("model", model, nn.Module)
        self._settings = as_settings(ema)
        average_buffers = validation.choice("buffers", buffers, ("copy", "average")) == "average"
        self._device = device
        self._step = backend.counter(0)
        self._plan: _Plan | None = None
        self._is_applied = False

        _weights.reshard(model)
        slots = _weights.slots(model)
        for name, slot in slots.items():
            if nn.parameter.is_lazy(slot.tensor) or slot.tensor.is_meta:
                raise ValueError(f"model's {name} has no values yet; initialise the model first")
        # A mask of -inf has no average: inf - inf is NaN.
        self._averaged = {
            name
            for name, slot in slots.items()
            if slot.is_parameter or (average_buffers and slot.tensor.isfinite().all())
        }
        starts = {id(slot.tensor): self._start(slot) for slot in slots.values()}
        self._is_sharded = any(map(_weights.is_sharded, model.modules()))
        clone = _skeleton if self._is_sharded else _clone
        self._module = clone(_weights.unwrap(model), starts).eval()

    def _start(self, slot: _weights.Slot) -> Tensor:
        average = start_average(backend, slot.tensor.detach().to(device=self._device))
        return nn.Parameter(average, requires_grad=False) if slot.is_parameter else average

    @property
    def module(self) -> nn.Module:
        """A copy of the model, in evaluation mode, that always holds the average."""
        if self._is_sharded:
            raise TypeError("FSDP models cannot be copied; evaluate in `with ema.applied(model):`")
        return self._module

    def update(self, model: nn.Module) -> None:
        """Move the average toward `model`, which may be wrapped in DDP or `torch.compile`."""
        if self._is_applied:
            raise RuntimeError("update was called inside applied(), where the model is the average")
        weight, due, step = schedule(backend, self._settings, self._step)
        with torch.no_grad():
            if torch.compiler.is_compiling():
                averaged, copied = self._pair(model)
                backend.blend(*averaged, weight, due, True)
                backend.blend(*copied, None, due, True)
            elif due is None or due:
                plan = self._plan_for(model)
                for group in plan.averaged:
                    averaging.blend_group(*group, float(weight))
                for group in plan.copied:
                    averaging.blend_group(*group, None)
        self._step = step

    def _plan_for(self, model: nn.Module) -> _Plan:
        plan = self._plan
        if plan is None or plan.model is not model or not _still_fits(plan):
            _weights.reshard(model)
            averaged, copied = (averaging.group_pairs(*pairs) for pairs in self._pair(model))
            plan = self._plan = _Plan(model, _weights.Watch(model, self._module), averaged, copied)
        return plan

    def _pair(self, model: nn.Module) -> tuple[_Pairs, _Pairs]:
        """The tensors to average and those to copy, each with its source, and each once."""
        averaged: _Pairs = ([], [])
        copied: _Pairs = ([], [])
        seen = set()
        for name, average, source in self._match(model):
            if id(average) not in seen:
                seen.add(id(average))
                pairs = averaged if name in self._averaged else copied
                pairs[0].append(average)
                pairs[1].append(source.tensor)
        return averaged, copied

    def _match(self, model: nn.Module) -> list[tuple[str, Tensor, _weights.Slot]]:
        validation.require_type("model", model, nn.Module)
        ours, theirs = _weights.slots(self._module), _weights.slots(model)
        trees.require_same_paths("model", _parameters(theirs), "the average", _parameters(ours))
        matches = []
        for name, source in theirs.items():
            average = ours[name].tensor if name in ours else None
            if average is None or average.shape != source.tensor.shape or _is_fixed(ours[name]):
                average = self._replace_buffer(name, source, average)
            elif _is_coarse(average):
                raise TypeError(
                    f"the average of {name} was cast to {average.dtype}, too coarse to move; "
                    "cast copy.deepcopy(ema.module) instead"
                )
            matches.append((name, average, source))
        return matches

    def _replace_buffer(self, name: str, source: _weights.Slot, old: Tensor | None) -> Tensor:
        """Follow a buffer that has appeared, been resized or become read-only, as caches do."""
        if old is not None and source.is_parameter:
            raise ValueError(
                f"model's {name} has shape {tuple(source.tensor.shape)}, "
                f"but its average has {tuple(old.shape)}"
            )
        owner = dict(_weights.named_modules(self._module)).get(name.removesuffix(source.key))
        if owner is None:
            raise ValueError(f"model's {name} is unexpected: the average lacks its module")
        with torch.inference_mode(False):
            new = self._start(source)
        vars(owner).pop(source.key, None)
        owner.register_buffer(source.key, new, persistent=source.is_saved)
        return new

    @contextlib.contextmanager
    def applied(self, model: nn.Module) -> Iterator[nn.Module]:
        """Put the average into `model` for a `with` block, then restore its weights exactly."""
        _weights.reshard(model)
        matches = self._match(model)
        originals = {
            id(slot.tensor): slot.tensor if _is_fixed(slot) else backend.copy(slot.tensor)
            for _, _, slot in matches
        }
        was_applied, self._is_applied = self._is_applied, True
        try:
            _write([(slot, average) for _, average, slot in matches])
            yield model
        finally:
            _weights.reshard(model)
            _write([(slot, originals[id(slot.tensor)]) for _, _, slot in matches])
            self._is_applied = was_applied

    def state_dict(self) -> dict[str, Any]:
        """`{"average": tensors by name, "step": calls so far}`. The tensors are not copies."""
        slots = _weights.slots(self._module)
        average = {name: slot.tensor.detach() for name, slot in slots.items() if slot.is_saved}
        return {"average": average, "step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. If anything does not fit, nothing changes."""
        own = trees.flatten(self.state_dict())
        given = trees.flatten(convert(state, "torch", copy=False))
        trees.require_same_shapes("state", given, "this ModelEMA", own)
        self._step = backend.counter(given.pop(("step",))).clone()
        for path, value in given.items():
            own[path].copy_(value)

    def __getstate__(self) -> dict[str, Any]:
        # The plan points into the live model, which a copy or a pickle must not take along.
        return {**vars(self), "_plan": None}


def _still_fits(plan: _Plan) -> bool:
    # `half()` casts parameters without replacing them; `_match` reports that.
    cast = any(_is_coarse(averages[0]) for averages, _ in plan.averaged)
    return not cast and plan.watch.unchanged()


def _is_coarse(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize < 4


def _is_fixed(slot: _weights.Slot) -> bool:
    """Whether a buffer cannot be written to: it is expanded, or was made in inference mode."""
    x = slot.tensor
    if slot.is_parameter or torch.compiler.is_compiling() or x.layout != torch.strided:
        return False
    return x.is_inference() or any(n > 1 and not x.stride(i) for i, n in enumerate(x.shape))


def _parameters(slots: dict[str, _weights.Slot]) -> dict[trees.Path, Tensor]:
    return {(name,): slot.tensor for name, slot in slots.items() if slot.is_parameter}


@torch.no_grad()
def _write(values: list[tuple[_weights.Slot, Tensor]]) -> None:
    for slot, value in values:
        tensor = slot.tensor
        if not _is_fixed(slot):
            tensor.copy_(value)
        elif value is not tensor:
            tensor = value.to(tensor, copy=True)
        if not slot.is_parameter:
            slot.owner._buffers[slot.key] = tensor  # A forward pass may have replaced it.
    torch.clear_autocast_cache()


def _clone(model: nn.Module, tensors: dict[int, Tensor]) -> nn.Module:
    """A deep copy that holds `tensors`, keyed by the id of the ones they replace."""
    # weight_norm and spectral_norm leave a derived tensor behind, which deepcopy refuses.
    derived = {
        id(value): backend.copy(value)
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    # Process groups, which `across=` and SyncBatchNorm hold, can only be shared.
    groups = {
        id(value): value
        for module in model.modules()
        for value in vars(module).values()
        if dist.is_available() and isinstance(value, dist.ProcessGroup)
    }
    memo: dict[int, Any] = {**derived, **groups, **tensors}
    clone = copy.deepcopy(model, memo)
    # After `model.forward = torch.compile(model.forward)`, the copy would run the live weights.
    for module in clone.modules():
        for name, value in list(vars(module).items()):
            method = inspect.unwrap(value) if _is_compiled(value) else None
            if inspect.ismethod(method) and id(method.__self__) in memo:
                vars(module)[name] = copy.deepcopy(method, memo)
    return clone


def _is_compiled(value: Any) -> bool:
    return inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable")


def _skeleton(model: nn.Module, tensors: dict[int, Tensor]) -> nn.Module:
    """Bare modules with the names of `model`, holding `tensors`."""
    bare = nn.Module()
    for table, source in ((bare._parameters, model._parameters), (bare._buffers, model._buffers)):
        found: dict[str, Any] = {key: tensors.get(id(x)) for key, x in source.items()}
        table.update(found)
    bare._non_persistent_buffers_set = set(model._non_persistent_buffers_set)
    for name, child in model._modules.items():
        bare._modules[name] = None if child is None else _skeleton(_weights.unwrap(child), tensors)
    return bare
