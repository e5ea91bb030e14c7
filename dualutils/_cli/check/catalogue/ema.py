"""The cases for `du.ema`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step
from dualutils._core.types import Tree


def cases(data: Inputs) -> Iterator[Case]:
    weights = [{"weight": data.normal(4, 5), "steps": data.below(9, 2)} for _ in range(2)]

    def average(ema: Any, state: Tree, start: Tree, params: Tree) -> Tree:
        return ema.update(ema.update(state, start), params, donate=True).average

    for ema in (
        du.ema.EMA(0.9),
        du.ema.EMA(0.9, warmup=True, every=2),
        du.ema.PowerEMA(),
        du.ema.SWA(),
        du.ema.PostHocEMA(),
    ):
        name = f"ema.{type(ema).__name__}"
        step, is_constant = partial(average, ema), ema == du.ema.EMA(0.9)
        yield Step(name, step, tuple(weights), init=ema.init, capturable=is_constant)
