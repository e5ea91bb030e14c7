"""dualutils.flax.ModelEMA, track_ema and ema_params."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from dualutils.ema import EMA, PowerEMA
from dualutils.flax import ModelEMA, ema_params, ema_state, track_ema
from support.runner import assert_close, assert_identical, snapshot
from support.versions import needs, nnx_update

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


def draws(model):
    return sum(jax.tree.leaves(nnx.state(model, nnx.RngCount)))


def update_eagerly(ema, model):
    ema.update(model)
    return ema


JAX_JIT = pytest.param(jax.jit, marks=needs("flax", "0.11", "modules that are pytrees"))


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit, JAX_JIT], ids=["eager", "nnx", "jax"])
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
    assert draws(ema.module) == draws(model) == draws(Network()) + 2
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
    assert draws(model) == draws(Network())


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


@pytest.mark.slow
def test_a_cache_in_only_one_copy_is_left_alone():
    def attention():
        return nnx.MultiHeadAttention(1, 2, decode=True, rngs=nnx.Rngs(0))

    model = fill(attention(), 0)
    ema = ModelEMA(model, 0.75)
    ema.module.init_cache((1, 3, 2))
    ema.update(fill(model, 1))
    model.init_cache((2, 5, 2))
    ema.update(model)
    with ema.applied(model):
        assert model.query.bias[0, 0] == ema.module.query.bias[0, 0] == 0.4375
    assert (len(ema.module.cached_key[...]), len(model.cached_key[...])) == (1, 2)
    ModelEMA(attention()).load_state_dict(ema.state_dict())


@needs("flax", "0.12.1", "nnx.SpectralNorm")
def test_spectral_norm_s_unit_vectors_are_not_averaged():
    model = Network()
    model.linear = nnx.SpectralNorm(model.linear, rngs=nnx.Rngs(0))
    ema = ModelEMA(model, 0.5, buffers="average")
    ema.update(fill(model, 4))
    assert_identical(
        weights(ema.module.linear)["batch_stats"], weights(model.linear)["batch_stats"]
    )
    assert ema.module.norm.mean[0] == 2


@pytest.mark.parametrize("trainable", [True, nnx.PathContains("lora")], ids=["True", "filter"])
@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.slow
def test_frozen_weights_take_no_memory(trainable, transform):
    model = fill(nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0)), 1)
    ema = ModelEMA(model, 0.5, trainable_only=trainable)
    fill(model.lora, 3)
    transform(update_eagerly)(ema, model)
    assert sum(x.size for x in jax.tree.leaves(nnx.state(ema))) == 2 + 2 + 1
    assert list(ema.state_dict()["average"]) == ["lora.lora_a", "lora.lora_b"]
    x = jnp.ones(2)
    with ema.applied(model):
        assert model(x).tolist() == ema.module(x).tolist() == [11, 11]
    assert model(x).tolist() == [21, 21]
    with pytest.raises(TypeError, match=r"ema\.applied"):
        nnx.jit(lambda ema: ema.module(x))(ema)


def test_trainable_only_must_leave_something_out_and_something_in():
    model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="wrt="):
        assert "scale" in ModelEMA(model, trainable_only=True).state_dict()["average"]
    with pytest.raises(ValueError, match="matches no Param"):
        ModelEMA(model, trainable_only=nnx.LoRAParam)
    ema = pickle.loads(pickle.dumps(ModelEMA(model, trainable_only=nnx.PathContains("bias"))))
    ema.update(model)
    assert list(ema.state_dict()["average"]) == ["bias", "mean", "var"]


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
    nnx_update(optimizer, model, gradients)
    nnx.update(model, ema_params(optimizer.opt_state))
    assert type(model.linear.kernel) is nnx.Param
    assert_identical(model.linear.kernel[...], jnp.full((2, 2), 0.25, jnp.float32))


@pytest.mark.parametrize(
    "accumulating",
    [
        lambda last: optax.chain(optax.MultiSteps(optax.sgd(1.0), 2), last),
        lambda last: optax.MultiSteps(optax.chain(optax.sgd(1.0), last), 2),
        lambda last: optax.named_chain(
            ("a", optax.apply_every(2)), ("b", optax.chain(optax.sgd(0.5), last))
        ),
    ],
    ids=["after", "inside", "apply_every"],
)
def test_track_ema_moves_once_for_each_step_of_accumulated_batches(accumulating):
    optimizer, params = accumulating(track_ema()), jnp.zeros(())
    opt_state, update = optimizer.init(params), jax.jit(optimizer.update)
    expected = PowerEMA().init(params)
    for batch in range(9):
        updates, opt_state = update(-jnp.ones(()), opt_state, params)
        params = optax.apply_updates(params, updates)
        expected = PowerEMA().update(expected, params) if batch % 2 else expected
    assert ema_state(opt_state).step == params == 4
    assert_close(ema_params(opt_state), expected.average)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(track_ema(), optax.sgd(0.1)),
        optax.chain(optax.chain(optax.scale_by_adam(), track_ema()), optax.scale(-0.1)),
        optax.named_chain(("z", track_ema()), ("a", optax.sgd(0.1))),
    ],
)
def test_track_ema_before_the_optimiser_is_refused(optimizer):
    params = jnp.ones(3)
    with pytest.raises(ValueError, match="must come last"):
        jax.jit(optimizer.update)(params, optimizer.init(params), params)


def test_track_ema_misuse():
    params = {"w": jnp.ones(3)}
    with pytest.raises(ValueError, match="needs the weights"):
        track_ema().update(params, track_ema().init(params))
    with pytest.raises(ValueError, match="one track_ema, got 0"):
        ema_params(optax.adam(0.1).init(params))
