"""A summary goes wherever logits go, or is refused by name."""

import jax
import numpy as np
import pytest
import torch

import dualutils as du
import dualutils.flax
import dualutils.torch
from dualutils import metrics
from dualutils.curriculum import DataParameters, LabelAudit
from dualutils.logits import summarize
from support.gpu import costs
from support.memory import jax_peak, torch_peak
from support.runner import assert_close

_rng = np.random.default_rng(0)
LOGITS = np.float32(_rng.normal(0, 2, (4, 5, 6)))
LABELS = np.where(_rng.random((4, 5)) < 0.8, _rng.integers(0, 6, (4, 5)), -100)
INDICES = np.array([5, 0, 2, 7])
RULE, AUDIT = (
    du.curriculum.RunParameters(num_instances=8, batch_size=8, epochs=20, held_out=0.2),
    LabelAudit(8),
)
TOP, FAKES = metrics.TopKAccuracy((1, 3)), metrics.RealFakeAccuracy()


def collection(classes):
    return metrics.Collection(t=TOP, c=metrics.Classification(classes), f=metrics.Calibration())


ALL = collection(6)


def starts():
    tables = RULE.init()
    tables.samples[2] = -1e30, 1, 0  # Left out.
    return tables, AUDIT.init(), ALL.init(), TOP.init(), FAKES.init()


def read_everything(logits, labels, indices, states, **options):
    return (
        RULE.step(states[0], logits, labels, indices, label_smoothing=0.1, **options),
        AUDIT.update(states[1], logits, labels, indices, **options),
        ALL.update(states[2], logits, labels, **options),
        TOP.update(states[3], logits, labels, **options),
        FAKES.update(states[4], logits, labels, **options),
        metrics.topk_accuracy(logits, labels, (1, 2), **options),
        metrics.topk_correct(logits, labels, 2, **options),
        metrics.real_fake_accuracy(logits, labels, **options),
    )


def through_a_summary(logits, labels, *others, **options):
    return read_everything(summarize(logits, labels, ignore_index=-100), labels, *others, **options)


def test_a_summary_gives_what_its_logits_give(run):
    expected = read_everything(LOGITS, LABELS, INDICES, starts(), ignore_index=-100)
    batch = *map(run.array, (LOGITS, LABELS, INDICES)), du.convert(starts(), run.backend)
    assert_close(run(through_a_summary, *batch), expected)


def test_a_reader_may_mask_more(eager):
    options = {"mask": [True, True, False, True], "ignore_index": -100}
    batch = eager.array(LOGITS), LABELS, INDICES, starts()
    assert_close(through_a_summary(*batch, **options), read_everything(*batch, **options))


def test_the_kernels_give_what_the_reference_gives(kernel):
    paper = DataParameters(num_classes=6, num_instances=8, instance_lr=0.1, instance_init=0.7)

    def results(z):
        found = through_a_summary(z, LABELS, INDICES, starts())
        tempered = paper.step(
            paper.init(), z, LABELS, INDICES, ignore_index=-100, label_smoothing=0.2
        )
        return found[0][0] + tempered[0], (found, tempered)

    logits = torch.tensor(LOGITS, device=kernel, requires_grad=True)
    loss, found = results(logits)
    gradient, expected = jax.grad(results, has_aux=True)(LOGITS)
    assert_close((found, torch.autograd.grad(loss, logits)[0]), (expected, gradient))


def test_the_modules_take_a_summary():
    expected = RULE.step(RULE.init(), LOGITS, LABELS, INDICES, ignore_index=-100)
    for backend, adapters in (("torch", dualutils.torch), ("jax", dualutils.flax)):
        criterion = adapters.CurriculumLoss(RULE)
        summary = summarize(du.asarray(LOGITS, backend=backend), LABELS, ignore_index=-100)
        assert_close((criterion(summary, LABELS, INDICES), criterion.state), expected)


def test_a_summary_follows_the_state_to_its_device(gpu):
    like = torch.zeros((), device=gpu)
    for logits in (LOGITS, torch.tensor(LOGITS)):
        state = TOP.update(TOP.init(like), summarize(logits, LABELS, ignore_index=-100), LABELS)
        assert [x.tally.device for x in state.totals.values()] == [gpu]
        assert_close(state, TOP.update(TOP.init(), LOGITS, LABELS, ignore_index=-100))


