"""The metrics take a linear head in one pass, and never hold its logits."""

import jax
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import dualutils_numpy.head
from dualutils import metrics
from dualutils.logits import Linear
from metrics.cases import assert_scores, evaluate
from support.memory import jax_peak, torch_peak

ROWS, WIDTH, CLASSES = 1024, 4, 1024
LOGITS_BYTES = 4 * ROWS * CLASSES
_rng = np.random.default_rng(0)
# In quarters, so that the logits are exact however they are added up.
HIDDEN, WEIGHT = (np.float32(_rng.integers(-8, 8, (n, WIDTH)) / 4) for n in (ROWS, CLASSES))
LABELS = np.where(_rng.random(ROWS) < 0.8, (HIDDEN @ WEIGHT.T).argmax(-1) // 2 * 2, -100)
ALL = metrics.Collection(
    top=metrics.TopKAccuracy(),
    classes=metrics.Classification(CLASSES),
    calibration=metrics.Calibration(),
    language=metrics.Perplexity(),
    fakes=metrics.RealFakeAccuracy(),
    ignore_index=-100,
)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(dualutils_numpy.head, "_CPU_ROWS", 32)
    monkeypatch.setattr(dualutils_numpy.head, "_FEWEST_LOGITS", 1)


def test_on_torch():
    head = Linear(torch.tensor(HIDDEN, requires_grad=True), torch.tensor(WEIGHT))
    labels = torch.tensor(LABELS)
    with FlopCounterMode(display=False) as counter:
        found = evaluate(ALL, head, labels)
    assert counter.get_total_flops() == 2 * ROWS * WIDTH * CLASSES
    assert_scores(found, evaluate(ALL, HIDDEN @ WEIGHT.T, LABELS))

    def every_call():
        ALL.update(ALL.init(), head, labels)
        for call in (metrics.topk_accuracy, metrics.topk_correct, metrics.real_fake_accuracy):
            call(head, labels, ignore_index=-100)
            call(head, labels.clamp(0))

    assert torch_peak(every_call) < LOGITS_BYTES / 4


@pytest.mark.slow
def test_on_jax():
    update, arguments = jax.jit(ALL.update), (ALL.init(), Linear(HIDDEN, WEIGHT), LABELS)
    assert update.lower(*arguments).as_text().count("stablehlo.dot_general") == 1
    assert jax_peak(update, *arguments) < LOGITS_BYTES / 4
    assert_scores(ALL.compute(update(*arguments)), evaluate(ALL, HIDDEN @ WEIGHT.T, LABELS))
