"""Whole runs that change framework twice, against runs that stay where they are."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.nn import functional as F

import dualutils as du
from port import models
from support.versions import nnx_update

pytestmark = pytest.mark.slow
STAGES = range(10), range(10, 30), range(30, 50)
CLIP = 0.5


class Recipe(NamedTuple):
    make_models: Callable
    make_optimizer: Callable
    schedule: Callable
    batch: Callable


def _adamw(net):
    matrices = [x for x in net.parameters() if x.ndim > 1]
    vectors = [x for x in net.parameters() if x.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0, "lr": 0.02}]
    return torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.98), weight_decay=0.1)


def _tokens(step):
    tokens = (np.random.default_rng(step).integers(11, size=(8, 1)) + 3 * np.arange(7)) % 11
    return tokens[:, :-1], tokens[:, 1:]


def _images(step):
    images = models.normal(16, 3, 6, 6, seed=step)
    return images, images[:, 0, 0, :5].argmax(1)


TRANSFORMER = Recipe(models.transformer_pair, _adamw, du.run.warmup_cosine(1, 15, 60), _tokens)
CNN = Recipe(
    models.cnn_pair,
    lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True),
    du.run.step_schedule(1, [20, 40], 0.5),
    _images,
)


def _train_torch(recipe, net, optimizer, steps):
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", group["lr"])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, recipe.schedule, steps[0] - 1)
    for step in steps:
        x, y = map(torch.from_numpy, recipe.batch(step))
        loss = F.cross_entropy(net.train()(x).flatten(0, -2), y.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP)
        optimizer.step()
        scheduler.step()
        yield loss.item()


@nnx.jit
def _flax_step(model, optimizer, x, y):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    nnx_update(optimizer, model, gradients)
    return loss


def _train_flax(recipe, model, optimizer, steps):
    model.train()
    for x, y in map(recipe.batch, steps):
        yield float(_flax_step(model, optimizer, models.channels_last(x) if x.ndim == 4 else x, y))


def _start(recipe):
    torch.manual_seed(0)
    net, flax_net = recipe.make_models()
    link = du.port.match(net, flax_net, recipe.batch(0)[0])
    tx = link.make_optax(net, recipe.make_optimizer(net), schedule=recipe.schedule, max_norm=CLIP)
    return net, flax_net, link, tx


@pytest.mark.parametrize("recipe", [TRANSFORMER, CNN], ids=["transformer", "cnn"])
def test_from_torch_to_flax_and_back(recipe):
    net, flax_net, link, tx = _start(recipe)
    unmoved = copy.deepcopy(net)
    expected = list(_train_torch(recipe, unmoved, recipe.make_optimizer(unmoved), range(50)))

    optimizer = recipe.make_optimizer(net)
    losses = list(_train_torch(recipe, net, optimizer, STAGES[0]))
    forgetful = link.to_flax(net, nnx.clone(flax_net))
    flax_optimizer = nnx.Optimizer(link.to_flax(net, flax_net), tx, wrt=nnx.Param)
    link.optimizer_to_flax(net, optimizer, flax_optimizer, step=10 if recipe is CNN else None)
    losses += _train_flax(recipe, flax_net, flax_optimizer, STAGES[1])
    assert int(flax_optimizer.step[...]) == 30

    net = link.to_torch(flax_net, recipe.make_models()[0])
    optimizer = link.optimizer_to_torch(flax_optimizer, net, recipe.make_optimizer(net))
    losses += _train_torch(recipe, net, optimizer, STAGES[2])
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)

    # The comparison can fail: with the weights alone, the run takes another course.
    other = _train_flax(recipe, forgetful, nnx.Optimizer(forgetful, tx, wrt=nnx.Param), STAGES[1])
    assert np.abs(np.array(list(other)) - expected[10:30]).max() > 1e-2


def test_from_flax_to_torch_and_back():
    recipe = TRANSFORMER
    net, flax_net, link, tx = _start(recipe)
    unmoved = nnx.clone(flax_net)
    expected = list(
        _train_flax(recipe, unmoved, nnx.Optimizer(unmoved, tx, wrt=nnx.Param), range(50))
    )

    flax_optimizer = nnx.Optimizer(flax_net, tx, wrt=nnx.Param)
    losses = list(_train_flax(recipe, flax_net, flax_optimizer, STAGES[0]))
    optimizer = link.optimizer_to_torch(flax_optimizer, net, recipe.make_optimizer(net))
    losses += _train_torch(recipe, link.to_torch(flax_net, net), optimizer, STAGES[1])

    flax_optimizer = nnx.Optimizer(link.to_flax(net, flax_net), tx, wrt=nnx.Param)
    link.optimizer_to_flax(net, optimizer, flax_optimizer)
    losses += _train_flax(recipe, flax_net, flax_optimizer, STAGES[2])
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
