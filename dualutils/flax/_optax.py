"""An average of the weights, kept inside an optax optimiser's state."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from flax import nnx

from dualutils._core.types import Tree
from dualutils.ema import Average
from dualutils.ema._adapting import as_settings
from dualutils.flax._versions import OptState, get_value, is_variable


def track_ema(ema: float | Average = 0.9999) -> optax.GradientTransformation:
    """Average the weights as they will be after each update. Put it last in `optax.chain`.

    Args:
        ema: A decay, or an average such as `du.ema.PowerEMA()`.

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

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        if params is None:
            raise ValueError("track_ema needs the weights: call update(gradients, state, params)")
        # No donation: wrappers such as apply_if_finite and MultiSteps read the old state again.
        return updates, settings.update(state, optax.apply_updates(params, updates))

    return optax.GradientTransformation(settings.init, update)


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
