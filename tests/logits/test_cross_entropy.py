"""cross_entropy, against torch's and optax's."""

import jax
import numpy as np
import optax
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

import dualutils as du
from dualutils.logits import cross_entropy, summarize
from dualutils.torch import CurriculumLoss
from logits.rows import assert_summary
from support.runner import assert_close

_rng = np.random.default_rng(0)
LOGITS, LABELS = np.float32(_rng.normal(0, 3, (3, 4, 6))), _rng.integers(0, 6, (3, 4))
PADDED = np.where(_rng.random((3, 4)) < 0.7, LABELS, -100)
SOFT = np.float32(_rng.dirichlet(np.ones(6), (3, 4)))

RECIPES = {
    "plain": (LABELS, {}),
    "padded, smoothed, z-loss": (
        PADDED,
        {"ignore_index": -100, "label_smoothing": 0.1, "z_loss": 0.01},
    ),
    "soft": (SOFT, {"label_smoothing": 0.2}),
}


def by_torch(logits, labels, z_loss=0.0, **options):
    z, y = torch.tensor(logits, dtype=torch.float64, requires_grad=True), torch.tensor(labels)
    loss = functional.cross_entropy(z.flatten(0, 1), y.flatten(0, 1), **options)
    if z_loss:
        loss = loss + z_loss * (z.logsumexp(-1)[y != -100] ** 2).mean()
    return loss.item(), torch.autograd.grad(loss, z)[0].numpy()


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_equals_torch_s(run, recipe):
    labels, options = RECIPES[recipe]
    loss, gradient = by_torch(LOGITS, labels, **options)
    batch = run.array(LOGITS), run.array(labels)
    found, summary = run(lambda z, y: cross_entropy(z, y, **options), *batch)
    run.check(found, loss, rtol=1e-6)
    hard = labels.argmax(-1) if labels is SOFT else labels
    assert_summary(summary, LOGITS, hard, hard >= 0)
    if run.backend != "numpy":
        found = run.grad(lambda z, y: cross_entropy(z, y, **options)[0], *batch)
        run.check(found, gradient, rtol=1e-5, atol=1e-7)


def test_it_equals_optax_s():
    expected = jax.value_and_grad(lambda *x: optax.softmax_cross_entropy(*x).mean(), (0, 1))
    found = jax.value_and_grad(lambda *x: cross_entropy(*x)[0], (0, 1))
    assert_close(found(LOGITS, SOFT), expected(LOGITS, SOFT), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("labels", [LABELS, SOFT], ids=["hard", "soft"])
def test_logits_near_1000_lose_nothing(eager, labels):
    logits = LOGITS + 1000
    found, _ = cross_entropy(eager.array(logits), labels, label_smoothing=0.1)
    eager.check(found, by_torch(logits, labels, label_smoothing=0.1)[0], rtol=1e-6, atol=0)


@pytest.mark.parametrize("labels", [[[0]], np.float32([[[0.998, 0.002]]])], ids=["hard", "soft"])
def test_a_confident_row_keeps_its_gradient_in_bfloat16(autodiff, labels):
    # p is 0.9991, so p - 1 would be 0 in bfloat16.
    logits = np.float32([[[7, 0]]])
    batch = autodiff.array(logits, "bfloat16"), autodiff.array(labels)
    found = autodiff.grad(lambda z, y: cross_entropy(z, y)[0], *batch)
    autodiff.check(found, by_torch(logits, labels)[1], "bfloat16", rtol=2**-8, atol=0)


@pytest.mark.parametrize("labels", [[[1]], np.float32([[[0.1, 0.9, 0]]])], ids=["hard", "soft"])
def test_the_lowest_float_is_not_taken_for_minus_infinity(eager, labels):
    logits = np.float32([[[np.finfo("f").min, 1, 2]]])
    found, _ = cross_entropy(eager.array(logits), labels, label_smoothing=0.1)
    eager.check(found, by_torch(logits, labels, label_smoothing=0.1)[0])


def test_a_loss_over_nothing_is_zero(autodiff):
    batch = autodiff.array(LOGITS * np.nan), autodiff.array(np.full((3, 4), -100))

    def loss(z, y):
        return cross_entropy(z, y, ignore_index=-100, label_smoothing=0.1, z_loss=1.0)[0]

    autodiff.check(autodiff(loss, *batch), 0.0)
    autodiff.check(autodiff.grad(loss, *batch), np.zeros(LOGITS.shape))


def test_micro_batches_add_up(eager):
    whole, summary = cross_entropy(eager.array(LOGITS), PADDED, ignore_index=-100)
    for size in (int(summary.mask.sum()), summary.mask.sum()):
        parts = [
            cross_entropy(eager.array(z), y, ignore_index=-100, batch_size=size)[0]
            for z, y in zip(LOGITS, PADDED, strict=True)
        ]
        assert_close(sum(parts), whole)


def test_a_summary_may_be_masked_further(eager):
    options = {"mask": [True, False, True], "label_smoothing": 0.1, "z_loss": 0.1}
    summary = summarize(eager.array(LOGITS), PADDED, ignore_index=-100)
    expected = cross_entropy(eager.array(LOGITS), PADDED, ignore_index=-100, **options)
    assert_close(cross_entropy(summary, PADDED, **options), expected)


@pytest.mark.parametrize("classes", [3, 2**14, 2**20])
def test_logits_changed_in_place_give_one_error_at_every_size(classes):
    settings = du.curriculum.DataParameters
    for loss_of in (
        lambda z, y, _: cross_entropy(z, y)[0],
        CurriculumLoss(settings(num_instances=4, instance_lr=0.1)),
        CurriculumLoss(settings.for_run(4, batch_size=4, epochs=9)),
    ):
        logits = 2 * torch.ones(4, classes, requires_grad=True)
        loss = loss_of(logits, [0, 1, 2, 0], [0, 1, 2, 3])
        logits /= 2
        with pytest.raises(RuntimeError, match=r"logits.*changed in place.*Change a copy"):
            loss.backward()


def test_a_single_logit_with_float_labels_is_refused():
    with pytest.raises(ValueError, match=r"two columns \(0, z\)"):
        cross_entropy([[2.0], [-1.0]], [[1.0], [0.0]])


def test_a_dtensor_is_refused_by_name():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        logits = DTensor.from_local(torch.zeros(2, 3), init_device_mesh("cpu", (2,)), [Shard(1)])
        with pytest.raises(TypeError, match=r"DTensor.*to_local.*full_tensor"):
            cross_entropy(logits, [0, 5])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "option", [{"label_smoothing": 1.5}, {"z_loss": -1}, {"batch_size": 0}, {"batch_size": [1, 2]}]
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        cross_entropy(LOGITS, LABELS, **option)
