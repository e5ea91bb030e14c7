"""Moving weights between containers, and link files."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

import dualutils as du
import dualutils.flax
import dualutils.torch
from port import models
from port.models import IMAGES, SEQUENCES, TOKENS, VECTORS, channels_last, randomise

SAMPLE = Path(__file__).parents[1] / "data" / "link-v1.json"


@pytest.fixture(scope="module")
def link():
    return du.port.match(*models.cnn_pair(), IMAGES)


@pytest.fixture
def net():
    return randomise(models.cnn_pair()[0]).eval()


@pytest.fixture
def flax_net():
    return models.cnn_pair()[1]


def _assert_agree(net, flax_net):
    expected = net(torch.from_numpy(IMAGES)).detach()
    np.testing.assert_allclose(flax_net(channels_last(IMAGES)), expected, atol=1e-5)


def _assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_every_kind_of_source_gives_the_same(link, net):
    expected, state = link.to_flax(net), net.state_dict()
    wrapped = {f"module._orig_mod.{name}": x for name, x in state.items()}
    for source in (state, du.convert(state, "numpy"), wrapped, nn.DataParallel(net)):
        _assert_equal(link.to_flax(source), expected)


def test_a_tree_is_only_a_template(link, net, flax_net):
    template = nnx.state(flax_net)
    before = jax.tree.map(np.array, template)
    filled = link.to_flax(net, template)
    _assert_equal(template, before)
    _assert_agree(net, nnx.merge(nnx.graphdef(flax_net), filled))

    blank = models.cnn_pair()[0].state_dict()
    back = link.to_torch(filled, blank)
    torch.testing.assert_close(back, net.state_dict(), rtol=0, atol=0)
    assert not torch.equal(blank["fc.weight"], back["fc.weight"])


def test_the_two_models_share_no_memory(link, net, flax_net):
    link.to_flax(net, flax_net)
    before = jax.tree.map(np.array, nnx.state(flax_net))
    randomise(net, seed=5)
    _assert_equal(nnx.state(flax_net), before)


def test_a_sharded_target_keeps_its_sharding_and_dtype(link, net, flax_net):
    mesh = Mesh(np.array(jax.devices()[:4]), ["x"])
    rows = NamedSharding(mesh, PartitionSpec("x"))
    flax_net.head.kernel = nnx.Param(jax.device_put(flax_net.head.kernel[...], rows))
    flax_net.norm.var = nnx.BatchStat(jax.device_put(jnp.ones(4, jnp.bfloat16), rows))
    assert du.port.match(net, flax_net, IMAGES).report.ok
    link.to_flax(net, flax_net)
    assert flax_net.head.kernel[...].sharding == flax_net.norm.var[...].sharding == rows
    assert flax_net.norm.var[...].dtype == jnp.bfloat16
    assert torch.equal(link.to_torch(flax_net, copy.deepcopy(net)).fc.weight, net.fc.weight)

    def describe(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

    filled = link.to_flax(net, jax.tree.map(describe, nnx.state(flax_net)))
    assert filled["head"]["kernel"][...].sharding == rows


def test_large_weights_and_channels_last_tensors():
    net = nn.Sequential(nn.Conv2d(170, 200, 3), nn.Flatten(), nn.Linear(800, 333))
    flax_net = models.FlaxNet(
        lambda m, x: m.b(m.a(x).reshape(1, -1)),
        a=models.conv(170, 200, padding="VALID"),
        b=models.linear(800, 333),
    )
    net.to(memory_format=torch.channels_last)
    models.assert_faithful(net, flax_net, models.normal(1, 170, 4, 4), images=True)


def test_linen_boxes_and_bare_parameter_trees():
    init = linen.with_partitioning(linen.initializers.zeros, (None, "x"))
    module, net = linen.Dense(4, kernel_init=init), nn.Linear(4, 4)
    variables = jax.eval_shape(module.init, jax.random.key(0), VECTORS)
    link = du.port.match(net, module, VECTORS, variables=variables)
    kernel = link.to_flax(net, variables["params"])["kernel"]
    assert kernel.names == (None, "x")
    np.testing.assert_array_equal(kernel.value, net.weight.detach().T)


@pytest.mark.slow
def test_gradients_move_like_weights():
    net, flax_net = models.transformer_pair()
    link = du.port.match(net, flax_net, TOKENS)
    net(torch.from_numpy(TOKENS)).square().mean().backward()
    step = nnx.jit(nnx.grad(lambda model: jnp.square(model(TOKENS)).mean()))
    expected = step(link.to_flax(net, flax_net))
    moved = link.to_flax({name: x.grad for name, x in net.named_parameters()}, expected)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), moved, expected)


def test_the_gradient_of_summed_biases_is_not_summed():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.RNN(linen.SimpleCell(8))(x)

    net = models.TorchNet(lambda m, x: m.rnn(x)[0], rnn=nn.RNN(8, 8, batch_first=True))
    variables = jax.eval_shape(Net().init, jax.random.key(0), SEQUENCES)
    link = du.port.match(net, Net(), SEQUENCES, variables=variables)
    net(torch.from_numpy(SEQUENCES)).sum().backward()
    theirs = {name: x.grad for name, x in net.named_parameters()}
    ours = jax.jit(jax.grad(lambda v: Net().apply(v, SEQUENCES).sum()))(
        link.to_flax(net, variables)
    )
    torch.testing.assert_close(link.to_torch(ours, theirs, gradients=True), theirs)
    moved = link.to_flax(theirs, ours, gradients=True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), moved, ours)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("fc.bias"), "source lacks fc.bias"),
        (lambda state: state.update({"fc.bias": torch.ones(6)}), r"link was made for \(5,\)"),
        (
            lambda state: state.update(extra=torch.ones(1)),
            "has extra, which the link's torch model",
        ),
        (lambda state: state.update({"fc.bias": torch.ones(5, device="meta")}), "has no values"),
        (lambda state: state.clear(), "holds none of them"),
    ],
)
def test_a_source_that_does_not_fit_writes_nothing(link, net, flax_net, change, message):
    state, before = net.state_dict(), nnx.state(flax_net)
    before = jax.tree.map(np.array, before)
    change(state)
    with pytest.raises(ValueError, match=message):
        link.to_flax(state, flax_net)
    _assert_equal(nnx.state(flax_net), before)


def test_a_target_that_does_not_fit_is_left_alone(link, net, flax_net):
    before = net.stem.weight.clone()
    net.fc.bias = None
    with pytest.raises(ValueError, match=r"target lacks fc\.bias"):
        link.to_torch(flax_net, net)
    assert torch.equal(net.stem.weight, before)
    with pytest.raises(ValueError, match="meta device"):
        link.to_torch(flax_net, models.cnn_pair()[0].to("meta"))


def test_tied_weights_need_one_name_and_must_be_equal():
    net = models.TorchNet(lambda m, x: m.b(m.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    net.b = net.a
    link = du.port.match(
        net, models.FlaxNet(lambda m, x: m.a(m.a(x)), a=models.linear(4, 4)), VECTORS
    )
    state = net.state_dict()
    _assert_equal(link.to_flax({k: x for k, x in state.items() if "b." in k}), link.to_flax(net))
    with pytest.raises(ValueError, match="its copies differ"):
        link.to_flax({**state, "b.bias": torch.zeros(4)})


def test_a_link_with_findings_moves_only_once_they_are_accepted(net, flax_net, tmp_path):
    flax_net.norm.momentum = 0.99
    link = du.port.match(net, flax_net, IMAGES)
    link.save(tmp_path / "link.json")
    link.accept_findings().save(tmp_path / "accepted.json")
    for refusing in (link, du.port.load(tmp_path / "link.json")):
        with pytest.raises(ValueError, match=r"(?s)accept_findings.*momentum=0\.9"):
            refusing.to_flax(net, flax_net)
    _assert_agree(net, du.port.load(tmp_path / "accepted.json").to_flax(net, flax_net))


def test_a_link_of_version_1_with_findings_goes_on_as_saved(net, flax_net):
    with pytest.warns(UserWarning, match="momentum=0.9"):
        link = du.port.load(SAMPLE.with_stem("link-v1-findings"))
    _assert_agree(net, link.to_flax(net, flax_net))


def test_a_link_that_a_release_pickled_goes_on_as_saved(net, flax_net, tmp_path):
    link = pickle.loads(SAMPLE.with_name("link-0.2.0.pickle").read_bytes())
    assert "momentum=0.9" in str(link.report)
    _assert_agree(net, link.to_flax(net, flax_net))
    link.save(tmp_path / "link.json")
    _assert_equal(du.port.load(tmp_path / "link.json").to_flax(net), link.to_flax(net))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_link_that_an_editor_or_a_json_tool_saved_again(encoding, tmp_path):
    scale = models.FlaxNet(lambda m, x: x * (1 + m.a), a=models.param(4))
    net = models.TorchNet(lambda m, x: x * m.a, a=models.parameter(4))
    path = tmp_path / "link.json"
    du.port.match(net, scale, VECTORS).save(path)
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    assert '"shift": -1.0' in text
    path.write_text(text.replace("-1.0", "-1"), encoding, newline="\r\n")
    np.testing.assert_array_equal(du.port.load(path).to_flax(net)["a"], net.a.detach() - 1)


AVERAGES = {
    "decay": lambda: {"ema": 0.5},
    "averaged buffers": lambda: {"ema": du.ema.EMA(0.9, warmup=True), "buffers": "average"},
    "power": lambda: {"ema": du.ema.PowerEMA(0.1)},
    "swa": lambda: {"ema": du.ema.SWA()},
    "post hoc": lambda: {"ema": du.ema.PostHocEMA((0.05, 0.2))},
}


@pytest.mark.parametrize("settings", AVERAGES.values(), ids=AVERAGES)
def test_an_average_goes_on_as_if_it_had_not_moved(link, net, flax_net, settings):
    ema, flax_ema = du.torch.ModelEMA(net, **settings()), du.flax.ModelEMA(flax_net, **settings())
    for seed in range(3):
        ema.update(randomise(net, seed))
    assert link.to_flax(ema, flax_ema) is flax_ema
    ema.update(randomise(net, 3))
    flax_ema.update(link.to_flax(net, flax_net))
    _assert_agree(ema.module, flax_ema.module)
    back = link.to_torch(flax_ema, du.torch.ModelEMA(net, **settings()))
    torch.testing.assert_close(back.state_dict(), ema.state_dict())


def test_an_average_of_only_the_trainable_weights(link, net, flax_net):
    net.stem.requires_grad_(False)
    ema = du.torch.ModelEMA(net, 0.5, trainable_only=True)
    with pytest.raises(ValueError, match=r"source lacks stem\.weight"):
        link.to_flax(ema, du.flax.ModelEMA(flax_net, 0.5))
    trainable = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("conv_0")))
    flax_ema = du.flax.ModelEMA(link.to_flax(net, flax_net), 0.5, trainable_only=trainable)
    randomise(net.fc, 4)
    ema.update(net)
    _assert_agree(ema.module, link.to_flax(ema, flax_ema).module)
    with pytest.raises(ValueError, match="compare trainable_only"):
        link.to_flax(du.torch.ModelEMA(net, 0.5), flax_ema)


def test_an_average_of_a_users_own(link, net, flax_net):
    class State(NamedTuple):
        average: Any
        previous: Any
        step: Any

    class Lagged:
        def init(self, params):
            start = du.ema.EMA().init(params)
            return State(start.average, du.ema.EMA().init(params).average, start.step)

        def update(self, state, params):
            return State(state.previous, du.ema.EMA().init(params).average, state.step + 1)

    ema, flax_ema = du.torch.ModelEMA(net, Lagged()), du.flax.ModelEMA(flax_net, Lagged())
    ema.update(randomise(net, 3))
    link.to_flax(ema, flax_ema)
    ema.update(randomise(net, 4))
    flax_ema.update(link.to_flax(net, flax_net))
    _assert_agree(ema.module, flax_ema.module)


def test_an_average_fills_a_model_but_not_another_kind_of_average(link, net, flax_net):
    ema = du.torch.ModelEMA(net, du.ema.PostHocEMA((0.05, 0.2)))
    _assert_agree(ema.module, link.to_flax(ema.state_dict(), flax_net))
    with pytest.raises(ValueError, match="different kinds"):
        link.to_flax(ema, du.flax.ModelEMA(flax_net))
    with pytest.raises(TypeError, match="only another average"):
        link.to_flax(net, du.flax.ModelEMA(flax_net))


def test_an_average_moves_into_a_plain_ema_state(link, net, flax_net):
    ema = du.torch.ModelEMA(net, 0.5)
    ema.update(net)
    state = link.to_flax(ema, du.ema.EMA(0.5).init(nnx.state(flax_net, nnx.Param)))
    assert int(state.step) == 1
    np.testing.assert_array_equal(state.average["head"]["bias"][...], net.fc.bias.detach())


def test_a_saved_link_is_the_same_link(link, net, tmp_path):
    link.save(tmp_path / "link.json")
    loaded = du.port.load(tmp_path / "link.json")
    assert loaded.report == link.report
    _assert_equal(loaded.to_flax(net), link.to_flax(net))


def test_the_stored_sample_still_converts(net, flax_net):
    _assert_agree(net, du.port.load(SAMPLE).to_flax(net, flax_net))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-40], "is damaged, or is not a link file"),
        (lambda text: "[1]", "is not a link file"),
        (lambda text: text.replace('"offset": 0', '"offset": 1', 1), "checksum is wrong"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "of version 3"),
    ],
)
def test_a_damaged_file(change, message, tmp_path):
    (tmp_path / "link.json").write_text(change(SAMPLE.read_text()))
    with pytest.raises(ValueError, match=message):
        du.port.load(tmp_path / "link.json")


_WITHOUT_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "flax", "optax"]))
import dualutils as du

link = du.port.load(sys.argv[1])
moved = link.to_flax(du.checkpoint.load("net.safetensors"))
du.checkpoint.save("back.safetensors", link.to_torch(moved))
try:
    du.port.match(None, None)
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_loaded_link_needs_no_framework(net, tmp_path):
    state = {name: x for name, x in net.state_dict().items() if x.is_floating_point()}
    du.checkpoint.save(tmp_path / "net.safetensors", du.convert(state, "numpy"))
    command = [sys.executable, "-c", _WITHOUT_FRAMEWORKS, SAMPLE]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "port.match needs" in result.stdout, result.stderr
    back = du.checkpoint.load(tmp_path / "back.safetensors", backend="torch")
    torch.testing.assert_close(back, state, rtol=0, atol=0)
