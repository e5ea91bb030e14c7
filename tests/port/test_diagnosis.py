"""Planted differences, each of which must be named once, with its fix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn import functional as F

import dualutils as du
from port.models import (
    IMAGES,
    RNGS,
    SEQUENCES,
    VECTORS,
    FlaxNet,
    TorchNet,
    conv,
    flax_attention,
    linear,
    normal,
    torch_attention,
)

pytestmark = pytest.mark.slow

EVEN, ODD = normal(2, 3, 16, 16), normal(2, 3, 13, 13)
FAITHFUL = {
    "padding": 1,
    "momentum": 0.9,
    "use_running_average": True,
    "pool_padding": ((1, 1), (1, 1)),
    "count_include_pad": True,
    "epsilon": 1e-5,
    "heads": 2,
    "scale": None,
    "is_causal": True,
    "activation": functools.partial(nnx.gelu, approximate=False),
    "gate": nnx.silu,
    "deterministic": True,
}


def _torch_net():
    def forward(m, x):
        x = F.max_pool2d(m.bn(m.stem(x)).relu(), 3, 2, 1)
        x = m.embed(F.avg_pool2d(m.mix(x), 3, 1, 1)).flatten(2).mT
        x = x + m.proj(torch_attention(*m.qkv(m.ln1(x)).chunk(3, -1), is_causal=True))
        x = x + m.fc2(m.drop(F.gelu(m.fc1(m.ln2(x)))))
        return m.head(x + m.down(F.silu(m.gate(x)) * m.up(x)))

    dense = ["proj", "fc1", "fc2", "gate", "up", "down", "head"]
    return TorchNet(
        forward,
        stem=nn.Conv2d(3, 4, 3, 2, 1),
        bn=nn.BatchNorm2d(4),
        mix=nn.Conv2d(4, 4, 1),
        embed=nn.Conv2d(4, 8, 1),
        ln1=nn.LayerNorm(8),
        ln2=nn.LayerNorm(8),
        qkv=nn.Linear(8, 24),
        drop=nn.Dropout(0.1),
        **{name: nn.Linear(8, 8) for name in dense},
    )


def _flax_net(**faults):
    s = FAITHFUL | faults

    def forward(m, x):
        x = nnx.max_pool(nnx.relu(m.norm_0(m.conv_0(x))), (3, 3), (2, 2), s["pool_padding"])
        x = nnx.avg_pool(m.dense_0(x), (3, 3), (1, 1), "SAME", s["count_include_pad"])
        x = m.dense_1(x).reshape(2, -1, 8)
        y = m.norm_1(x)
        settings = {key: s[key] for key in ("heads", "scale", "is_causal")}
        x = x + m.o(flax_attention(m.q(y), m.k(y), m.v(y), **settings))
        x = x + m.dense_3(m.dropout(s["activation"](m.dense_2(m.norm_2(x)))))
        return m.dense_7(x + m.dense_6(m.dense_5(x) * s["gate"](m.dense_4(x))))

    statistics = {key: s[key] for key in ("momentum", "use_running_average")}
    return FlaxNet(
        forward,
        conv_0=conv(3, 4, strides=2, padding=s["padding"]),
        norm_0=nnx.BatchNorm(4, **statistics, **RNGS),
        dense_0=linear(4, 4),
        dense_1=linear(4, 8),
        norm_1=nnx.LayerNorm(8, epsilon=s["epsilon"], **RNGS),
        norm_2=nnx.LayerNorm(8, epsilon=1e-5, **RNGS),
        dropout=nnx.Dropout(0.1, deterministic=s["deterministic"], **RNGS),
        **{name: linear(8, 8) for name in [*"qkvo", *(f"dense_{i}" for i in range(2, 8))]},
    )


def _findings(x=EVEN, **faults):
    report = du.port.match(_torch_net().eval(), _flax_net(**faults), x).report
    assert not report.unmatched_torch + report.unmatched_flax, report
    assert report.ok == (not report.findings)
    return report.findings


def test_a_faithful_port_has_no_findings_but_notes_what_cannot_be_carried():
    report = du.port.match(_torch_net(), _flax_net(), EVEN).report
    assert report.ok, report
    assert "running variance is unbiased" in report.notes[0]
    assert "random streams cannot be carried" in report.notes[1]


@pytest.mark.parametrize(
    ("fault", "layers", "words"),
    [
        ({"padding": "SAME"}, "stem conv_0", "SAME pads (0, 1), torch pads (1, 1). Use padding=1."),
        ({"momentum": 0.1}, "bn norm_0", "Use momentum=0.9."),
        ({"use_running_average": False}, "bn norm_0", "use_running_average=True"),
        ({"pool_padding": "SAME"}, "mix dense_0", "Use padding=((1, 1), (1, 1))."),
        ({"count_include_pad": False}, "embed dense_1", "Use count_include_pad=True."),
        ({"epsilon": 1e-6}, "ln1 norm_1", "Use epsilon=1e-05."),
        ({"heads": 4}, "proj o", "Use num_heads=2."),
        ({"scale": 1.0}, "proj o", "Multiply the queries by 0.5."),
        ({"is_causal": False}, "proj o", "Pass a causal mask."),
        ({"activation": nnx.gelu}, "fc2 dense_3", "Use gelu(x, approximate=False)."),
        ({"activation": nnx.relu}, "fc2 dense_3", "applies ReLU where torch applies exact GELU"),
        ({"gate": nnx.sigmoid}, "down dense_6", "Use jax.nn.silu."),
        ({"deterministic": False}, "drop dropout", "deterministic=True"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_one_difference(fault, layers, words):
    (finding,) = _findings(**fault)
    assert f"{finding.torch_layer} {finding.flax_layer}" == layers
    assert words in finding.cause


def test_five_differences_give_five_findings_in_order():
    faults = {"padding": "SAME", "momentum": 0.99, "epsilon": 1e-6, "is_causal": False}
    findings = _findings(**faults, activation=nnx.gelu)
    assert [finding.torch_layer for finding in findings] == ["stem", "bn", "ln1", "proj", "fc2"]


@pytest.mark.parametrize("seed", [1, 2])
def test_the_findings_do_not_depend_on_the_initial_weights(seed):
    torch.manual_seed(seed)  # Each gives one of the two models a bias that is all positive.
    (finding,) = _findings(scale=1.0)
    assert "Multiply the queries by 0.5." in finding.cause
    findings = _findings(padding="SAME", momentum=0.99, epsilon=1e-6, is_causal=False)
    assert [finding.torch_layer for finding in findings] == ["stem", "bn", "ln1", "proj"]


def test_the_signs_of_the_real_weights_do_not_change_a_finding():
    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, 1e-6), nn.Tanh(), nn.Linear(4, 2))
    parts = {"a": linear(4, 4), "norm": nnx.LayerNorm(4, **RNGS), "b": linear(4, 2)}
    flax_net = FlaxNet(lambda m, x: m.b(nnx.relu(m.norm(m.a(x)))), **parts)
    findings = []
    for value in (0.1, -0.1):
        for x in net.parameters():
            nn.init.constant_(x, value)
        findings += du.port.match(net, flax_net, VECTORS).report.findings
    positive, negative = findings
    assert positive == negative


@pytest.mark.parametrize("order", ["qkv", "kqv"])
@pytest.mark.parametrize("fault", [{"scale": 1.0}, {"is_causal": True}], ids=["scale", "mask"])
def test_a_fault_in_attention_does_not_swap_queries_and_keys(fault, order):
    def torch_forward(m, x):
        return m.proj(torch_attention(*m.qkv(x).chunk(3, -1)))

    def flax_forward(m, x):
        return m.o(flax_attention(**{name: getattr(m, name)(x) for name in order}, **fault))

    net = TorchNet(torch_forward, qkv=nn.Linear(8, 24), proj=nn.Linear(8, 8))
    flax_net = FlaxNet(flax_forward, **{name: linear(8, 8) for name in "qkvo"})
    # Where the tokens are alike, the output says little about which is which.
    link = du.port.match(net, flax_net, normal(8, seed=1) + SEQUENCES / 10)
    (finding,) = link.report.findings
    assert ("queries by 0.5." if "scale" in fault else "Remove the causal mask.") in finding.cause
    moved = link.accept_findings().to_flax(net)
    np.testing.assert_array_equal(moved["q"]["kernel"], net.qkv.weight.detach()[:8].T)


@pytest.mark.parametrize(
    ("sign", "function"), [(1, lambda x: x * x), (-1, lambda x: x / 4)], ids=["square", "quarter"]
)
def test_arithmetic_on_values_of_one_sign_is_no_activation(sign, function):
    flax_net = FlaxNet(lambda m, x: m.fc(function(x)), fc=linear(4, 2))
    (finding,) = du.port.match(nn.Linear(4, 2), flax_net, sign * np.abs(VECTORS)).report.findings
    assert "ReLU" not in finding.cause


def test_an_odd_size_does_not_hide_same_padding():
    stem, pool = _findings(ODD, padding="SAME", pool_padding="SAME")
    assert "at sizes that the stride divides" in stem.cause
    assert "max_pool" in pool.cause


def test_a_transposed_convolution_with_flax_defaults():
    net, flax_net = nn.ConvTranspose2d(3, 2, 3, 2, 1, 1), nnx.ConvTranspose(3, 2, (3, 3), 2, **RNGS)
    (finding,) = du.port.match(net, flax_net, IMAGES).report.findings
    assert "padding=((1, 2), (1, 2)), and transpose_kernel=True" in finding.cause
    fixed = {"padding": ((1, 2), (1, 2)), "transpose_kernel": True}
    assert du.port.match(net, nnx.ConvTranspose(3, 2, (3, 3), 2, **fixed, **RNGS), IMAGES).report.ok


def test_a_fault_on_the_residual_stream_is_reported_without_its_echoes():
    def build(net, dense, norm, scale):
        def forward(m, x):
            x = m.embed(x) * scale
            for i in range(3):
                x = x + getattr(m, f"fc{i}")(getattr(m, f"norm{i}")(x))
            return m.head(x)

        parts = {name: dense(8, 8) for name in ("embed", "fc0", "fc1", "fc2", "head")}
        return net(forward, **parts, **{f"norm{i}": norm() for i in range(3)})

    net = build(TorchNet, nn.Linear, lambda: nn.LayerNorm(8, 1e-6), 4)
    flax_net = build(FlaxNet, linear, lambda: nnx.LayerNorm(8, **RNGS), 1)
    (finding,) = du.port.match(net, flax_net, SEQUENCES).report.findings
    assert finding.torch_layer == "fc1"  # The norm hides the scale from fc0.


def test_a_missing_factor_is_measured():
    net = TorchNet(lambda m, x: m.b(m.a(x) * 4), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    flax_net = FlaxNet(lambda m, x: m.b(m.a(x)), a=linear(4, 4), b=linear(4, 2))
    (finding,) = du.port.match(net, flax_net, VECTORS).report.findings
    assert "Multiply it by 4." in finding.cause
    assert finding.error == pytest.approx(0.75)


def test_a_subclass_with_its_own_forward_is_no_difference():
    class Shifted(nn.Embedding):
        def forward(self, tokens):
            return 2 * super().forward(tokens + 2)

    flax_net = FlaxNet(lambda m, x: 2 * m.table(x + 2), table=nnx.Embed(6, 6, **RNGS))
    assert du.port.match(Shifted(6, 6), flax_net, np.arange(4)).report.ok


def test_linen_in_training_mode_is_named_and_still_paired():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train=True):
            x = linen.BatchNorm(not train, momentum=0.9)(linen.Dense(4)(x))
            return linen.Dense(2)(linen.Dropout(0.5)(x, deterministic=not train))

    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
    variables = jax.eval_shape(
        functools.partial(Net().init, train=False), jax.random.key(0), VECTORS
    )
    assert du.port.match(net, Net(), VECTORS, variables=variables).report.ok  # Both train.
    report = du.port.match(net.eval(), Net(), VECTORS, variables=variables).report
    assert [finding.flax_layer for finding in report.findings] == ["BatchNorm_0", "Dropout_0"]
    assert report.error < 1e-5


def test_dropout_that_torch_leaves_on():
    net = TorchNet(lambda m, x: F.dropout(m.fc(x)), fc=nn.Linear(4, 4))
    state = torch.get_rng_state()
    (finding,) = du.port.match(net, linear(4, 4), VECTORS).report.findings
    assert "training=self.training" in finding.cause
    assert torch.equal(torch.get_rng_state(), state)


def test_the_real_weights_are_verified():
    net = TorchNet(lambda m, x: m.fc(x).clamp(max=50), fc=nn.Linear(4, 4))
    flax_net = FlaxNet(lambda m, x: jnp.minimum(m.fc(x), 60), fc=linear(4, 4))
    assert du.port.match(net, flax_net, VECTORS).report.ok
    net.fc.bias.data += 100
    (finding,) = du.port.match(net, flax_net, VECTORS).report.findings
    assert "differ on the real ones" in finding.cause


def test_the_report_prints_as_a_table():
    lines = str(du.port.match(_torch_net(), _flax_net(padding="SAME"), EVEN).report).splitlines()
    assert lines[0].startswith("torch and Flax differ.")
    assert lines[2].split() == ["torch", "Flax", "error", "cause"]
    assert lines[3].split()[:2] == ["stem", "conv_0"]


@pytest.mark.parametrize("where", ["a later cast", "bfloat16", "float16"])
@pytest.mark.parametrize("in_torch", ["none", "tanh"])
def test_half_precision_does_not_hide_the_wrong_gelu(where, in_torch):
    net = nn.Sequential(nn.Linear(8, 8), nn.GELU(in_torch), *(nn.Linear(8, 8) for _ in range(3)))

    def findings(approximate):
        dtype = None if where == "a later cast" else where
        flax_net = FlaxNet(
            lambda m, x: m.d(m.c(m.b(nnx.gelu(m.a(x), approximate))).astype(jnp.bfloat16)),
            **{name: linear(8, 8, dtype=dtype) for name in "abcd"},
        )
        return du.port.match(net, flax_net, SEQUENCES).report.findings

    assert findings(in_torch == "tanh") == []
    (finding,) = findings(in_torch != "tanh")
    assert f"approximate={in_torch == 'tanh'}" in finding.cause
