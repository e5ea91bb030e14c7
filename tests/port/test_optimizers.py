"""Optimisers that go on in the other framework as if they had not moved."""

import copy
import functools

import jax
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from torch import optim

import dualutils as du
from port import models
from port.models import VECTORS, normal
from support.runner import assert_identical


@pytest.fixture(scope="module")
def link():
    return du.port.match(*models.mlp_pair(), VECTORS)


@pytest.fixture
def net():
    return models.randomise(models.mlp_pair()[0])


def _gradients(net, step):
    named = enumerate(net.named_parameters())
    return {name: normal(*x.shape, seed=10 * step + i) / 10 for i, (name, x) in named}


def _torch_steps(net, optimizer, steps):
    for step in steps:
        for x, gradient in zip(net.parameters(), _gradients(net, step).values(), strict=True):
            x.grad = torch.from_numpy(gradient) if x.requires_grad else None
        optimizer.step()


def _assert_continues(link, net, make_optimizer, make_tx=None):
    """Three steps in torch, three in optax and three in torch again equal nine in torch."""
    unmoved = copy.deepcopy(net)
    _torch_steps(unmoved, make_optimizer(unmoved), range(9))

    optimizer = make_optimizer(net)
    _torch_steps(net, optimizer, range(3))
    tx, params = make_tx() if make_tx else link.make_optax(net, optimizer), link.to_flax(net)
    state = link.optimizer_to_flax(net, optimizer, tx.init(params), step=3)
    update = jax.jit(tx.update)
    for step in range(3, 6):
        updates, state = update(link.to_flax(_gradients(net, step)), state, params)
        params = jax.tree.map(np.add, params, updates)
    link.to_torch(params, net)
    _torch_steps(net, link.optimizer_to_torch(state, net, make_optimizer(net)), range(6, 9))
    torch.testing.assert_close(net.state_dict(), unmoved.state_dict(), rtol=0, atol=1e-5)


def _of(kind, **settings):
    return lambda net: kind(net.parameters(), **{"lr": 0.05, **settings})


def _two_groups(net):
    net[0].bias.requires_grad_(False)
    groups = [{"params": net[0].parameters(), "lr": 0.01}, {"params": [net[2].weight]}]
    return optim.AdamW(groups, 0.05, weight_decay=0.3)


OPTIMIZERS = {
    "sgd": _of(optim.SGD, weight_decay=0.1, maximize=True),
    "nesterov": _of(optim.SGD, momentum=0.9, nesterov=True),
    "adam": _of(optim.Adam, betas=(0.8, 0.9), eps=1e-2, weight_decay=0.1),
    "adamw": _of(optim.AdamW),
    "rmsprop": _of(optim.RMSprop, momentum=0.5, eps=1e-2),
    "centered rmsprop": _of(optim.RMSprop, centered=True),
    "adagrad": _of(optim.Adagrad, lr_decay=0.2, eps=1e-2, initial_accumulator_value=0.01),
    "groups and frozen weights": _two_groups,
}


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.slow
def test_make_optax_steps_alike(link, net, make_optimizer):
    optimizer = make_optimizer(net)
    report = link.check_optimizer(
        net, optimizer, link.make_optax(net, optimizer), link.to_flax(net)
    )
    assert report.ok, report
    _assert_continues(link, net, make_optimizer)


def _only(name):
    return lambda params: {key: dict.fromkeys(layer, key == name) for key, layer in params.items()}


OWN = {
    "injected": (_of(optim.Adam), lambda: optax.inject_hyperparams(optax.adam)(lambda _: 0.05)),
    "masked": (
        _of(optim.Adam),
        lambda: optax.chain(*(optax.masked(optax.adam(0.05), _only(n)) for n in ("body", "head"))),
    ),
    "multi-steps": (_of(optim.Adam), lambda: optax.MultiSteps(optax.adam(0.05), 1)),
    "rate before momentum": (
        _of(optim.RMSprop, momentum=0.5),
        lambda: optax.rmsprop(0.05, 0.99, eps_in_sqrt=False, momentum=0.5),
    ),
}


