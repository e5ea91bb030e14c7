"""The kinds of thing that a run saves, and how each is put back."""

import random
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from dualutils._core import trees
from dualutils._core.backends import is_array, load_hooks
from dualutils._core.storage import owner_of
from dualutils._core.types import Tree

Reader: TypeAlias = Callable[[Tree], Tree]
"""Loads one part of a checkpoint, with the given `like`."""

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Objects(Protocol):
    """The torch backend's `objects` module."""

    def kind_of(self, value: Any) -> str | None:
        """A "model", a "module" with no weights, an "optimizer", "schedule" or "generator"."""

    def unwrap(self, model: Any) -> Any: ...

    def pattern(self, model: Any) -> Tree:
        """A `like` for its state dict, which puts only shards on a device."""

    def sample(self, model: Any) -> list[Any]:
        """A few elements of each parameter that is not sharded."""

    def outline(self, optimizer: Any, owners: Mapping[str, Any]) -> dict[str, Any]:
        """Its "rule", and in "groups" each parameter's part, name, shape and `requires_grad`.

        `owners` are modules, or dicts of tensors, by the names of their parts.
        """

    def shard_moments(self, optimizer: Any, state: Tree) -> None:
        """Cut the whole moments in `state` as their parameters are cut."""

    def gradients(self, optimizer: Any) -> list[Any]:
        """Each parameter's gradient or None; in a job, the mean over all processes."""

    def set_gradients(self, optimizer: Any, values: list[Any]) -> None: ...

    def stand_in(self, outline: Mapping[str, Any], state: Tree) -> tuple[Any, Any]:
        """A model with those parameters but no values, and its optimiser in that state."""

    def watch(self, optimizer: Any, stepped: Callable[..., None]) -> Callable[[], None]:
        """Call `stepped` after each of its steps, until the result is called."""

    def advance(self, schedule: Any, steps: int) -> None: ...


def objects() -> Objects:
    hooks: Objects = load_hooks("torch", "objects")
    return hooks


