"""The cases for `du.tokens`."""

from collections.abc import Iterator

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step


def cases(data: Inputs) -> Iterator[Case]:
    tokens = du.tokens
    attention, indices = data.tied(8, 49), data.below(4, 2, 6)
    maps = np.round(data.normal(2, 2, 2, 3, 3))  # Equal neighbours must get no gradient.
    yield Step("tokens.take", tokens.take, (data.normal(2, 4, 3), indices), grad=True)
    yield Step("tokens.select_top", tokens.select_top, (attention, 0.5))
    yield Step("tokens.select_region", tokens.select_region, (attention, 3, 0.6))
    yield Step("tokens.fine_indices", tokens.fine_indices, (indices, 2))
    yield Step(
        "tokens.class_attention",
        lambda *layers: tokens.class_attention(layers, momentum=0.5),
        tuple(data.between(0, 1, 2, 2, 2, 4, 4)),
        grad=True,
    )
    yield Step("tokens.confident", tokens.confident, (data.tied(32, 4), 0.55))
    yield Step("tokens.smoothness_loss", tokens.smoothness_loss, (maps,), grad=True)
