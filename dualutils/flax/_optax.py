"""An average of the weights, kept inside an optax optimiser's state."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from dualutils._core.types import Tree
from dualutils.ema import Average
from dualutils.ema._adapting import as_settings, is_scheduled
from dualutils.flax._versions import OptState, get_value, is_variable

_CHAINS = (
    optax.chain(optax.identity()).update.__code__,
    optax.named_chain(("only", optax.identity())).update.__code__,
)


def track_ema(ema: float | Average | None = None) -> optax.GradientTransformation:
    """Average the weights as they will be after each update. Put it last in `optax.chain`.

    After `optax.MultiSteps` or `optax.apply_every`, it moves only when they let a step through.

    Args:
        ema: An average, or the decay of an `EMA`. By default `du.ema.PowerEMA()`.

    Returns:
        A transformation that leaves the updates as they are, and needs `params`.

    >>> params = {"w": jax.numpy.zeros(())}
    >>> optimizer = optax.chain(optax.sgd(1.0), track_ema(0.75))
    >>> gradients = {"w": -jax.numpy.ones(())}
    >>> updates, opt_state = optimizer.update(gradients, optimizer.init(params), params)
    >>> float(ema_params(opt_state)["w"])
    0.25
    """
    settings = as_settings(ema)

    def init(params: Tree) -> Any:
        state = settings.init(params)
        return (
            state._replace(step=state.step.astype(jnp.uint32)) if is_scheduled(settings) else state
        )

    def move(state: Any, params: Tree) -> Any:
        # No donation: wrappers such as apply_if_finite and MultiSteps read the old state again.
        if not is_scheduled(settings):
            return settings.update(state, params)
        own = as_settings(ema, state.step)
        weights, step = own.update(own._state_type()(*state), params)
        return type(state)(weights, step.astype(state.step.dtype))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        if params is None:
            raise ValueError("track_ema needs the weights: call update(gradients, state, params)")
        stepped = _earlier_steps()
        moved = move(state, optax.apply_updates(params, updates))
        for due in stepped:
            moved = jax.tree.map(lambda x, old, due=due: jnp.where(due, x, old), moved, state)
        return updates, moved

    return optax.GradientTransformation(init, update)


def _earlier_steps() -> list[Any]:
    """For each accumulator before the caller in its chains, whether that let a step through.

    optax tells a transformation nothing of its neighbours, so this reads the chains' frames.
    """
    stepped, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code in _CHAINS:
            old, new = [_members(frame.f_locals, name) for name in ("state", "new_state")]
            if any(not _is_state(x) for x in old[len(new) + 1 :]):
                raise ValueError(
                    "track_ema must come last in optax.chain: it adds the updates to the weights, "
                    "and here a later transformation still changes them"
                )
            pairs = [jax.tree.leaves(x, is_leaf=_accumulates) for x in (old[: len(new)], new)]
            for before, after in zip(*[filter(_accumulates, x) for x in pairs], strict=True):
                is_multi = isinstance(after, optax.MultiStepsState)
                stepped.append(
                    after.gradient_step != before.gradient_step if is_multi else after.count == 0
                )
    return stepped


def _members(chain: Mapping[str, Any], variable: str) -> list[Any]:
    """The states in one of a chain's variables, in the order in which the chain runs."""
    if not isinstance(states := chain[variable], Mapping):
        return list(states)
    # Older releases of optax keep them in a plain dict, whose keys JAX sorts.
    return [states[name] for name, _ in chain["transforms"] if name in states]


def _accumulates(state: Any) -> bool:
    return isinstance(state, (optax.MultiStepsState, optax.ApplyEvery))


def ema_params(opt_state: Any) -> Tree:
    """The averaged weights that `track_ema` keeps.

    Args:
        opt_state: An optax state, or `nnx.Optimizer.opt_state`, with one `track_ema` in it.
    """
    return ema_state(opt_state).average


def ema_state(opt_state: Any) -> Any:
    """The whole state of the average that `track_ema` keeps, as `PostHocEMA.snapshot` takes it.

    Args:
        opt_state: An optax state, or `nnx.Optimizer.opt_state`, with one `track_ema` in it.
    """
    found = [node for node in jax.tree.leaves(opt_state, is_leaf=_is_state) if _is_state(node)]
    if len(found) != 1:
        raise ValueError(f"opt_state must hold the state of one track_ema, got {len(found)}")
    # nnx.Optimizer wraps each array in a variable of its own type.
    return jax.tree.map(
        lambda node: get_value(node) if isinstance(node, OptState) else node,
        found[0],
        is_leaf=lambda node: isinstance(node, OptState),
    )


def _is_state(node: Any) -> bool:
    # By its field, not its class: the average may be a user's own.
    is_weights = isinstance(node, (Mapping, nnx.Module)) or is_variable(node)
    return not is_weights and hasattr(node, "average")
