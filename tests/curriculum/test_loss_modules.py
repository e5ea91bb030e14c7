"""CurriculumLoss for torch and NNX."""

import copy
import functools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch.utils.checkpoint import checkpoint

import dualutils as du
import dualutils.flax
import dualutils.torch
from dualutils.curriculum import DataParameters, RunParameters
from support.gpu import costs
from support.runner import assert_close, assert_identical, snapshot

SETTINGS = DataParameters(num_instances=5, instance_lr=1.0)
LOGITS = np.random.default_rng(0).normal(size=(4, 3)).astype("f")
LABELS, INDICES = np.array([0, 1, 2, 0]), np.array([4, 0, 0, 2])
PLAIN = torch.nn.functional.cross_entropy(torch.tensor(LOGITS), torch.tensor(LABELS))


def two_steps():
    state = SETTINGS.step(SETTINGS.init(), LOGITS, LABELS, INDICES)[1]
    return SETTINGS.step(state, LOGITS, LABELS, INDICES)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_torch_trains_evaluates_and_saves(compiled):
    criterion = dualutils.torch.CurriculumLoss(SETTINGS)
    call = torch.compile(criterion, fullgraph=True, backend="aot_eager") if compiled else criterion
    arrays = torch.tensor(LOGITS, requires_grad=True), torch.tensor(LABELS), torch.tensor(INDICES)
    losses = [call(*arrays), call(*arrays)]
    (1024 * sum(losses)).backward()  # Loss scaling must not reach the tables.
    assert_close((losses[1], criterion.state), two_steps())
    before = snapshot(criterion.state)
    criterion.eval()
    assert_close(call(*arrays[:2]), PLAIN)
    restored = dualutils.torch.CurriculumLoss(SETTINGS)
    restored.load_state_dict(criterion.state_dict())
    assert_identical([restored.state, copy.deepcopy(criterion).state], [before] * 2)


def test_torch_state_follows_devices_but_not_casts():
    criterion = dualutils.torch.CurriculumLoss(SETTINGS)
    criterion(torch.tensor(LOGITS), LABELS, INDICES)
    before = snapshot(criterion.state)
    model = torch.nn.ModuleList([criterion]).half().to(torch.bfloat16)
    assert_identical(criterion.state, before)
    table = model.to("meta", torch.float16)[0].state.log_instance
    assert (table.device.type, table.dtype) == ("meta", torch.float32)


def test_torch_module_made_on_meta_is_restored_by_reset_parameters():
    settings = DataParameters(num_classes=3, num_instances=5, instance_lr=0.1, instance_init=2.0)
    with torch.device("meta"):
        criterion = dualutils.torch.CurriculumLoss(settings)
    for buffer in criterion.to_empty(device="cpu").buffers():
        buffer.fill_(np.nan)
    criterion.reset_parameters()
    assert_identical(criterion.state, settings.init())
    dualutils.torch.CurriculumLoss(DataParameters()).reset_parameters()


def test_torch_buffers_left_on_the_cpu_move_once(gpu):
    criterion = dualutils.torch.CurriculumLoss(SETTINGS)
    batch = [torch.tensor(x, device=gpu) for x in (LOGITS, LABELS, INDICES)]
    found = costs(lambda: criterion(*batch))
    assert (found.waits, found.uploads) == ([], [])
    assert {x.device for x in criterion.state_dict().values()} == {gpu}
    assert_close(criterion.state, two_steps()[1])


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.slow
def test_nnx_trains_evaluates_and_saves(transform):
    criterion = dualutils.flax.CurriculumLoss(SETTINGS)
    step = transform(nnx.value_and_grad(lambda z, criterion: criterion(z, LABELS, INDICES)))
    losses = [step(jnp.array(LOGITS), criterion)[0] for _ in range(2)]
    assert_close((losses[1], criterion.state), two_steps())
    assert not nnx.state(criterion, nnx.Param)
    before = snapshot(criterion.state)
    if hasattr(nnx, "view"):
        assert_close(nnx.view(criterion, deterministic=True)(LOGITS, LABELS), PLAIN)
    criterion.eval()
    assert_close(step(jnp.array(LOGITS), criterion)[0], PLAIN)
    restored = dualutils.flax.CurriculumLoss(SETTINGS)
    nnx.update(restored, nnx.state(criterion))
    assert_identical(restored.state, before)


@pytest.mark.parametrize(
    ("module", "array"),
    [(dualutils.torch, torch.tensor), (dualutils.flax, jnp.array)],
    ids=["torch", "nnx"],
)
def test_options_reach_training_and_evaluation(module, array):
    options = {"label_smoothing": 0.1, "ignore_index": -100}
    logits, labels = LOGITS.reshape(2, 3, 2), np.array([[0, -100], [2, 1]])
    criterion = module.CurriculumLoss(SETTINGS, class_axis=1, **options)
    loss = criterion(array(logits), labels, [4, 0], lr_scale=0.5)
    batch = logits, labels, [4, 0]
    expected = SETTINGS.step(SETTINGS.init(), *batch, class_axis=1, lr_scale=0.5, **options)
    assert_close((loss, criterion.state), expected)
    criterion.eval()
    plain = torch.nn.CrossEntropyLoss(**options)(torch.tensor(logits), torch.tensor(labels))
    assert_close(criterion(array(logits), labels), plain)


