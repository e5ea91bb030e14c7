"""The base of NNX modules that own one of the library's NamedTuple states."""

from typing import Any, Generic, TypeVar

import jax.numpy as jnp
from flax import nnx

from dualutils._core.types import Across
from dualutils.flax._versions import get_value, set_value

_State = TypeVar("_State", bound=tuple[Any, ...])


class UtilityState(nnx.Variable[Any]):
    """Not a `Param`, so gradients, optimisers and casts of the weights leave it alone."""


class StatefulModule(nnx.Module, Generic[_State]):
    """Holds a flat state as variables, so that it is traced, saved and loaded with the model."""

    def __init__(self, state: _State, across: Across) -> None:
        self.across = across
        # NNX's train() and eval() set the attribute of this name on every module.
        self.deterministic = False
        self._hold(state)

    def _hold(self, state: _State) -> None:
        state_type: Any = type(state)
        self._state_type = state_type
        self._dtypes = tuple(None if x is None else x.dtype.name for x in state)
        for name, value in zip(self._state_type._fields, state, strict=True):
            setattr(self, name, None if value is None else UtilityState(jnp.asarray(value)))

    @property
    def state(self) -> _State:
        """The current state. A later eager update donates its arrays."""
        fields = zip(self._state_type._fields, self._dtypes, strict=True)
        state: _State = self._state_type(
            *[
                dtype and jnp.asarray(get_value(getattr(self, name)), dtype)
                for name, dtype in fields
            ]
        )
        return state

    def _store(self, state: _State) -> None:
        for name, value in zip(self._state_type._fields, state, strict=True):
            if value is not None:
                set_value(getattr(self, name), value)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch to evaluation, with `deterministic` true, or to training."""
        if deterministic is not None:
            self.deterministic = deterministic
