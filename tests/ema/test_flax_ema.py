"""dualutils.flax.ModelEMA, track_ema and ema_params."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from dualutils.ema import EMA
from dualutils.flax import ModelEMA, ema_params, track_ema
from support.runner import assert_close, assert_identical, snapshot

X = jnp.arange(8.0).reshape(4, 2)


class Network(nnx.Module):
    def __init__(self, value=0.0, dtype=jnp.float32, width=2):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(2, width, param_dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        fill(self, value)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


def weights(model):
    return nnx.state(model, (nnx.Param, nnx.BatchStat))


def fill(model, value):
    nnx.update(model, jax.tree.map(lambda x: jnp.full_like(x, value), weights(model)))
    return model


def update_eagerly(ema, model):
    ema.update(model)
    return ema


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit, jax.jit], ids=["eager", "nnx", "jax"])
@pytest.mark.parametrize(("buffers", "statistic"), [("copy", 4), ("average", 1.75)])
@pytest.mark.slow
def test_a_model_with_dropout_and_batch_norm(transform, buffers, statistic):
    model = Network(dtype=jnp.bfloat16)
    ema, update = ModelEMA(model, 0.75, buffers=buffers), transform(update_eagerly)
    for _ in range(2):
        model(X)
        ema = update(ema, fill(model, 4))
    assert_identical(ema.module.linear.kernel[...], jnp.full((2, 2), 1.75, jnp.float32))
    assert ema.module.norm.var[0] == statistic
    assert ema.module.dropout.rngs.count[...] == model.dropout.rngs.count[...] == 2
    assert_identical(ema.module(X), ema.module(X))
    assert not model.dropout.deterministic


def test_tied_weights_move_once():
    model = Network()
    model.tied = model.linear.kernel
    ema = ModelEMA(model, 0.9)
    ema.update(fill(model, 1))
    assert ema.module.tied is ema.module.linear.kernel
    assert ema.module.tied[0, 0] == pytest.approx(0.1)


def test_applied_restores_exactly_even_after_an_error():
    model = Network(1, jnp.bfloat16)
    ema = ModelEMA(model)
    before = snapshot(weights(fill(model, 3)))

    def evaluate():
        with ema.applied(model):
            assert_identical(weights(model), weights(Network(1, jnp.bfloat16)))
            model(X)
            ema.update(model)

    with pytest.raises(RuntimeError, match="inside applied"):
        evaluate()
    assert_identical(weights(model), before)
    assert model.dropout.rngs.count[...] == 0


def test_a_saved_state_outlives_updates_and_continues_alike():
    model, settings = Network(), EMA(0.9, warmup=True)
    ema = ModelEMA(model, settings)
    ema.update(fill(model, 1))
    saved = ema.state_dict()
    ema.update(fill(model, 2))
    for _ in range(2):
        restored = ModelEMA(Network(7), settings)
        restored.load_state_dict(saved)
        restored.update(model)
        assert_identical(weights(restored.module), weights(ema.module))


def test_mismatches_are_named():
    ema, wider = ModelEMA(Network()), Network(width=3)
    with pytest.raises(ValueError, match=r"linear\.bias'\] has shape \(3,\)"):
        ema.update(wider)
    with pytest.raises(ValueError, match=r"linear\.bias'\] has shape \(3,\)"):
        ema.load_state_dict(ModelEMA(wider).state_dict())


def test_track_ema_averages_the_updated_weights():
    optimizer = optax.apply_if_finite(optax.chain(optax.adam(0.1), track_ema(0.5)), 3)
    params = {"w": jnp.ones(3)}
    opt_state, expected = optimizer.init(params), params["w"]
    for _ in range(3):
        updates, opt_state = jax.jit(optimizer.update)(params, opt_state, params)
        params = optax.apply_updates(params, updates)
        expected = (expected + params["w"]) / 2
    assert_close(ema_params(opt_state), {"w": expected})


def test_track_ema_inside_an_nnx_optimizer():
    model = Network()
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), track_ema(0.75)), wrt=nnx.Param)
    gradients = jax.tree.map(lambda x: -jnp.ones_like(x), nnx.state(model, nnx.Param))
    optimizer.update(model, gradients)
    nnx.update(model, ema_params(optimizer.opt_state))
    assert type(model.linear.kernel) is nnx.Param
    assert_identical(model.linear.kernel[...], jnp.full((2, 2), 0.25, jnp.float32))


def test_track_ema_misuse():
    params = {"w": jnp.ones(3)}
    with pytest.raises(ValueError, match="needs the weights"):
        track_ema().update(params, track_ema().init(params))
    with pytest.raises(ValueError, match="one track_ema, got 0"):
        ema_params(optax.adam(0.1).init(params))
