"""Models that cannot be matched, or only with a hint. None may pass in silence."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from flax.linen import pooling
from torch import nn

import dualutils as du
from port import models
from port.models import (
    IMAGES,
    RNGS,
    TOKENS,
    VECTORS,
    FlaxNet,
    TorchNet,
    assert_faithful,
    linear,
    param,
    parameter,
)


def _language_model(net, table, dense):
    return net(lambda m, x: m.head(m.table(x)), table=table, head=dense)


def test_a_second_layer_in_flax_is_no_copy_of_one_that_torch_uses_once():
    net = TorchNet(lambda m, x: 2 * m.a(x), a=nn.Linear(4, 3))
    flax_net = FlaxNet(lambda m, x: m.a(x) + m.b(x), a=linear(4, 3), b=linear(4, 3))
    link = du.port.match(net, flax_net, VECTORS)
    assert (link.report.unmatched_flax, link.report.findings) == (["b/bias", "b/kernel"], [])

    before = np.array(flax_net.a.kernel[...])
    with pytest.raises(ValueError, match="unmatched weights"):
        link.to_flax(net, flax_net)
    np.testing.assert_array_equal(flax_net.a.kernel[...], before)


def test_weights_tied_only_in_flax_are_refused_if_torch_s_differ():
    net = _language_model(TorchNet, nn.Embedding(11, 8), nn.Linear(8, 11, bias=False))
    flax_net = FlaxNet(lambda m, x: m.table.attend(m.table(x)), table=nnx.Embed(11, 8, **RNGS))
    report = du.port.match(net, flax_net, TOKENS).report
    assert report.unmatched_torch == ["head.weight"]
    assert "Tie both, or neither" in report.hints[0]


def test_inputs_that_hide_queries_and_keys_settle_nothing():
    net, flax_net = models.transformer_pair()
    report = du.port.match(net, flax_net, TOKENS[:, :1]).report
    assert {name.split("/")[1] for name in report.unmatched_flax} == {"query", "key"}
    assert "longer or more varied inputs" in report.hints[0]


def test_an_unused_head_needs_a_hint():
    net, flax_net = models.mlp_pair()
    net = TorchNet(lambda m, x: m.body(x), body=net, spare=nn.Linear(4, 4))
    report = du.port.match(net, flax_net, VECTORS).report
    assert report.unmatched_torch == ["spare.weight", "spare.bias"]
    assert "ignore=['spare.weight', 'spare.bias']" in report.hints[0]
    assert du.port.match(net, flax_net, VECTORS, ignore=["spare"]).report.ok

    flax_net.extra = linear(4, 4)
    assert (
        "pairs={'extra/bias': 'spare.bias'}"
        in du.port.match(net, flax_net, VECTORS).report.hints[0]
    )
    assert_faithful(net, flax_net, VECTORS, pairs={"extra": "spare"})
    np.testing.assert_array_equal(flax_net.extra.kernel[...], net.spare.weight.detach().T)


def test_layers_that_run_but_are_not_returned():
    def build(net, dense, norm, heads):
        def forward(m, x):
            x = m.body(x)
            return [x, m.norm(x), *(getattr(m, name)(x) for name in heads)][0]

        return net(forward, body=dense(4, 4), norm=norm, **{name: dense(4, 2) for name in heads})

    def report(heads):
        net = build(TorchNet, nn.Linear, nn.LayerNorm(4, 1e-6), heads)
        flax_net = build(FlaxNet, linear, nnx.LayerNorm(4, **RNGS), heads)
        return du.port.match(net, flax_net, VECTORS).report

    assert report("a").ok
    assert report("ab").unmatched_flax == ["a/bias", "a/kernel", "b/bias", "b/kernel"]


def _chain(net, **layers):
    def forward(m, x):
        for name in layers:
            x = getattr(m, name)(x)
        return x

    return net(forward, **layers)


@pytest.mark.parametrize(
    ("theirs", "ours", "in_torch", "in_flax"),
    [
        ({"b": nn.Linear(6, 6)}, {"b": linear(6, 6, use_bias=False)}, ["b.bias"], []),
        ({"b": nn.Linear(6, 6, bias=False)}, {"b": linear(6, 6)}, [], ["b/bias"]),
        ({"b": nn.LayerNorm(6)}, {}, ["b.weight", "b.bias"], []),
        ({"b": nn.Linear(6, 6)}, {}, ["b.weight", "b.bias"], []),
        ({}, {"b": linear(6, 6)}, [], ["b/bias", "b/kernel"]),
    ],
    ids=["torch's bias", "Flax's bias", "torch's norm", "torch's layer", "Flax's layer"],
)
def test_only_what_one_side_lacks_is_left_over(theirs, ours, in_torch, in_flax):
    net = _chain(TorchNet, a=nn.Linear(4, 6), **theirs, c=nn.Linear(6, 5), d=nn.Linear(5, 6))
    flax_net = _chain(FlaxNet, a=linear(4, 6), **ours, c=linear(6, 5), d=linear(5, 6))
    report = du.port.match(net, flax_net, VECTORS).report
    assert (report.unmatched_torch, report.unmatched_flax) == (in_torch, in_flax), report
    assert report.hints


def test_another_width_is_not_ok():
    report = du.port.match(models.mlp_pair(12)[0], models.mlp_pair(6)[1], VECTORS).report
    assert {"0.weight", "2.weight"} <= set(report.unmatched_torch)


def _reparametrised():
    net = TorchNet(lambda m, x: m.fc(x * m.log.exp()), log=parameter(4), fc=nn.Linear(4, 2))
    return net, FlaxNet(lambda m, x: m.fc(x * m.gain), gain=param(4), fc=linear(4, 2))


def test_a_reparametrised_weight_takes_functions(tmp_path):
    net, flax_net = _reparametrised()
    assert not du.port.match(net, flax_net, VECTORS).report.ok
    link = assert_faithful(
        net, flax_net, VECTORS, pairs={"gain": ("log", np.exp, np.log)}, exact=False
    )
    with pytest.raises(ValueError, match="holds no code"):
        link.save(tmp_path / "link.json")
    with pytest.raises(ValueError, match="cannot train alike"):
        link.make_optax(net, torch.optim.SGD(net.parameters()))
    assert list(tmp_path.iterdir()) == []


def test_functions_that_only_rearrange_can_be_saved(tmp_path):
    net = TorchNet(lambda m, x: x * m.a + m.b.flip(0), a=parameter(4), b=parameter(4))
    flax_net = FlaxNet(lambda m, x: x * (m.both[0] + 2) + m.both[1] + 2, both=param(2, 4))
    pairs = {"both": (["a", "b"], lambda a, b: np.stack([a, b[::-1]]) - 2, lambda _: None)}
    assert_faithful(net, flax_net, VECTORS, pairs=pairs, exact=False).save(tmp_path / "link.json")
    moved = du.port.load(tmp_path / "link.json").to_flax(net)
    np.testing.assert_array_equal(moved["both"], flax_net.both[...])


def test_a_wrong_hint_is_not_trusted():
    net = _chain(TorchNet, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    flax_net = _chain(FlaxNet, a=linear(4, 4), b=linear(4, 4))
    assert not du.port.match(net, flax_net, VECTORS, pairs={"a": "b", "b": "a"}).report.ok


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"pairs": {"gian": "log"}}, ValueError, "not in the Flax model; the closest are gain"),
        ({"pairs": {"gain": "lag"}}, ValueError, "not in the torch model"),
        ({"pairs": {"gain": ("log", np.exp, np.exp)}}, ValueError, "inverse does not undo"),
        ({"pairs": {"gain": ("log", np.diag, np.diag)}}, ValueError, r"gives shape \(4, 4\)"),
        ({"pairs": {"gain": ("log", np.exp)}}, ValueError, "forward, inverse"),
        ({"pairs": ["gain"]}, TypeError, "pairs must map"),
        ({"ignore": ["absent"]}, ValueError, "not in either model"),
        ({"variables": {}}, TypeError, "variables is for Linen"),
        ({"torch_call": lambda m, x: [m(x), x]}, ValueError, "returns 2 arrays"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        du.port.match(*_reparametrised(), VECTORS, **arguments)


def test_bad_models_and_inputs():
    net, flax_net = models.mlp_pair()
    with pytest.raises(TypeError, match=r"torch_model must be a torch\.nn\.Module"):
        du.port.match(flax_net, net, VECTORS)
    with pytest.raises(TypeError, match="needs variables="):
        du.port.match(net, linen.Dense(3), VECTORS)
    with pytest.raises(TypeError, match="needs example inputs"):
        du.port.match(net, flax_net)
    with pytest.raises(TypeError, match=r"inputs\[1\] must be an array"):
        du.port.match(net, flax_net, VECTORS, True)
    with pytest.raises(ValueError, match="no values yet"):
        du.port.match(net.to("meta"), flax_net, VECTORS)


def test_a_frozen_table_that_flax_computes():
    table = np.sin(np.arange(4, dtype=np.float32))
    frozen = nn.Parameter(torch.tensor(table), requires_grad=False)
    net = TorchNet(lambda m, x: m.fc(x + m.table), table=frozen, fc=nn.Linear(4, 2))
    flax_net = FlaxNet(lambda m, x: m.fc(x + jnp.sin(jnp.arange(4))), fc=linear(4, 2))
    assert du.port.match(net, flax_net, VECTORS).report.ok


@pytest.mark.parametrize("failing", [None, "torch_call", "flax_call"])
def test_matching_changes_nothing(failing):
    net, flax_net = models.cnn_pair()
    flax_net.train()
    calls = (
        {failing: lambda model, x: (model(x) if torch.is_tensor(x) else 0) + 1 // 0}
        if failing
        else {}
    )

    def everything():
        graph, state = nnx.split(flax_net)
        modes = [(m.training, len(m._forward_hooks), "forward" in vars(m)) for m in net.modules()]
        flags = torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.enabled
        others = torch.is_grad_enabled(), pooling.pool, jax.config.jax_default_matmul_precision
        arrays = [*net.state_dict().values(), torch.get_rng_state(), *jax.tree.leaves(state)]
        return graph, modes, flags, others, [np.asarray(x).tobytes() for x in arrays]

    before, images = everything(), copy.deepcopy(IMAGES)
    if failing:
        with pytest.raises(ZeroDivisionError):
            du.port.match(net, flax_net, images, **calls)
    else:
        du.port.match(net, flax_net, images)
    assert everything() == before
    np.testing.assert_array_equal(images, IMAGES)


def test_another_width_is_told_by_its_shapes_and_not_blamed_on_the_activation(tmp_path):
    net = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    wide = FlaxNet(lambda m, x: m.head(nnx.relu(m.body(x))), body=linear(4, 7), head=linear(7, 3))
    link = du.port.match(net, wide, VECTORS)
    report = link.report
    assert (bool(report), report.findings) == (False, [])
    assert repr(report) == str(report)
    assert "0.weight (6, 4)" in str(report)
    assert "body/kernel (4, 7)" in str(report)
    link.save(tmp_path / "link.json")
    assert str(du.port.load(tmp_path / "link.json").report) == str(report)
    assert du.port.Report(0.0)


def test_swapped_models_are_told_apart():
    with pytest.raises(
        TypeError, match=r"got flax\.nnx\..*Sequential\. The torch model comes first"
    ):
        du.port.match(nnx.Sequential(), nn.Sequential(), VECTORS)
    with pytest.raises(TypeError, match=r"got torch\.nn\..*Sequential"):
        du.port.match(nn.Sequential(), nn.Sequential(), VECTORS)
