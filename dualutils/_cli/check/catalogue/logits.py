"""The cases for `du.logits`. Where there is a kernel, they run with it and without it."""

from collections.abc import Iterator

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step
from dualutils._core.backends import backend_of
from dualutils._core.probes import probes_for
from dualutils._core.types import Array, Tree

_LONG_ROW = 9001  # Several of a kernel's tiles, and part of another.


def cases(data: Inputs) -> Iterator[Case]:
    def summarize(logits: Array, labels: Array, mask: Array) -> Tree:
        return du.logits.summarize(logits, labels, mask=mask)

    def differentiable(logits: Array, labels: Array, mask: Array) -> Tree:
        return list(summarize(logits, labels, mask))[:4]

    def loss(logits: Array, labels: Array) -> Array:
        return du.logits.cross_entropy(
            logits, labels, ignore_index=-100, label_smoothing=0.1, z_loss=0.01
        )[0]

    yield Step(
        "logits.summarize", summarize, (data.tied(64, 20), data.below(20, 64), data.mask(64))
    )
    small = data.normal(6, 5), data.below(5, 6), data.mask(6)
    yield Step("logits.summarize", differentiable, small, grad=True)
    padded = np.where(small[2], small[1], -100).reshape(2, 3)
    yield Step("logits.cross_entropy", loss, (data.normal(2, 3, 5), padded), grad=True)

    def through_a_head(layer: Array, labels: Array) -> Tree:
        head = du.logits.Linear(layer[:6], layer[6:], layer[6:, 0], softcap=3.0)
        return loss(head, labels), *differentiable(head, labels.clip(0), None)

    yield Step("logits.Linear", through_a_head, (data.normal(11, 4), padded.ravel()), grad=True)

    # Multiples of 1/8, which half precision holds exactly. The first tile is ruled out.
    long = np.round(16 * data.normal(2, 3, _LONG_ROW)) / 8
    long[0, :, :5000] = -np.inf
    labels = 5000 + data.below(_LONG_ROW - 5000, 2, 2)
    yield Case(
        "logits.summarize", lambda z, y: summarize(z[:, :-1], y, None)[:5], (long + 1000, labels)
    )

    def in_half(logits: Array, labels: Array) -> Tree:
        return summarize(du.asarray(logits, dtype="bfloat16")[:, :-1], labels, None)

    def gradient_in_half(logits: Array, labels: Array) -> Array:
        def total(z: Array) -> Array:
            return in_half(z, labels).log_prob.sum()

        return probes_for(backend_of(logits).name).gradients(total, [logits])[0][:, :-1]

    def exact_gradient(logits: Array, labels: Array) -> Array:
        odds = np.exp(logits[:, :-1])
        return (np.arange(_LONG_ROW) == labels[..., None]) - odds / odds.sum(-1, keepdims=True)

    yield Case(
        "logits.summarize",
        in_half,
        (long, labels),
        reference=lambda z, y: summarize(z[:, :-1], y, None),
    )
    yield Case(
        "logits.summarize",
        gradient_in_half,
        (long, labels),
        reference=exact_gradient,
        needs_framework=True,
        rtol=2**-7,  # One step of bfloat16.
        atol=0,
    )
