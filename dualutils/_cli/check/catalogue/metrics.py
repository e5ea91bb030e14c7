"""The cases for `du.metrics`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step
from dualutils._core.types import Array, Tree


def cases(data: Inputs) -> Iterator[Case]:
    metrics = du.metrics

    def update(metric: Any, state: Tree, mask: Array, *batch: Array) -> Tree:
        return metric.update(state, *batch, mask=mask)

    def streamed(metric: Any, mask: Array, *batch: Array) -> Tree:
        state = metric.update(metric.init(like=mask), *batch, mask=mask)
        return metric.compute(metric.merge(state, metric.update(state, *batch, mask=mask)))

    logits, labels, mask = data.tied(64, 40), data.below(40, 64), data.mask(64)
    binary = data.tied(64, 2), data.below(2, 64)
    yield Step("metrics.topk", metrics.topk, (logits, 5))
    yield Step("metrics.topk", metrics.topk, (data.normal(3, 8), 3), grad=True)
    yield Step("metrics.topk_correct", metrics.topk_correct, (logits, labels, 20))
    yield Step("metrics.topk_accuracy", metrics.topk_accuracy, (logits, labels, (5, 20)))
    yield Step("metrics.real_fake_accuracy", metrics.real_fake_accuracy, binary)
    yield Step("metrics.auroc", metrics.auroc, (data.tied(64), binary[1]))
    for metric, batch in [
        (metrics.Mean(), (data.normal(64, 3),)),
        (metrics.TopKAccuracy((5, 20)), (logits, labels)),
        (metrics.RealFakeAccuracy(), binary),
    ]:
        name = f"metrics.{type(metric).__name__}"
        yield Case(name, partial(streamed, metric), (mask, *batch))
        yield Step(name, partial(update, metric), (mask, *batch), init=metric.init)