class Part:
    """A tree, which the loop replaces at each step. The subclasses are restored in place."""

    kind = "tree"
    is_shared = False
    """Whether the main process's state is right for all, as long as their weights are alike."""
    may_refuse = False
    """Whether only `write` can tell that a state does not fit."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def may_hold_place(self) -> bool:
        """Whether a script could learn its place in the data from it, without asking the run."""
        return self.kind in ("object", "generator") or type(self.value) in (dict, list)

    def state(self) -> Tree:
        return self.value

    def read(self, reader: Reader) -> Tree:
        """The saved state, checked as far as can be. Nothing changes."""
        return reader(_without_histories(self.state()))

    def write(self, state: Tree) -> None:
        own = trees.flatten(self.value)

        def keep_parameter(path: trees.Path, x: Any) -> Any:
            if not getattr(own.get(path), "requires_grad", False):
                return x
            own[path].detach().copy_(x)  # An optimiser holds this very tensor.
            return own[path]

        restored = trees.map_leaves(keep_parameter, state)
        if type(self.value) is list:
            self.value[:] = restored
        elif type(self.value) is dict:
            self.value.update(restored)
        else:
            self.value = restored


def _without_histories(tree: Tree) -> Tree:
    """What is empty, or a list of plain values, may have grown, and so has no pattern to give."""
    if type(tree) is dict and tree:
        return {key: _without_histories(child) for key, child in tree.items()}
    may_grow = type(tree) in (dict, list) and all(isinstance(x, (int, float, str)) for x in tree)
    return None if may_grow else tree


class Stateful(Part):
    may_refuse = True

    def __init__(self, value: Any, kind: str) -> None:
        self.value, self.kind, self.is_shared = value, kind, kind in ("average", "model")

    def state(self) -> Tree:
        return self.value.state_dict()

    def read(self, reader: Reader) -> Tree:
        own = self.state()
        try:
            return reader(own)
        except ValueError:  # Its state may grow, and only the object knows how.
            saved = reader(None)
        for key in own.keys() - saved if type(own) is type(saved) is dict else ():
            if not str(key).startswith("_"):
                raise ValueError(f"the checkpoint lacks its {key!r}")
        return saved

    def write(self, state: Tree) -> None:
        self.value.load_state_dict(state)


class TorchModule(Stateful):
    may_refuse = False

    def read(self, reader: Reader) -> Tree:
        return reader(objects().pattern(self.value))


class TorchOptimizer(Stateful):
    may_refuse = False

    def __init__(self, value: Any) -> None:
        self.value, self.kind, self.is_shared = value, "optimizer", True

    def read(self, reader: Reader) -> Tree:
        objects().shard_moments(self.value, state := reader(None))
        return state


class Nnx(Part):
    def __init__(self, value: Any, nnx: Any) -> None:
        self.value, self.nnx = value, nnx
        self.kind = "generator" if isinstance(value, (nnx.Rngs, nnx.RngStream)) else "nnx"

    def state(self) -> Tree:
        # What `sow` leaves is absent from a fresh model.
        return self.nnx.state(self.value, self.nnx.Not(self.nnx.Intermediate))

    def write(self, state: Tree) -> None:
        self.nnx.update(self.value, state)


class Generator(Part):
    kind = "generator"

    def state(self) -> Tree:
        if isinstance(self.value, np.random.Generator):
            return self.value.bit_generator.state
        is_python = isinstance(self.value, random.Random)
        return self.value.getstate() if is_python else self.value.get_state()

    def write(self, state: Tree) -> None:
        if isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = state
        elif isinstance(self.value, random.Random):
            self.value.setstate(state)
        else:
            self.value.set_state(state)


def as_part(name: str, value: Any) -> Part:
    kind = objects().kind_of(value) if sys.modules.get("torch") else None
    if kind in ("model", "module"):
        return TorchModule(objects().unwrap(value), kind)
    if kind == "optimizer":
        return TorchOptimizer(value)
    if kind == "generator" or isinstance(value, _GENERATORS):
        return Generator(value)
    # Its class is asked, as an `Rngs` has an attribute of every name.
    if _is_nnx(value) and not hasattr(type(value), "load_state_dict"):
        return Nnx(value, sys.modules["flax.nnx"])
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(value, kind or ("average" if hasattr(value, "applied") else "object"))
    inner = trees.open_node(value) or ((), (), None)
    for key, child in zip(inner[0], inner[1], strict=True):
        if _is_nnx(child) or hasattr(child, "load_state_dict"):
            raise TypeError(
                f"parts[{name!r}][{key!r}] is a {type(child).__name__}; make it a part of its own"
            )
    return Part(value)


def _is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object)


def watch_for_change(parts: Mapping[str, Part]) -> Callable[[], bool]:
    """A test that fails only if all parts are trees of JAX arrays, and still hold the same ones."""

    def leaves() -> list[Any]:
        return list(trees.flatten([part.value for part in parts.values()]).values())

    are_trees = all(part.kind == "tree" for part in parts.values())
    if not are_trees or {owner_of(x) for x in leaves() if is_array(x)} != {"jax"}:
        return lambda: True
    first = [weakref.ref(x) if is_array(x) else lambda x=x: x for x in leaves()]
    return lambda: [id(get()) for get in first] != list(map(id, leaves()))


def outline_optimizers(parts: Mapping[str, Part]) -> dict[str, Any]:
    optimizers = {name: part.value for name, part in parts.items() if part.kind == "optimizer"}
    owners = {
        name: part.value
        if part.kind == "model"
        else {".".join(map(str, path)): x for path, x in trees.flatten(part.value).items()}
        for name, part in parts.items()
        if optimizers and part.kind in ("model", "tree")
    }
    return {name: objects().outline(value, owners) for name, value in optimizers.items()}
