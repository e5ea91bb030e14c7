"""FDSLayer on torch, NNX and Linen, against the functional FDS on NumPy."""

import io

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx, serialization

import dualutils as du
import dualutils.flax
import dualutils.flax.linen
import dualutils.torch
from support.meshes import AXIS, run_sharded
from support.runner import assert_close, assert_identical, snapshot

FDS = du.imbalance.FDS(range(5), [0.5, 1.0, 0.5])
LABELS = np.linspace(0, 4, 24, dtype=np.float32)
FEATURES = np.random.default_rng(0).gamma(2, 1 + LABELS[:, None], (24, 3)).astype(np.float32)
MASK = np.arange(24) % 6 > 0

OBSERVED = FDS.observe(FDS.init(3), FEATURES, LABELS, mask=MASK)
LEARNED = FDS.end_epoch(OBSERVED)
CALIBRATED = FDS.apply(LEARNED, FEATURES, LABELS, mask=MASK)
GRADIENT = np.where(MASK[:, None], LEARNED.scale[np.minimum(LABELS, 3).astype(int)], 1)


def check_torch_epochs(layer, call):
    features, labels, mask = du.convert((FEATURES, LABELS, MASK), "torch")
    features.requires_grad_()
    buffers = list(layer.buffers())
    assert_identical(call(features, labels, mask=mask), FEATURES)
    layer.end_epoch()
    calibrated = call(features, labels, mask=mask)
    calibrated.sum().backward()
    assert_close((calibrated, features.grad), (CALIBRATED, GRADIENT))
    assert_close(layer.state, FDS.observe(LEARNED, FEATURES, LABELS, mask=MASK))
    assert all(
        a is b and not b.requires_grad for a, b in zip(buffers, layer.buffers(), strict=True)
    )


def test_torch_layer_observes_and_applies():
    layer = dualutils.torch.FDSLayer(FDS, 3)
    check_torch_epochs(layer, layer)


def test_inductor(inductor):
    layer = dualutils.torch.FDSLayer(FDS, 3)
    check_torch_epochs(layer, inductor.compile(layer))


def test_torch_layer_reads_no_values_from_an_accelerator():
    # Meta tensors have no values, and do not mix with the CPU's.
    layer = dualutils.torch.FDSLayer(FDS, 3).to("meta")
    calibrated = layer(torch.tensor(FEATURES).to("meta"), LABELS, mask=MASK)
    layer.end_epoch()
    assert du.imbalance.weighted_loss(calibrated, FEATURES, mask=MASK).is_meta


def test_torch_state_travels_in_the_checkpoint_even_mid_epoch():
    def make_model():
        return torch.nn.ModuleDict({"fds": dualutils.torch.FDSLayer(FDS, 3)})

    model, restored, file = make_model(), make_model(), io.BytesIO()
    model["fds"](torch.tensor(FEATURES), LABELS, mask=MASK)
    torch.save(model.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file))
    restored["fds"].end_epoch()
    assert_close(restored["fds"].state, LEARNED)


def test_a_torch_layer_made_on_meta_is_restored_by_reset_parameters():
    with torch.device("meta"):
        layer = dualutils.torch.FDSLayer(FDS, 3)
    layer.to_empty(device="cpu")
    for buffer in layer.buffers():
        buffer.fill_(1)
    layer.reset_parameters()
    assert_identical(layer.state, FDS.init(3))
    check_torch_epochs(layer, layer)


def test_torch_state_stays_float32_under_a_cast_and_autocast():
    layer = dualutils.torch.FDSLayer(FDS, 3).to(torch.bfloat16)
    features = torch.tensor(FEATURES).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(features, LABELS).dtype == torch.bfloat16
        layer.end_epoch()
    expected = FDS.end_epoch(FDS.observe(FDS.init(3), features.float(), LABELS))
    assert_identical(layer.state, expected)


@pytest.mark.parametrize(("adapters", "backend"), [("torch", "torch"), ("flax", "jax")])
def test_evaluation_is_the_identity_and_training_needs_labels(adapters, backend):
    make_layer = getattr(dualutils, adapters).FDSLayer
    layer, features = make_layer(FDS, 3), du.asarray(FEATURES, backend=backend)
    layer(features, LABELS)
    layer.end_epoch()
    before = snapshot(layer.state)
    layer.eval()
    assert layer(features) is features
    assert layer(features, LABELS) is features
    layer.train()
    with pytest.raises(ValueError, match="FDSLayer needs labels in training"):
        layer(features)
    assert_identical(layer.state, before)
    with pytest.raises(TypeError, match="fds must be a FDS, got int"):
        make_layer(3, FDS)


