"""The curriculum's step in real recipes, against autograd through torch's cross-entropy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

import dualutils as du
from dualutils.curriculum import DataParameters, _temperatures
from support.runner import assert_close, assert_identical

SETTINGS = DataParameters(num_classes=4, num_instances=6, instance_lr=0.8, instance_decay=0.01)
_rng = np.random.default_rng(0)
START = SETTINGS.init()._replace(
    **{
        name: _rng.normal(0, 0.3, 4 if "class" in name else 6).astype("f")
        for name in SETTINGS.init()._fields
    }
)
LOGITS, LABELS = _rng.normal(0, 2, (3, 5, 4)).astype("f"), _rng.integers(0, 4, (3, 5))
INDICES = np.array([4, 1, 2])
MIXED = np.float32(0.7 * np.eye(4)[LABELS] + 0.3 * np.eye(4)[LABELS[::-1]])
PADDED = np.where(np.arange(5) < [[5], [0], [2]], LABELS, -100)

RECIPES = {
    "smoothing": (LOGITS[:, 0], LABELS[:, 0], {"label_smoothing": 0.1}),
    "mixup": (LOGITS[:, 0], MIXED[:, 0], {}),
    "weighted and smoothed targets": (LOGITS, 2 * MIXED, {"label_smoothing": 0.2}),
    "ignored": (LOGITS[:, 0], PADDED[:, 0], {"ignore_index": -100}),
    "padded sequences": (LOGITS, PADDED, {"ignore_index": -100}),
}


def by_autograd(logits, labels, **options):
    """The loss, its gradient in the logits, and the state after one step from `START`."""
    logits, labels = torch.tensor(logits, requires_grad=True), torch.tensor(labels)
    tables = [torch.tensor(x, requires_grad=True) for x in START[:2]]
    classes = labels.argmax(-1) if labels.is_floating_point() else labels
    used = [classes[classes >= 0], torch.tensor(INDICES)[(classes >= 0).reshape(3, -1).any(1)]]
    by_instance = tables[1][INDICES].exp().reshape(3, *[1] * (classes.ndim - 1))
    sigma = tables[0][classes.clamp(0)].exp() + by_instance
    rows = (logits / sigma[..., None]).reshape(-1, 4)
    loss = functional.cross_entropy(rows, labels.flatten(0, classes.ndim - 1), **options)
    loss = loss + 0.01 / 2 * (tables[1][used[1]] ** 2).sum()
    loss.backward()
    state = du.convert(START, "torch")
    for kind, lr in enumerate((0.1, 0.8)):
        ids, velocity = used[kind], state[kind + 2]
        velocity[ids] = 0.9 * velocity[ids] + tables[kind].grad[ids]
        state[kind][ids] -= lr * velocity[ids]
    return loss, logits.grad, state


def start(run):
    return type(START)(*map(run.array, START))


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe(run, recipe):
    logits, labels, options = RECIPES[recipe]
    loss, gradient, state = by_autograd(logits, labels, **options)
    arrays = [run.array(x) for x in (logits, labels, INDICES)]

    def step(logits, labels, indices, state):
        return SETTINGS.step(state, logits, labels, indices, **options)

    assert_close(run(step, *arrays, start(run)), (loss, state))
    if run.backend != "numpy" and not run.compiler:
        run.check(run.grad(lambda *x: step(*x)[0], *arrays, start(run)), gradient)


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], MIXED.transpose(0, 2, 1)])
def test_classes_on_the_second_axis(eager, labels):
    loss, _, state = by_autograd(LOGITS, MIXED if labels.dtype == "f" else LABELS)
    logits = eager.array(LOGITS.transpose(0, 2, 1))
    assert_close(SETTINGS.step(START, logits, labels, INDICES, class_axis=1), (loss, state))


def test_a_sequence_has_one_temperature(eager):
    expected = np.exp(START.log_class[LABELS]) + np.exp(START.log_instance[INDICES, None])
    eager.check(SETTINGS.temperature(start(eager), LABELS, INDICES), expected)
    eager.check(SETTINGS.temperature(start(eager), LABELS, INDICES[:, None]), expected)


def test_only_a_sequence_that_counts_needs_a_real_index(eager):
    def step(indices, **options):
        return SETTINGS.step(start(eager), LOGITS, PADDED, indices, **options)

    for options in ({"ignore_index": -100}, {"mask": PADDED >= 0}):
        assert_identical(step([4, -1, 2], **options), step(INDICES, **options))
        with pytest.raises(IndexError, match="indices"):
            step([4, 1, 6], **options)


def test_soft_targets_with_masked_garbage_and_classes_ruled_out(eager):
    logits, targets = LOGITS[:, 0].copy(), np.float32([[0.7, 0.3, 0, 0]] * 3)
    logits[:, 3] = -1e4
    expected = SETTINGS.step(START, logits[:2], targets[:2], INDICES[:2])
    logits[:, 3], targets[2] = -np.inf, np.nan
    arrays = eager.array(logits), targets, INDICES
    assert_close(SETTINGS.step(START, *arrays, mask=[True, True, False]), expected)
    loss, state = SETTINGS.step(START, arrays[0][:1], np.float32([[0, 0, 0.5, 0.5]]), [0])
    eager.check(loss, np.inf)
    assert_identical(state, START)


def test_padded_micro_batches_add_up(eager):
    curriculum = DataParameters(num_instances=6, instance_lr=3.0)
    logits, options = eager.array(LOGITS), {"ignore_index": -100, "label_smoothing": 0.1}
    expected = curriculum.step(curriculum.init(), logits, PADDED, INDICES, **options)
    total, state = 0, curriculum.init()
    for rows in (slice(0, 1), slice(1, 3)):
        batch = logits[rows], PADDED[rows], INDICES[rows]
        loss, state = curriculum.step(state, *batch, batch_size=7, **options)
        total = total + loss
    assert_close((total, state), expected)
    assert (du.to_numpy(state.instance_velocity) != 0).sum() == 2


@pytest.mark.parametrize("recipe", ["smoothing", "mixup", "padded sequences"])
def test_autocast_with_loss_scaling(recipe):
    logits, labels, options = RECIPES[recipe]
    weight, scaler = torch.eye(4, requires_grad=True), torch.amp.GradScaler("cpu", 256.0)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = torch.tensor(logits) @ weight
        result = SETTINGS.step(START, rounded, labels, INDICES, **options)
    rounded.retain_grad()
    scaler.scale(result[0]).backward()
    loss, gradient, state = by_autograd(rounded.detach().float().numpy(), labels, **options)
    assert_close(result, (loss, state))
    assert_close(rounded.grad, 256 * gradient, rtol=2**-8)


def test_lr_scale_multiplies_both_rates(run):
    halved = dataclasses.replace(SETTINGS, class_lr=0.05, instance_lr=0.4)
    expected = halved.step(START, LOGITS, LABELS, INDICES)
    arrays = [run.array(x) for x in (LOGITS, LABELS, INDICES)]
    found = run(lambda s, *x: SETTINGS.step(*x, lr_scale=s), run.array(0.5), start(run), *arrays)
    assert_close(found, expected)
    assert_close(SETTINGS.step(start(run), *arrays, lr_scale=0.5), expected)
    with pytest.raises(TypeError, match="lr_scale="):
        DataParameters(instance_lr=jnp.ones(()))


def test_new_rates_do_not_recompile_on_jax(monkeypatch):
    traces, original = [], _temperatures._penalties
    monkeypatch.setattr(_temperatures, "_penalties", lambda *x: traces.append(1) or original(*x))
    moved = []
    for rate in (0.1, 0.2, 0.3):
        curriculum = DataParameters(num_instances=77, instance_lr=rate, instance_decay=rate)
        logits = jnp.array([[4.0, 0.0]])
        _, state = curriculum.step(curriculum.init(logits), logits, [1], [0], label_smoothing=0.1)
        moved.append(state.log_instance[0] / rate)
    assert len(traces) == 1
    assert_close(moved, [moved[0]] * 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.slow
def test_per_sample_gradients(donate):
    logits, labels = LOGITS[:, 0], LABELS[:, 0]
    expected = 3 * by_autograd(logits, labels)[1]
    for backend, vmap, grad in (
        ("torch", torch.vmap, torch.func.grad),
        ("jax", jax.vmap, jax.grad),
    ):
        state, *batch = du.convert((START, logits, labels, INDICES), backend)
        loss = grad(lambda *row, state=state: SETTINGS.step(state, *row, donate=donate)[0])
        assert_close(vmap(loss)(*batch), expected)
        assert_identical(state, START)


@pytest.mark.parametrize("classes", [5, 2**14])
@pytest.mark.slow
def test_first_and_second_derivatives(classes):
    curriculum = DataParameters(num_instances=2, instance_lr=0.1, instance_init=2.0)
    logits, direction = np.random.default_rng(0).normal(0, 3, (2, 2, classes)).astype("f")
    logits[0, 1], logits[1, 2] = -np.inf, -400  # Ruled out, and a label whose `p` underflows.
    labels = np.array([0, 2])

    def ours(z):
        return curriculum.step(curriculum.init(), z, labels, [0, 1])[0]

    def derivatives(loss_of):
        z = torch.tensor(logits, requires_grad=True)
        (fast,) = torch.autograd.grad(loss_of(z), z)
        (first,) = torch.autograd.grad(loss_of(z), z, create_graph=True)
        return loss_of(z), fast, torch.autograd.grad(first, z, torch.tensor(direction))[0]

    expected = derivatives(lambda z: functional.cross_entropy(z / 2, torch.tensor(labels)))
    assert_close(derivatives(ours), expected, atol=1e-8)
    both = jax.jvp(jax.value_and_grad(ours), [logits], [direction])
    assert_close((*both[0], both[1][1]), expected, atol=1e-8)
    batches = (logits, torch.tensor(logits))
    assert_close(*[curriculum.step(curriculum.init(), z, labels, [0, 1])[1] for z in batches])
