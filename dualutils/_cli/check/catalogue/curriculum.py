"""The cases for `du.curriculum`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step, as_precise_as
from dualutils._core.types import Array, Tree


def cases(data: Inputs) -> Iterator[Case]:
    curriculum = du.curriculum.DataParameters(
        num_classes=5, num_instances=8, class_decay=0.01, instance_init=0.5
    )
    untuned = du.curriculum.DataParameters.for_run(8, batch_size=4, epochs=20)
    audit = du.curriculum.LabelAudit(8)

    def step(logits: Array, labels: Array, indices: Array, mask: Array, state: Any = None) -> Any:
        state = state or as_precise_as(logits, curriculum.init(like=logits))
        return curriculum.step(state, logits, labels, indices, mask=mask)

    def train(logits: Array, labels: Array, indices: Array, mask: Array) -> Tree:
        _, state = step(logits, labels, indices, mask)
        loss, state = step(logits, labels, indices, mask, state)
        temperature = curriculum.temperature(state, labels, indices)
        return loss, state, temperature, curriculum.hardest(state, 2)

    batch = data.normal(12, 5), data.below(5, 12), data.below(8, 12), data.mask(12)
    yield Case("curriculum.DataParameters", train, batch)
    yield Case("curriculum.DataParameters", lambda *batch: step(*batch)[0], batch, grad=True)
    yield Step(
        "curriculum.DataParameters",
        lambda state, *batch: curriculum.step(state, *batch[:3], mask=batch[3], donate=True),
        batch,
        init=curriculum.init,
    )
    sequences = data.normal(4, 3, 5), np.where(data.mask(12), batch[1], -100).reshape(4, 3)
    yield Step(
        "curriculum.DataParameters",
        lambda state, *batch: untuned.step(state, *batch, ignore_index=-100, donate=True),
        (*sequences, data.below(8, 4)),
        init=untuned.init,
    )
    yield Step(
        "curriculum.DataParameters",
        lambda state, *batch: untuned.step(state, *batch, label_smoothing=0.1, donate=True),
        (batch[0], data.between(0, 0.4, 12, 5), batch[2]),
        init=untuned.init,
    )
    yield Step(
        "curriculum.LabelAudit",
        lambda state, *batch: audit.update(state, *batch[:3], mask=batch[3], donate=True),
        batch,
        init=audit.init,
    )
