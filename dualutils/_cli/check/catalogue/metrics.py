"""The cases for `du.metrics`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step
from dualutils._core import trees
from dualutils._core.types import Array, Tree


class _Errors(du.metrics.Summed):
    """A user's metric, with each kind of total."""

    def zeros(self) -> dict[str, Any]:
        return {"large": 0, "by_group": np.zeros(5)}

    def terms(self, errors: Array, groups: Array) -> dict[str, Any]:
        return {"large": abs(errors) > 1, "by_group": (groups, abs(errors))}

    def result(self, totals: Any) -> dict[str, Any]:
        return dict(totals)


def cases(data: Inputs) -> Iterator[Case]:
    metrics = du.metrics

    def update(metric: Any, state: Tree, mask: Array, *batch: Array) -> Tree:
        return metric.update(state, *batch, mask=mask)

    def streamed(metric: Any, mask: Array, *batch: Array) -> Tree:
        state = metric.update(metric.init(like=mask), *batch, mask=mask)
        result = metric.compute(metric.merge(state, metric.update(state, *batch, mask=mask)))
        # Per-class values are NumPy on every backend, which a case would take for a fault.
        return trees.map_leaves(lambda _, x: np.asarray(x).tolist(), result)

    logits, labels, mask = data.tied(64, 40), data.below(40, 64), data.mask(64)
    binary = data.tied(64, 2), data.below(2, 64)
    yield Step("metrics.topk", metrics.topk, (logits, 5))
    yield Step("metrics.topk", metrics.topk, (data.normal(3, 8), 3), grad=True)
    yield Step("metrics.topk_correct", metrics.topk_correct, (logits, labels, 20))
    yield Step("metrics.topk_accuracy", metrics.topk_accuracy, (logits, labels, (5, 20)))
    yield Step("metrics.real_fake_accuracy", metrics.real_fake_accuracy, binary)
    yield Step("metrics.auroc", metrics.auroc, (data.tied(64), binary[1]))
    scores, known = data.normal(64, 5), data.below(5, 64)
    scores[np.arange(64), known] += 1.5
    several = (scores + data.normal(64, 5) > 0.5).astype(np.int64)
    for area in (metrics.auroc, metrics.average_precision):
        name = f"metrics.{area.__name__}"
        yield Step(name, partial(area, average="macro"), (np.round(scores, 1), several))
    yield Case("metrics.fit_temperature", metrics.fit_temperature, (scores, known))

    classification = metrics.Classification(5, matrix=True)
    collection = metrics.Collection(
        top=metrics.TopKAccuracy(2), classes=metrics.Classification(5), fit=metrics.Calibration()
    )
    streams: list[tuple[du.metrics.Metric, tuple[Array, ...]]] = [
        (classification, (scores, known)),
        (metrics.Calibration(), (scores, known)),
        (metrics.Perplexity(), (scores, known)),
        # Integers, since float64 scores, as the reference's are, leave more counts than float32's.
        (metrics.AUROC(512), ((8 * scores[:, 0]).astype(np.int64), several[:, 0].copy())),
        (metrics.Regression(), (scores[:, 0] + scores[:, 1], scores[:, 0].copy())),
        (collection, (scores, known)),
        (_Errors(), (scores[:, 0].copy(), known)),
        (metrics.Mean(), (data.normal(64, 3),)),
        (metrics.TopKAccuracy((5, 20)), (logits, labels)),
        (metrics.RealFakeAccuracy(), binary),
    ]
    for metric, batch in streams:
        name = f"metrics.{'Summed' if isinstance(metric, _Errors) else type(metric).__name__}"
        yield Case(name, partial(streamed, metric), (mask, *batch))
        yield Step(name, partial(update, metric), (mask, *batch), init=metric.init)

    floats = scores[:, 0].copy(), several[:, 0].copy()
    yield Case("metrics.AUROC", partial(streamed, metrics.AUROC(512)), (mask, *floats))

    def weighted(state: Tree, values: Array, weights: Array) -> Tree:
        return metrics.Mean().update(state, values, weights=weights)

    yield Step("metrics.Mean", weighted, (scores, known), init=metrics.Mean().init)