@pytest.mark.parametrize("compile", [nnx.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.slow
def test_nnx_layer_observes_applies_and_travels_with_the_model(compile):
    @compile
    def step(layer, features):
        def total(layer, features):
            calibrated = layer(features, LABELS, mask=MASK)
            return calibrated.sum(), calibrated

        return nnx.grad(total, argnums=1, has_aux=True)(layer, features)

    layer, restored = dualutils.flax.FDSLayer(FDS, 3), dualutils.flax.FDSLayer(FDS, 3)
    assert_identical(step(layer, jnp.asarray(FEATURES))[1], FEATURES)
    assert not nnx.state(layer, nnx.Param)
    saved = serialization.to_bytes(nnx.to_pure_dict(nnx.state(layer)))
    nnx.update(restored, serialization.msgpack_restore(saved))
    restored.end_epoch()
    assert_close(step(restored, jnp.asarray(FEATURES)), (GRADIENT, CALIBRATED))


@pytest.mark.slow
def test_nnx_layer_across_devices():
    graph, variables = nnx.split(dualutils.flax.FDSLayer(FDS, 3, across=AXIS))

    def epoch(variables, batch):
        layer = nnx.merge(graph, jax.tree.map(jnp.copy, variables))
        layer(*batch[:2], mask=batch[2])
        layer.end_epoch()
        return layer.state

    assert_close(run_sharded("shard_map", epoch, variables, (FEATURES, LABELS, MASK)), LEARNED)


class LinenModel(linen.Module):
    across: str | None = None

    def setup(self):
        self.smooth = dualutils.flax.linen.FDSLayer(FDS, 3, across=self.across)

    def __call__(self, features, labels=None, **options):
        return self.smooth(features, labels, **options)

    def end_epoch(self):
        self.smooth.end_epoch()


def test_linen_init_observes_nothing():
    variables = LinenModel(AXIS).init(jax.random.key(0), FEATURES, LABELS)
    assert_identical(variables, {"fds": {"smooth": FDS.init(3)._asdict()}})


def test_linen_layer_observes_applies_and_travels_with_the_variables():
    model = LinenModel()

    @jax.jit
    def step(variables, features):
        def total(features):
            calibrated, new = model.apply(variables, features, LABELS, mask=MASK, mutable="fds")
            return calibrated.sum(), (calibrated, new)

        return jax.grad(total, has_aux=True)(features)

    _, (first, variables) = step(model.init(jax.random.key(0), FEATURES), FEATURES)
    assert_identical(first, FEATURES)
    variables = serialization.msgpack_restore(serialization.to_bytes(variables))
    _, variables = model.apply(variables, method="end_epoch", mutable="fds")
    gradient, (second, _) = step(variables, FEATURES)
    assert_close((gradient, second), (GRADIENT, CALIBRATED))


def test_linen_trains_only_when_the_collection_is_mutable():
    model, variables = LinenModel(), {"fds": {"smooth": LEARNED._asdict()}}
    assert model.apply(variables, FEATURES, LABELS) is FEATURES
    result, after = model.apply(variables, FEATURES, LABELS, deterministic=True, mutable=True)
    assert_identical((result, after), (FEATURES, variables))
    with pytest.raises(ValueError, match='"fds" collection must be mutable'):
        model.apply(variables, FEATURES, LABELS, deterministic=False)
    with pytest.raises(ValueError, match="FDSLayer needs labels in training"):
        model.apply(variables, FEATURES, mutable="fds")
    with pytest.raises(ValueError, match="none for the FDSLayer at /smooth"):
        model.apply({}, FEATURES, LABELS, mutable="fds")


def test_linen_state_returns_to_float32_after_a_cast():
    model = LinenModel()
    variables = model.init(jax.random.key(0), FEATURES)
    cast = jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, variables)
    assert_identical(*[model.apply(v, FEATURES, LABELS, mutable="fds") for v in (cast, variables)])


@pytest.mark.slow
def test_linen_layer_across_devices():
    model = LinenModel(AXIS)

    def epoch(variables, batch):
        _, variables = model.apply(variables, *batch[:2], mask=batch[2], mutable="fds")
        return model.apply(variables, method="end_epoch", mutable="fds")[1]["fds"]["smooth"]

    variables = model.init(jax.random.key(0), FEATURES)
    assert_close(run_sharded("pmap", epoch, variables, (FEATURES, LABELS, MASK)), LEARNED._asdict())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "compiled", [None, *[pytest.param(x, marks=pytest.mark.slow) for x in ("inside", "around")]]
)
def test_torch_observes_once_under_activation_checkpointing(reentrant, compiled):
    def train(call):
        layer = dualutils.torch.FDSLayer(FDS, 3)
        x, labels, mask = du.convert((FEATURES, LABELS, MASK.astype(int)), "torch")
        layer(x.requires_grad_().square(), labels)
        layer.end_epoch()
        call(lambda x: layer(x.sin(), labels, mask=mask).square(), x).sum().backward()
        return x.grad, layer.state

    def saving(function, x):
        function = (
            torch.compile(function, backend="aot_eager") if compiled == "inside" else function
        )
        return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant)

    found = train(torch.compile(saving, backend="aot_eager") if compiled == "around" else saving)
    assert_identical(found, train(lambda function, x: function(x)))