def test_torch_refuses_vmap_and_its_remedy_works():
    criterion = dualutils.torch.CurriculumLoss(SETTINGS)
    batch = torch.tensor(LOGITS, requires_grad=True), torch.tensor(LABELS), torch.tensor(INDICES)
    criterion(*batch)
    with pytest.raises(RuntimeError, match=r"cannot learn under torch.vmap.*data_parameters.step"):
        torch.vmap(torch.func.grad(criterion))(*batch)
    loss = torch.func.grad(lambda *row: criterion.data_parameters.step(criterion.state, *row)[0])
    gradients = torch.vmap(loss)(*batch)
    assert_close(gradients, 4 * torch.autograd.grad(criterion(*batch), batch[0])[0])


def _ready_to_leave_out():
    """A rule and a state in which one more visit puts several samples below the threshold."""
    rule = RunParameters(num_instances=5, epochs=10, held_out=0.2)
    state = rule.init()
    state.status[1] = -0.01
    return rule, state


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_after", ["each", "all", "all, one by one"])
@pytest.mark.parametrize("rule", ["paper", "for_run"])
def test_torch_under_activation_checkpointing(rule, backward_after, reentrant):
    def train(call):
        both = DataParameters(num_classes=3, num_instances=5, instance_lr=5.0, class_decay=0.1)
        settings, state = (both, both.init()) if rule == "paper" else _ready_to_leave_out()
        criterion, losses = dualutils.torch.CurriculumLoss(settings), []
        criterion.load_state_dict(du.convert(state._asdict(), "torch"))
        inputs = [torch.tensor(LOGITS + np.float32(n), requires_grad=True) for n in range(3)]
        for x in inputs:
            losses.append(call(lambda x: criterion(x.sin(), LABELS, INDICES) ** 2, x))
            if backward_after == "each":
                losses[-1].backward()
        for loss in {"each": [], "all": [sum(losses)]}.get(backward_after, losses):
            loss.backward()
        return losses, [x.grad for x in inputs], criterion.state

    found = train(functools.partial(checkpoint, use_reentrant=reentrant))
    assert_identical(found, train(lambda function, x: function(x)))


def test_torch_with_two_calls_in_one_checkpoint():
    def gradient(call):
        criterion, x = (
            dualutils.torch.CurriculumLoss(SETTINGS),
            torch.tensor(LOGITS).requires_grad_(),
        )
        call(lambda x: sum(criterion(n * x, LABELS, INDICES) for n in (1, 2)), x).backward()
        return x.grad

    found = gradient(functools.partial(checkpoint, use_reentrant=True))
    assert_identical(found, gradient(lambda function, x: function(x)))
    with pytest.raises(RuntimeError, match="a checkpoint of its own"):
        gradient(functools.partial(checkpoint, use_reentrant=False))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_refuses_the_recomputations_that_it_cannot_follow(reentrant):
    criterion = dualutils.torch.CurriculumLoss(SETTINGS)
    saving = functools.partial(checkpoint, use_reentrant=reentrant)
    compiled = functools.partial(torch.compile, backend="aot_eager")
    ids = torch.tensor(LABELS), torch.tensor(INDICES)

    def loss(x):
        return criterion(x.sin(), *ids)

    for call, message in [
        (lambda x: checkpoint(saving, loss, x, use_reentrant=True), "nested checkpoints"),
        (lambda x: saving(compiled(loss), x), "repeating a step"),
        (
            lambda x: saving(lambda x: SETTINGS.step(criterion.state, x, *ids, donate=True)[0], x),
            "repeating a step",
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(torch.tensor(LOGITS, requires_grad=True)).backward()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["paper", "for_run"])
def test_torch_compiled_takes_its_gradient_at_the_state_before_the_step(rule):
    def gradients(prepare):
        by_class = DataParameters(num_classes=3, class_lr=5.0)
        untuned = RunParameters(num_instances=4, epochs=4, held_out=0.3)
        criterion = prepare(
            dualutils.torch.CurriculumLoss(by_class if rule == "paper" else untuned)
        )
        x, ids = torch.tensor(LOGITS, requires_grad=True), (torch.tensor(LABELS), torch.arange(4))
        return [torch.autograd.grad(criterion(x, *ids), x) for _ in range(3)]

    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled), gradients(lambda module: module))


def test_torch_refuses_mixup_as_two_calls():
    criterion = dualutils.torch.CurriculumLoss(_ready_to_leave_out()[0])
    logits = torch.tensor(LOGITS, requires_grad=True).sin()
    criterion(logits, LABELS, INDICES)
    with pytest.raises(ValueError, match=r"same logits twice.*mixed targets"):
        criterion(logits, LABELS[::-1], INDICES[::-1])
