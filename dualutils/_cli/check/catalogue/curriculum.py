"""The cases for `du.curriculum`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step, as_precise_as
from dualutils._core.types import Array, Tree
from dualutils.curriculum._selection import is_held_out

_SIZE, _EPOCHS = 200, 8


def _scripted_run() -> tuple[Array, Array]:
    """A model's logits in each epoch, as it grows surer of all but the held-out samples.

    Every sample is of class 0, and every seventh label is wrong, so the labels are skewed.
    """
    indices = np.arange(_SIZE)
    wrong = indices % 7 == 0
    lead = np.where(is_held_out(indices, 0.1), 1.0, np.linspace(0.5, 4, _EPOCHS)[:, None])
    logits = np.where(wrong, 3.0, lead)[..., None] * np.eye(2)[0]
    return logits.astype(np.float32), np.int64(wrong)


def _memorise(logits: Array, labels: Array) -> Tree:
    rule = du.curriculum.DataParameters.for_run(_SIZE, batch_size=_SIZE, epochs=_EPOCHS)
    state, indices = rule.init(like=logits), np.arange(_SIZE)
    for epoch in range(_EPOCHS):
        _, state = rule.step(state, logits[epoch], labels, indices, donate=True)
    return rule.temperature(state, labels, indices) > 1


def _as_scripted(logits: Array, labels: Array) -> Array:
    """The wrong labels are left out. This owes nothing to the rule's own formulas."""
    return labels != logits[-1].argmax(-1)


def cases(data: Inputs) -> Iterator[Case]:
    curriculum = du.curriculum.DataParameters(
        num_classes=5, num_instances=8, instance_lr=0.1, class_decay=0.01, instance_init=0.5
    )
    untuned = du.curriculum.RunParameters(num_instances=8, epochs=20, held_out=0.25)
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
    yield Case("curriculum.DataParameters", _memorise, _scripted_run(), reference=_as_scripted)
    yield Step(
        "curriculum.LabelAudit",
        lambda state, *batch: audit.update(state, *batch[:3], mask=batch[3], donate=True),
        batch,
        init=audit.init,
    )
