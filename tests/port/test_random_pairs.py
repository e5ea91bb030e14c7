"""Random pairs with shuffled names. The true map is known, since both are built from one plan."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import dualutils as du
from port import models
from port.models import RNGS, SEQUENCES, FlaxNet, TorchNet, flax_attention, torch_attention

# Each block's parts, and what it computes given them and the framework's functions. All parts have
# one width, so shapes give nothing away; and no two can trade places and give the same result.
BLOCKS = {
    "dense": (["dense"], lambda f, x, a: f["tanh"](a(x))),
    "twice": (["dense"], lambda f, x, a: a(f["tanh"](a(x)))),
    "norm": (["norm"], lambda f, x, a: a(x)),
    "affine": (["bare", "bare"], lambda f, x, a, b: f["tanh"](f["tanh"](x) * a + b)),
    "gated": (["dense"] * 3, lambda f, x, a, b, c: x + c(f["tanh"](a(x)) * b(x))),
    "attention": (["dense"] * 4, lambda f, x, q, k, v, o: x + o(f["attend"](q(x), k(x), v(x)))),
    "twins": (
        ["dense"] * 4,
        lambda f, x, a, b, c, d: f["differ"](
            lambda: b(f["tanh"](a(x))), lambda: d(f["tanh"](c(x)))
        ),
    ),
}
TORCH = {"tanh": torch.tanh, "attend": torch_attention, "differ": lambda a, b: a() - b()}
FLAX = {
    "tanh": jnp.tanh,
    "attend": flax_attention,
    "differ": lambda a, b: -b() + a(),  # The branches run in the other order.
}
PARTS = {
    "dense": (lambda: nn.Linear(8, 8), lambda: models.linear(8, 8)),
    "norm": (lambda: nn.LayerNorm(8, 1e-6), lambda: nnx.LayerNorm(8, **RNGS)),
    "bare": (lambda: models.parameter(8), lambda: models.param(8)),
}
FAULTS = [{"tanh": jnp.sin}, {"attend": lambda *qkv: flax_attention(*qkv, heads=4)}]


def _build(net, side, functions, plan, names):
    def forward(m, x):
        parts = (getattr(m, name) for name in names)
        for block in plan:
            kinds, function = BLOCKS[block]
            x = function(functions, x, *[next(parts) for _ in kinds])
        return x

    kinds = [kind for block in plan for kind in BLOCKS[block][0]]
    made = {name: PARTS[kind][side]() for name, kind in zip(names, kinds, strict=True)}
    return net(forward, **dict(sorted(made.items())))


def _true_map(net, theirs, ours):
    def weights(part):
        if isinstance(part, nn.Linear):
            return {"kernel": part.weight.T, "bias": part.bias}
        return {"scale": part.weight, "bias": part.bias} if isinstance(part, nn.Module) else part

    return {b: weights(getattr(net, a)) for a, b in zip(theirs, ours, strict=True)}


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_a_map_that_reports_ok_is_the_true_one(seed):
    rng = random.Random(seed)
    plan = rng.choices(list(BLOCKS), k=rng.randint(2, 5))
    count = sum(len(BLOCKS[block][0]) for block in plan)
    # Both sides use the same names, for different parts.
    theirs, ours = (rng.sample([f"part{i}" for i in range(count)], count) for _ in range(2))
    is_faulty, is_blind = seed % 3 == 1, seed % 3 == 2
    net = models.randomise(_build(TorchNet, 0, TORCH, plan, theirs))
    flax_net = _build(FlaxNet, 1, FLAX | (rng.choice(FAULTS) if is_faulty else {}), plan, ours)

    link = du.port.match(net, flax_net, SEQUENCES[:1, :1] if is_blind else SEQUENCES)
    assert link.report.ok or is_faulty or (is_blind and "attention" in plan), link.report
    if link.report.ok:
        moved = du.convert(link.to_flax(net), "torch")
        torch.testing.assert_close(moved, _true_map(net, theirs, ours), rtol=0, atol=0)
        if is_faulty:  # Then the plan has no block in which the fault could show.
            actual = models.run_flax(link.to_flax(net, flax_net), SEQUENCES)
            np.testing.assert_allclose(actual, net(torch.tensor(SEQUENCES)).detach(), atol=1e-4)
