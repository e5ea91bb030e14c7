"""Copying a model so that the copy computes with other tensors, and never with the model's."""

import copy
import dis
import functools
import inspect
import types
from collections import OrderedDict
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from dualutils.torch import _weights


def clone_or_skeleton(model: nn.Module, tensors: dict[int, Tensor]) -> tuple[nn.Module, str | None]:
    """A copy that holds `tensors`, keyed by the id of the ones they replace.

    If no copy could run, this gives bare modules that only hold them, and the reason.
    """
    model = _weights.unwrap(model)
    if any(map(_weights.is_sharded, model.modules())):
        return _skeleton(model, tensors), "FSDP models cannot be copied"
    try:
        return _clone(model, tensors), None
    except Exception as error:  # Any attribute may refuse, in any way.
        return _skeleton(model, tensors), f"this model cannot be copied ({error})"


def _skeleton(model: nn.Module, tensors: dict[int, Tensor]) -> nn.Module:
    bare = nn.Module()
    for table, source in ((bare._parameters, model._parameters), (bare._buffers, model._buffers)):
        found: dict[str, Any] = {key: tensors.get(id(x)) for key, x in source.items()}
        table.update(found)
    bare._non_persistent_buffers_set = set(model._non_persistent_buffers_set)
    for name, child in model._modules.items():
        bare._modules[name] = None if child is None else _skeleton(_weights.unwrap(child), tensors)
    return bare


def _clone(model: nn.Module, tensors: dict[int, Tensor]) -> nn.Module:
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                # weight_norm and spectral_norm leave one behind, which deepcopy refuses.
                memo[id(value)] = value.detach().clone()
            elif dist.is_available() and isinstance(value, dist.ProcessGroup):
                memo[id(value)] = value  # `across=` and SyncBatchNorm hold one.
    memo.update(tensors)
    clone = copy.deepcopy(model, memo)
    copies = {id(m): memo[id(m)] for m in model.modules() if id(m) in memo}
    rebinder = _Rebinder({**copies, **tensors}, memo)
    for module in clone.modules():
        for name, value in list(vars(module).items()):
            if name not in ("_parameters", "_buffers", "_modules"):
                # A hook is given its module, so a global that it names is meant as it is.
                rebinder.attribute = None if "hook" in name else name
                vars(module)[name] = rebinder.rebind(value)
    return clone


class _Rebinder:
    """Points functions at the copy: deepcopy shares them, with the live model in their closures.

    `model.forward = torch.autocast(...)(model.forward)` is the usual case.
    """

    def __init__(self, copies: dict[int, Any], memo: dict[int, Any]) -> None:
        self.attribute: str | None = None
        self._copies, self._memo = copies, memo
        self._done: dict[int, tuple[Any, Any]] = {}

    def rebind(self, value: Any) -> Any:
        """`value` itself if it does not lead to the live model, and otherwise a copy."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if not callable(value) and type(value) not in (list, tuple, dict, OrderedDict):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # Ends a cycle, and keeps the id in use.
            self._done[id(value)] = value, self._rebuild(value)
        return self._done[id(value)][1]

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, nn.Module):  # Such as a wrapper around one of the model's layers.
            is_live = any(self._copies.get(id(x), x) is not x for x in value.parameters())
            return copy.deepcopy(value, self._memo) if is_live else value
        if isinstance(value, (list, tuple)):
            items = [self.rebind(item) for item in value]
            return value if _same(items, value) else type(value)(items)
        if isinstance(value, dict):
            items = [self.rebind(item) for item in value.values()]
            same = _same(items, value.values())
            return value if same else type(value)(zip(value, items, strict=True))
        if inspect.isfunction(value):
            return self._rebuild_function(value)
        if inspect.ismethod(value):
            parts: Any = (value.__func__, value.__self__)
            new = self.rebind(parts)
            return value if new is parts else types.MethodType(*new)
        if isinstance(value, functools.partial):
            parts = (value.func, value.args, value.keywords)
            new = self.rebind(parts)
            return value if new is parts else functools.partial(new[0], *new[1], **new[2])
        if inspect.isclass(value) or type(getattr(value, "__dict__", None)) is not dict:
            return value
        if (attributes := self.rebind(vars(value))) is vars(value):
            return value
        wrapper = copy.copy(value)
        vars(wrapper).update(attributes)
        return wrapper

    def _rebuild_function(self, function: Any) -> Any:
        if hasattr(function, "_torchdynamo_orig_callable"):
            plain = function._torchdynamo_orig_callable
            return function if self.rebind(plain) is plain else self.rebind(plain)
        cells = function.__closure__ or ()
        held = [_contents(cell) for cell in cells]
        self._refuse_what_cannot_be_rebound(function, held)
        parts = (held, function.__defaults__, function.__kwdefaults__)
        if (new := self.rebind(parts)) is parts:
            return function
        closure = [
            cell if now is before else types.CellType(now)
            for cell, before, now in zip(cells, held, new[0], strict=True)
        ]
        rebuilt = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, new[1], tuple(closure)
        )
        rebuilt.__kwdefaults__ = new[2]
        vars(rebuilt).update(self.rebind(vars(function)))
        return rebuilt

    def _refuse_what_cannot_be_rebound(self, function: Any, held: list[Any]) -> None:
        """The model may be a global variable, or the attribute of a trainer or the like."""
        if self.attribute is None:
            return
        code = function.__code__
        names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
        found = [function.__globals__.get(name) for name in names]
        # A library's own functions lead on to much code, and never to a user's model.
        reached = [
            x
            for x in found
            if not inspect.isfunction(x) or x.__globals__ is function.__globals__ or x.__closure__
        ]
        for owner in [*found, *held]:
            if not callable(owner) and not inspect.ismodule(owner):
                attributes = getattr(owner, "__dict__", {})
                reached += [attributes[name] for name in code.co_names if name in attributes]
        if any(self.rebind(x) is not x for x in reached):
            raise TypeError(f"its `{self.attribute}` is a function that runs the live model")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None


def _same(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))
