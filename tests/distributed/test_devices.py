"""Four JAX devices give what one gives, however the step is spread over them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dualutils as du
from dualutils.distributed import all_gather, all_reduce
from dualutils.flax import CurriculumLoss, ModelEMA
from support.meshes import AXIS, every_axis_type, every_style, make_mesh, run_sharded
from support.runner import assert_close

MEAN, TOPK, REAL_FAKE = du.metrics.Mean(), du.metrics.TopKAccuracy(), du.metrics.RealFakeAccuracy()
EMA = du.ema.EMA(0.5, warmup=True, every=2)
CURRICULUM = du.curriculum.DataParameters(
    num_classes=6, num_instances=101, instance_lr=0.1, class_decay=0.01
)

_rng = np.random.default_rng(0)
WEIGHTS = _rng.normal(size=(3, 6)).astype("f")
X, LABELS = _rng.normal(size=(104, 3)).astype("f"), _rng.integers(0, 6, 104)
INDICES = _rng.integers(0, 101, 104)


def train_step(shared, batch, across=None):
    (weights, tables, mean, topk, real_fake), (x, labels, indices, mask) = shared, batch
    options = {"mask": mask, "across": across}

    def loss_of(weights):
        return CURRICULUM.step(tables, x @ weights, labels, indices, **options)

    (loss, new_tables), gradient = jax.value_and_grad(loss_of, has_aux=True)(weights)
    gradient = all_reduce(gradient, "mean", across=across)
    ema = EMA.update(EMA.update(EMA.init(weights), weights), weights - gradient)
    metrics = (
        MEAN.update(mean, x, **options),
        TOPK.update(topk, x @ weights, labels, **options),
        REAL_FAKE.update(real_fake, x @ weights, labels, **options),
    )
    return loss, gradient, new_tables, ema, metrics


def train_step_across(shared, batch):
    return train_step(shared, batch, AXIS)


@every_style
@pytest.mark.slow
def test_a_training_step_with_uneven_masks(style):
    shared = WEIGHTS, CURRICULUM.init(), MEAN.init(), TOPK.init(), REAL_FAKE.init()
    for size in (0, 2, 24, 101):
        batch = X, LABELS, INDICES, np.arange(104) < size
        expected = jax.jit(train_step)(shared, batch)
        assert REAL_FAKE.compute(expected[-1][-1])["real_count"] == np.sum(LABELS[:size] == 0)
        assert_close(run_sharded(style, train_step_across, shared, batch), expected)


@every_style
@pytest.mark.slow
def test_per_sample_results_stay_with_their_samples(style):
    def per_sample(tables, batch):
        x, labels, indices = batch
        logits = du.scale_gradient(x @ WEIGHTS, 2.0)
        correct = du.metrics.topk_correct(logits, labels, 2)
        return du.metrics.topk(logits, 2), correct, CURRICULUM.temperature(tables, labels, indices)

    tables = CURRICULUM.step(CURRICULUM.init(), X @ WEIGHTS, LABELS, INDICES)[1]
    batch = X, LABELS, INDICES
    result = run_sharded(style, per_sample, tables, batch, per_sample=True)
    assert_close(result, per_sample(tables, batch))


@pytest.mark.parametrize("style", ["auto", "explicit", "explicit-unset", "pjit"])
@pytest.mark.slow
def test_batch_metrics_on_global_arrays(style):
    def scores(_, batch):
        x, labels = batch
        mask = np.arange(104) < 101  # Host data beside sharded arrays.
        return (
            du.metrics.topk_accuracy(x @ WEIGHTS, labels, (1, 3), mask=mask),
            du.metrics.real_fake_accuracy(x, labels, mask=mask),
            du.metrics.auroc(x[:, 0], labels > 0, mask=mask),
        )

    assert_close(run_sharded(style, scores, (), (X, LABELS)), scores((), (X, LABELS)))


@every_style
@pytest.mark.slow
def test_gradients_through_collectives(style):
    def loss_of(weights, x, across):
        rows = x @ weights
        parts = [
            all_reduce(getattr(rows, op)(0), op, across=across)
            for op in ("sum", "mean", "min", "max")
        ]
        ranks = jnp.arange(104.0)[:, None]
        return (
            jnp.sin(jnp.stack(parts)).sum() + (all_gather(rows, across=across) ** 2 * ranks).mean()
        )

    def step(weights, x):
        loss, gradient = jax.value_and_grad(loss_of)(weights, x, AXIS)
        return loss, all_reduce(gradient, "mean", across=AXIS)

    expected = jax.value_and_grad(loss_of)(WEIGHTS, X, None)
    assert_close(run_sharded(style, step, WEIGHTS, X), expected)


def test_half_precision_and_flags_are_summed_wide():
    values = jnp.array([256, 1, 1, 1], jnp.bfloat16)
    total = jax.vmap(lambda x: all_reduce((x, x > 0), across=AXIS), axis_name=AXIS)(values)
    assert (total[0].dtype, total[0][0], total[1][0]) == (jnp.float32, 259, 4)


def test_an_unknown_axis_or_op_raises():
    with pytest.raises(ValueError, match="'batch' is not an axis"):
        run_sharded("shard_map", lambda _, x: all_reduce(x, across="batch"), (), X)
    with pytest.raises(ValueError, match="'data' is not an axis"):
        MEAN.update(MEAN.init(), jnp.ones(3), across=AXIS)
    with pytest.raises(ValueError, match="op must be one of"):
        all_reduce(jnp.ones(3), "product", across=None)


@every_axis_type
@pytest.mark.slow
def test_ema_keeps_each_leafs_sharding_and_never_communicates(axis_type):
    mesh = make_mesh(axis_type)
    specs = {"rows": P(AXIS), "columns": P(None, AXIS), "whole": P()}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    params = jax.device_put(dict.fromkeys(specs, jnp.ones((8, 8), jnp.bfloat16)), shardings)
    state = EMA.init(params)
    for _ in range(2):
        state = EMA.update(state, params, donate=True)
    for name, average in state.average.items():
        assert average.sharding.is_equivalent_to(shardings[name], 2)
    program = jax.jit(EMA.update).lower(state, params).compile().as_text()
    assert not any(name in program for name in ("all-gather", "all-reduce", "all-to-all"))


@pytest.mark.slow
def test_nnx_adapters_under_shard_map():
    def step(model, criterion, ema, x, labels, indices):
        loss = criterion(model(x), labels, indices)
        ema.update(model)
        return loss

    results = []
    for across in (None, AXIS):
        model = nnx.Linear(3, 6, rngs=nnx.Rngs(0))
        criterion, ema = CurriculumLoss(CURRICULUM, across=across), ModelEMA(model, 0.5)
        model.bias[...] += 1
        specs = {"in_specs": (P(),) * 3 + (P(AXIS),) * 3, "out_specs": P()}
        mesh = make_mesh(AxisType.Auto)
        spread = step if across is None else nnx.shard_map(step, mesh=mesh, **specs)
        loss = nnx.jit(spread)(model, criterion, ema, X, LABELS, INDICES)
        results.append((loss, criterion.state, ema.state_dict()))
    assert_close(*results)


def test_ema_of_weights_that_differ_between_replicas():
    def average(start, weights):
        return EMA.update(EMA.update(EMA.init(start), weights), weights).average

    result = run_sharded("shard_map", average, np.zeros((26, 3), "f"), X, per_sample=True)
    assert_close(result, average(np.zeros_like(X), X))


@pytest.mark.parametrize("style", ["pmap", "shard_map"])
def test_host_data_is_not_passed_off_as_the_global_result(style):
    with pytest.raises(TypeError, match="only host data"):
        run_sharded(style, lambda _, x: all_reduce(len(x), across=AXIS), (), X)
    assert run_sharded(style, lambda _, x: all_reduce(jnp.array(len(x)), across=AXIS), (), X) == 104