def test_the_auroc_of_two_classes_takes_a_summary(eager):
    logits, labels, metric = LOGITS.reshape(-1, 2), np.arange(60) % 2, metrics.AUROC()
    found = metric.update(metric.init(), summarize(eager.array(logits), labels), labels)
    exact = metrics.auroc(logits[:, 1] - logits[:, 0], labels)
    assert metric.compute(found)["auroc"] == pytest.approx(exact, abs=1e-3)


class Own(metrics.Summed):
    def zeros(self):
        return {"first": 0.0}


def _update(metric):
    return lambda *batch: metric.update(metric.init(), *batch)


def _step(settings):
    return lambda *batch: settings.step(settings.init(), *batch, INDICES)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (_step(DataParameters(num_instances=8, instance_lr=0.1)), "softmax temperatures"),
        (lambda s, _: _step(RULE)(s, LOGITS), "soft labels"),
        (lambda s, _: du.logits.cross_entropy(s, LOGITS), "soft labels"),
        (_update(metrics.AUROC(num_classes=6)), "AUROC of each class"),
        (_update(Own()), "Own, a metric"),
        (_update(metrics.Collection(top=TOP, own=Own())), "Own, a metric"),
        (_update(metrics.Regression()), "predictions is"),
        (metrics.auroc, "scores is"),
        (metrics.fit_temperature, "logits is"),
        (lambda s, _: metrics.topk(s, 1), "x is"),
    ],
)
def test_what_needs_logits_refuses_a_summary(eager, call, name):
    labels = LABELS.clip(0)
    with pytest.raises(TypeError, match=f"{name}.*Summary"):
        call(summarize(eager.array(LOGITS), labels), labels)


def test_a_summary_of_another_batch_is_refused(eager):
    labels = LABELS.clip(0)
    summary = summarize(eager.array(LOGITS), labels)
    with pytest.raises(ValueError, match="those that the summary was made with"):
        metrics.topk_accuracy(summary, 5 - labels)
    with pytest.raises(ValueError, match=r"\(4, 5\).*got \(4,\)"):
        metrics.topk_accuracy(summary, labels[:, 0])
    with pytest.raises(ValueError, match=r"num_classes=7.*got 6"):
        _update(metrics.Classification(7))(summary, labels)


def step_of(classes):
    scores = collection(classes)

    def step(logits, labels, indices, states):
        summary = summarize(logits, labels)
        loss, tables = RULE.step(states[0], summary, labels, indices, donate=True)
        record = AUDIT.update(states[1], summary, labels, indices, donate=True)
        return loss, (tables, record, scores.update(states[2], summary, labels))

    return step, lambda like: [each.init(like=like) for each in (RULE, AUDIT, scores)]


def test_a_step_reads_the_logits_twice_and_never_waits(gpu_with_kernel):
    logits = torch.randn(8, 50).bfloat16().to(gpu_with_kernel).requires_grad_()
    ids, (step, init) = torch.arange(8).to(gpu_with_kernel), step_of(50)
    states = init(logits)
    found = costs(lambda: torch.autograd.grad(step(logits, ids, ids, states)[0], logits))
    assert (found.waits, found.uploads) == ([], [])
    assert [x for x in found.launches if "summar" in x] == ["summarize", "summary_gradient"]
    assert len(found.launches) <= 164


@pytest.mark.slow
def test_a_step_holds_little_more_than_the_gradient():
    (step, init), ids = step_of(32_000), np.arange(1024) % 8
    logits = torch.randn(1024, 32_000, dtype=torch.bfloat16, requires_grad=True)
    states, size = init(logits), logits.nbytes
    peak = torch_peak(lambda: torch.autograd.grad(step(logits, ids, ids, states)[0], logits))
    assert size <= peak <= 1.5 * size
    assert torch_peak(lambda: metrics.topk_accuracy(logits, ids, 5)) <= 0.25 * size

    logits, ids = du.convert((logits, ids), "jax")
    compiled = jax.jit(jax.grad(step, has_aux=True))
    assert size <= jax_peak(compiled, logits, ids, ids, init(logits)) <= 1.5 * size
