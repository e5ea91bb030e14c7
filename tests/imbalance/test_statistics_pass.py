"""The paper's procedure on the three layers: statistics from a pass after each epoch."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import dualutils as du
import dualutils.flax
import dualutils.flax.linen
import dualutils.torch
from support.gpu import costs
from support.runner import assert_close, assert_identical, snapshot

FDS = du.imbalance.FDS(range(5), [0.5, 1.0, 0.5], momentum=0.5)
LABELS = np.tile(np.float32([0.5, 1.5, 2.5, 3.5]), 6)
FEATURES = np.random.default_rng(0).gamma(2, 1 + LABELS[:, None], (24, 3)).astype(np.float32)
BATCHES = [(FEATURES[:12], LABELS[:12]), (FEATURES[12:], LABELS[12:])]
# Row i holds bin i's weights over the bins, reflected at the ends.
NEIGHBOURS = np.array([[2, 2, 0, 0], [1, 2, 1, 0], [0, 1, 2, 1], [0, 0, 2, 2]]) / 4

stateful = pytest.mark.parametrize(("adapters", "backend"), [("torch", "torch"), ("flax", "jax")])


def by_definition(epochs):
    """The calibrated features after each pass, in float64."""
    raw = calibrated = np.float64(FEATURES).reshape(6, 4, 3)
    running = None
    for _ in range(epochs):
        new = np.stack([calibrated.mean(0), calibrated.var(0, ddof=1)])
        mean, var = running = new if running is None else (running + new) / 2
        scale = np.sqrt(np.clip(NEIGHBOURS @ var / var, 0.1, 10))
        calibrated = (raw - mean) * scale + NEIGHBOURS @ mean
        yield calibrated.reshape(24, 3)


def check_passes(layer, call, backend):
    for expected in by_definition(3):
        call(layer, *du.convert((5 * FEATURES[:12], LABELS[:12]), backend))  # A training step.
        with layer.statistics_pass():
            for batch in du.convert(BATCHES, backend):
                call(layer, *batch)
        assert_close(FDS.apply(layer.state, FEATURES, LABELS), expected)
    assert_close(call(layer, *du.convert(BATCHES[0], backend)), expected[:12])


@stateful
@pytest.mark.parametrize("online", [False, True])
def test_only_the_pass_counts_and_it_observes_calibrated_features(adapters, backend, online):
    layer = getattr(dualutils, adapters).FDSLayer(FDS, 3, online=online)
    check_passes(layer, lambda layer, *batch: layer(*batch), backend)


@pytest.mark.slow
@stateful
def test_a_compiled_model_knows_when_it_is_in_a_pass(adapters, backend):
    def call(layer, features, labels):
        return layer(features, labels)

    if backend == "torch":
        torch.compiler.reset()
        compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    else:
        compiled = nnx.jit(call)
    check_passes(getattr(dualutils, adapters).FDSLayer(FDS, 3, online=False), compiled, backend)


@stateful
def test_a_pass_works_in_evaluation_mode_and_keeps_the_mode(adapters, backend):
    layer = getattr(dualutils, adapters).FDSLayer(FDS, 3, online=False)
    features = du.asarray(FEATURES, backend=backend)
    layer.eval()
    with layer.statistics_pass():
        layer(features, LABELS)
    assert layer(features, LABELS) is features
    layer.train()
    before = snapshot(layer.state)
    assert_close(layer(features, LABELS), next(by_definition(1)))
    assert_identical(layer.state, before)


@stateful
def test_a_pass_that_fails_or_is_empty_changes_no_calibration(adapters, backend):
    layer = getattr(dualutils, adapters).FDSLayer(FDS, 3, online=False)
    features = du.asarray(FEATURES, backend=backend)

    def interrupted():
        with layer.statistics_pass():
            layer(5 * features, LABELS)
            layer(features)

    with pytest.raises(ValueError, match="needs labels"):
        interrupted()
    assert_identical(layer(features, LABELS), FEATURES)
    with pytest.raises(RuntimeError, match="observed nothing"), layer.statistics_pass():
        pass
    assert_identical(layer.state, FDS.init(3))


@stateful
def test_an_epoch_that_achieves_nothing_raises(adapters, backend):
    make_layer = getattr(dualutils, adapters).FDSLayer
    with pytest.raises(RuntimeError, match=r"observed nothing.*statistics_pass"):
        make_layer(FDS, 3, online=False).end_epoch()
    layer = make_layer(FDS, 3)
    layer(du.asarray(FEATURES, backend=backend), LABELS + 100)
    with pytest.raises(ValueError, match=r"labels lie in one bin.*bin_edges"):
        layer.end_epoch()


def test_torch_has_no_gradients_in_a_pass_and_few_operations_outside(gpu):
    layer = dualutils.torch.FDSLayer(FDS, 3, online=False).to(gpu)
    features, labels = torch.tensor(FEATURES).to(gpu).requires_grad_(), torch.tensor(LABELS).to(gpu)
    with layer.statistics_pass():
        assert not layer(features, labels).requires_grad
        in_pass = costs(lambda: layer(features, labels))
    assert layer(features, labels).requires_grad
    in_step = costs(lambda: layer(features, labels))
    assert in_pass.waits + in_pass.uploads + in_step.waits + in_step.uploads == []
    assert len(in_step.launches) <= 7


class Model(linen.Module):
    def setup(self):
        self.smooth = dualutils.flax.linen.FDSLayer(FDS, 3, online=False)

    def __call__(self, features, labels=None, deterministic=None):
        return self.smooth(features, labels, deterministic=deterministic)


def test_linen_observes_while_its_collection_is_mutable():
    model = Model()
    variables = model.init(jax.random.key(0), FEATURES)
    observe = jax.jit(lambda v, *batch: model.apply(v, *batch, False, mutable="fds")[1])
    for expected in by_definition(3):
        for batch in BATCHES:
            variables = observe(variables, *batch)
        _, variables = model.apply(variables, method=lambda m: m.smooth.end_epoch(), mutable="fds")
        assert_close(model.apply(variables, FEATURES, LABELS, False), expected)
    assert model.apply(variables, FEATURES) is FEATURES
    assert model.apply(variables, FEATURES, LABELS, True) is FEATURES
    with pytest.raises(ValueError, match="cannot tell a training step from evaluation"):
        model.apply(variables, jnp.asarray(FEATURES), LABELS)
    with pytest.raises(RuntimeError, match=r'observed nothing.*mutable="fds"'):
        model.apply(
            model.init(jax.random.key(0), FEATURES),
            method=lambda m: m.smooth.end_epoch(),
            mutable="fds",
        )