@pytest.mark.parametrize(("make_optimizer", "make_tx"), OWN.values(), ids=OWN)
@pytest.mark.slow
def test_a_users_own_optax_state(link, net, make_optimizer, make_tx):
    _assert_continues(link, net, make_optimizer, make_tx)


def test_every_counter_is_set(link, net):
    optimizer = optim.Adam(net.parameters())
    _torch_steps(net, optimizer, range(4))
    tx = optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0, 1, 9))
    state = TrainState.create(apply_fn=None, params=link.to_flax(net), tx=tx)
    state = link.optimizer_to_flax(net, optimizer, state)
    counts = [int(x) for x in jax.tree.leaves(state) if np.asarray(x).dtype.kind in "iu"]
    assert counts == [4] * 4


def test_a_state_that_was_loaded_as_plain_dicts(link, net, tmp_path):
    optimizer = optim.Adam(net.parameters())
    _torch_steps(net, optimizer, range(2))
    state = link.optimizer_to_flax(net, optimizer, optax.adam(1.0).init(link.to_flax(net)))
    du.checkpoint.save(tmp_path / "state.safetensors", state)
    loaded = du.checkpoint.load(tmp_path / "state.safetensors", backend="numpy")
    back = link.optimizer_to_torch(loaded, net, optim.Adam(net.parameters()))
    torch.testing.assert_close(back.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    ("make_optimizer", "word"),
    [
        (_of(optim.Adam, amsgrad=True), "amsgrad"),
        (_of(optim.SGD, momentum=0.9, dampening=0.1), "dampening"),
        (_of(optim.NAdam), "NAdam"),
        (lambda _: optim.SGD(models.mlp_pair()[0].parameters()), "not the model's"),
    ],
)
def test_what_has_no_equal_is_refused_by_name(link, net, make_optimizer, word):
    with pytest.raises(ValueError, match=word):
        link.make_optax(net, make_optimizer(net))


def test_a_moment_or_a_count_is_never_dropped(link, net):
    params, sgd = link.to_flax(net), optim.SGD(net.parameters(), momentum=0.9)
    with pytest.raises(ValueError, match="keeps momentum_buffer"):
        link.optimizer_to_flax(net, sgd, optax.sgd(0.1).init(params))
    with pytest.raises(ValueError, match="exp_avg and exp_avg_sq"):
        link.optimizer_to_torch(optax.adam(0.1).init(params), net, sgd)
    with pytest.raises(ValueError, match="pass step="):
        link.optimizer_to_flax(net, sgd, optax.sgd(lambda _: 0.1, 0.9).init(params))

    adam = optim.Adam(net.parameters())
    _torch_steps(net, adam, range(2))
    adam.state[net[0].bias]["step"] -= 1
    with pytest.raises(ValueError, match="one step count"):
        link.optimizer_to_flax(net, adam, optax.adam(0.1).init(params))


def _warmed_up(net):
    optimizer = optim.Adam(net.parameters(), 0.05)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)
    for step in range(3):
        _torch_steps(net, optimizer, [step])
        scheduler.step()
    return optimizer


def test_a_schedule_that_does_not_fit_raises(link, net):
    optimizer = _warmed_up(net)
    with pytest.raises(ValueError, match="without schedule="):
        link.make_optax(net, optimizer)
    with pytest.raises(ValueError, match="a step off"):
        link.make_optax(net, optimizer, schedule=lambda step: step / 10)


