"""The cases for `du.curriculum`."""

from collections.abc import Iterator
from typing import Any

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step, as_precise_as
from dualutils._core.types import Array, Tree


def cases(data: Inputs) -> Iterator[Case]:
    curriculum = du.curriculum.DataParameters(
        num_classes=5, num_instances=8, class_decay=0.01, instance_init=0.5
    )

    def step(logits: Array, labels: Array, indices: Array, mask: Array, state: Any = None) -> Any:
        state = state or as_precise_as(logits, curriculum.init(like=logits))
        return curriculum.step(state, logits, labels, indices, mask=mask)

    def train(logits: Array, labels: Array, indices: Array, mask: Array) -> Tree:
        _, state = step(logits, labels, indices, mask)
        loss, state = step(logits, labels, indices, mask, state)
        temperature = curriculum.temperature(state, labels, indices)
        return loss, state, temperature, curriculum.hardest(state, 3)

    batch = data.normal(12, 5), data.below(5, 12), data.below(8, 12), data.mask(12)
    yield Case("curriculum.DataParameters", train, batch)
    yield Case("curriculum.DataParameters", lambda *batch: step(*batch)[0], batch, grad=True)
    yield Step(
        "curriculum.DataParameters",
        lambda state, *batch: curriculum.step(state, *batch[:3], mask=batch[3], donate=True),
        batch,
        init=curriculum.init,
    )
