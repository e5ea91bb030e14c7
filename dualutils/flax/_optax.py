"""An average of the weights, kept inside an optax optimiser's state."""

from typing import Any

import jax
import optax
from flax import nnx

from dualutils._core.types import Tree
from dualutils.ema._average import EMA, EMAState, as_settings


def track_ema(ema: float | EMA = 0.9999) -> optax.GradientTransformation:
    """Average the weights as they will be after each update. Put it last in `optax.chain`.

    >>> params = {"w": jax.numpy.zeros(())}
    >>> optimizer = optax.chain(optax.sgd(1.0), track_ema(0.75))
    >>> gradients = {"w": -jax.numpy.ones(())}
    >>> updates, opt_state = optimizer.update(gradients, optimizer.init(params), params)
    >>> float(ema_params(opt_state)["w"])
    0.25
    """
    settings = as_settings(ema)

    def update(updates: Tree, state: EMAState, params: Tree = None) -> tuple[Tree, EMAState]:
        if params is None:
            raise ValueError("track_ema needs the weights: call update(gradients, state, params)")
        # No donation: wrappers such as apply_if_finite and MultiSteps read the old state again.
        return updates, settings.update(state, optax.apply_updates(params, updates))

    return optax.GradientTransformation(settings.init, update)


def ema_params(opt_state: Any) -> Tree:
    """The average that `track_ema` keeps in an optax state, or in `nnx.Optimizer.opt_state`."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, EMAState))
    found = [node for node in nodes if isinstance(node, EMAState)]
    if len(found) != 1:
        raise ValueError(f"opt_state must hold the state of one track_ema, got {len(found)}")
    # nnx.Optimizer wraps each array in a variable of its own type.
    return jax.tree.map(
        lambda node: node.get_value() if isinstance(node, nnx.OptState) else node,
        found[0].average,
        is_leaf=lambda node: isinstance(node, nnx.OptState),
    )