@pytest.mark.parametrize("kind", [optim.Adam, functools.partial(optim.SGD, momentum=0.9)])
def test_a_rate_that_was_set_by_hand_is_not_silently_the_base(link, net, kind):
    optimizer, schedule = kind(net.parameters(), 0.05), lambda step: (step + 1) / 10
    link.make_optax(net, optimizer, schedule=schedule)
    _torch_steps(net, optimizer, range(3))
    optimizer.param_groups[0]["lr"] = 0.02
    with pytest.raises(ValueError, match=r"no initial_lr, so its current rate, 0\.02,"):
        link.make_optax(net, optimizer, schedule=schedule)
    optimizer.param_groups[0]["initial_lr"] = 0.05
    link.make_optax(net, optimizer, schedule=schedule)


@pytest.mark.parametrize("schedule", [lambda s: min(1, (s + 1) / 10), np.cos, lambda s: [1, 2][s]])
def test_a_schedule_that_cannot_be_traced_is_refused_at_once(link, net, schedule):
    with pytest.raises(TypeError, match="schedule gets a traced step"):
        link.make_optax(net, _warmed_up(net), schedule=schedule)


def test_a_train_state_s_weights_move_and_its_moments_stay(link, net):
    params = link.to_flax(net)
    zeros = jax.tree.map(np.zeros_like, params)
    state = link.to_flax(net, TrainState.create(apply_fn=None, params=zeros, tx=optax.adam(0.1)))
    assert_identical(state.params, params)
    assert_identical(state.opt_state[0].mu, zeros)
    assert_identical(link.to_torch(state), net.state_dict())
    with pytest.raises(ValueError, match="has params/extra, which the link's Flax model lacks"):
        link.to_torch(state.replace(params={**params, "extra": np.ones(2)}))


rmsprop = functools.partial(optax.rmsprop, 0.05)


@pytest.mark.parametrize(
    ("make_optimizer", "tx", "words"),
    [
        (_of(optim.Adam), optax.chain(optax.clip_by_global_norm(1), optax.adam(0.05)), None),
        (_warmed_up, optax.adam(lambda step: 0.005 * (step + 1)), None),
        (_warmed_up, optax.adam(lambda step: 0.005 * step), "0.75 times torch's"),
        (_of(optim.Adam), optax.adam(0.05, b2=0.99), "betas"),
        (_of(optim.Adam), optax.adam(0.05, eps=1e-9), "epsilon"),
        (_of(optim.AdamW), optax.adamw(0.05), "weight decay"),
        (_of(optim.Adam, weight_decay=0.1), optax.adamw(0.05, weight_decay=0.1), "weight decay"),
        (_of(optim.RMSprop), rmsprop(0.99, eps_in_sqrt=False), None),
        (_of(optim.RMSprop), rmsprop(0.99), "epsilon"),
        (_of(optim.Adagrad), optax.adagrad(0.05), "epsilon"),
        (_of(optim.RMSprop), rmsprop(0.99, eps_in_sqrt=False, initial_scale=1), "initial values"),
        (_of(optim.SGD, momentum=0.9, dampening=0.5), optax.sgd(0.05, 0.9), "dampening"),
        (_of(optim.SGD, momentum=0.9), optax.sgd(0.05), "keeps momentum_buffer"),
        (_of(optim.Adam, amsgrad=True), optax.amsgrad(0.05), "amsgrad"),
        (_of(optim.NAdam), optax.nadam(0.05), "NAdam"),
        (lambda net: optim.SGD(net[0].parameters(), 0.05), optax.sgd(0.05), "does not train"),
    ],
)
@pytest.mark.slow
def test_check_optimizer(link, net, make_optimizer, tx, words):
    optimizer, params = make_optimizer(net), nnx.state(models.mlp_pair()[1], nnx.Param)
    before = copy.deepcopy((net.state_dict(), optimizer.state_dict()["state"]))
    report = link.check_optimizer(net, optimizer, tx, params)
    assert report.ok if words is None else words in report.findings[0].cause, str(report)
    torch.testing.assert_close((net.state_dict(), optimizer.state_dict()["state"]), before)


def _assert_same_steps(link, net, optimizer, tx, scheduler=None, max_norm=np.inf):
    """Flax has a gradient for every weight, frozen or not."""
    params = link.to_flax(net)
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(5):
        drawn = link.to_flax(_gradients(net, step), gradients=True)
        theirs = link.to_torch(drawn, gradients=True)
        for name, x in net.named_parameters():
            x.grad = torch.from_numpy(theirs[name]) if x.requires_grad else None
        torch.nn.utils.clip_grad_norm_(net.parameters(), max_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        updates, state = update(drawn, state, params)
        params = jax.tree.map(np.add, params, updates)
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5)
    jax.tree.map(close, params, link.to_flax(net))


def test_clipping_leaves_out_frozen_weights(link, net):
    net[0].requires_grad_(False)
    optimizer = optim.SGD(net.parameters(), 0.5, momentum=0.9)
    tx = link.make_optax(net, optimizer, max_norm=0.1)
    naive = optax.chain(optax.clip_by_global_norm(0.1), link.make_optax(net, optimizer))
    assert link.check_optimizer(net, optimizer, tx, link.to_flax(net)).ok
    (finding,) = link.check_optimizer(net, optimizer, naive, link.to_flax(net)).findings
    assert "frozen weights change the step" in finding.cause
    _assert_same_steps(link, net, optimizer, tx, max_norm=0.1)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_groups_whose_rates_do_not_scale_alike(link, net, kind):
    optimizer = kind([{"params": net[0].parameters()}, {"params": net[2].parameters()}], 0.05)
    factors = [lambda step: 1 / (1 + step), lambda step: 0.9**step]
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, factors)
    tx = link.make_optax(net, optimizer, schedule=factors)
    _assert_same_steps(link, net, optimizer, tx, scheduler)
    with pytest.raises(ValueError, match="a schedule for each group"):
        link.make_optax(net, optimizer, schedule=factors[0])


def test_a_scheduler_that_moves_the_momentum_is_refused(link, net):
    optimizer = optim.Adam(net.parameters())
    optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        link.make_optax(net, optimizer, schedule=optax.cosine_onecycle_schedule(20, 25))

    optimizer = optim.Adam(net.parameters())
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20, cycle_momentum=False)
    tx = link.make_optax(net, optimizer, schedule=lambda s: 13 - 12 * jax.numpy.cos(np.pi * s / 5))
    _assert_same_steps(link, net, optimizer, tx, scheduler)


def test_summed_biases_and_shifted_weights_train_as_in_torch():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.RNN(linen.SimpleCell(8))(x) * (1 + self.param("a", lambda _: np.ones(8)))

    rnn, x = torch.nn.RNN(8, 8, batch_first=True), models.SEQUENCES
    net = models.TorchNet(lambda m, x: m.rnn(x)[0] * m.a, rnn=rnn, a=models.parameter(8))
    link = du.port.match(net, Net(), x, variables=jax.eval_shape(Net().init, jax.random.key(0), x))
    optimizer = optim.AdamW(net.parameters(), 0.05, eps=0.01, weight_decay=0.3)
    tx = link.make_optax(net, optimizer, max_norm=0.5)
    _assert_same_steps(link, net, optimizer, tx, max_norm=0.5)
    with pytest.raises(ValueError, match="in a sum"):
        link.make_optax(net, optim.Adam(net.parameters(), weight_decay=0.1))


def test_state_that_torch_has_no_place_for_is_never_dropped(link, net):
    params, adam = link.to_flax(net), optim.Adam(net.parameters())
    state = optax.chain(optax.adam(0.1), optax.ema(0.9)).init(params)
    with pytest.raises(ValueError, match=r"no equal of EmaState\.ema"):
        link.optimizer_to_flax(net, adam, state)
    state = optax.MultiSteps(optax.adam(0.1), 2).init(params)._replace(mini_step=np.ones((), int))
    with pytest.raises(ValueError, match="accumulated gradients"):
        link.optimizer_to_torch(state, net, adam)
