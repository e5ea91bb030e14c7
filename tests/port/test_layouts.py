"""Pairs that compute the same, with their weights held in different ways."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn import functional as F

import dualutils as du
from port import models
from port.models import (
    IMAGES,
    RNGS,
    SEQUENCES,
    TOKENS,
    VECTORS,
    FlaxNet,
    TorchNet,
    assert_faithful,
    conv,
    flax_attention,
    linear,
    param,
    parameter,
    torch_attention,
)


def test_flatten_order_and_batch_norm():
    net, flax_net = models.cnn_pair()
    assert_faithful(net, flax_net, IMAGES, images=True)
    by_hand = net.fc.weight.detach().reshape(5, 4, 3, 3).permute(2, 3, 1, 0).reshape(36, 5)
    np.testing.assert_array_equal(flax_net.head.kernel[...], by_hand)
    np.testing.assert_array_equal(flax_net.norm.var[...], net.bn.running_var)


@pytest.mark.parametrize("x", [models.normal(2, 3, 3, 3), np.ones((1, 3, 3, 3), np.float32)])
def test_square_kernels_on_a_cube(x):
    net = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Flatten(), nn.Linear(27, 27))
    flax_net = FlaxNet(lambda m, x: m.b(m.a(x).reshape(-1, 27)), a=conv(3, 3), b=linear(27, 27))
    assert_faithful(net, flax_net, x, images=True)


def test_flattened_features_joined_with_others():
    net = TorchNet(
        lambda m, x: m.fc(torch.cat([x.mean((2, 3)), m.conv(x).flatten(1)], 1)),
        conv=nn.Conv2d(3, 2, 3),
        fc=nn.Linear(35, 2),
    )
    flax_net = FlaxNet(
        lambda m, x: m.b(jnp.concatenate([x.mean((1, 2)), m.a(x).reshape(2, -1)], 1)),
        a=conv(3, 2, padding="VALID"),
        b=linear(35, 2),
    )
    assert_faithful(net, flax_net, IMAGES, images=True)


def test_unflatten_order_in_a_generator():
    net = nn.Sequential(
        nn.Linear(4, 24), nn.BatchNorm1d(24), nn.Unflatten(1, (4, 2, 3)), nn.Conv2d(4, 1, 2)
    )
    flax_net = FlaxNet(
        lambda m, x: m.c(m.b(m.a(x)).reshape(-1, 2, 3, 4)).transpose(0, 3, 1, 2),
        a=linear(4, 24),
        b=nnx.BatchNorm(24, momentum=0.9, use_running_average=True, **RNGS),
        c=conv(4, 1, (2, 2), padding="VALID"),
    )
    assert_faithful(net, flax_net, VECTORS)


def _split(x, layout):
    """q, k and v from a fused projection, in either framework."""
    if layout == "by head":
        heads = x.reshape(*x.shape[:2], 2, 3, 4)
        return [heads[:, :, :, i].reshape(*x.shape[:2], 8) for i in range(3)]
    return [x[..., 8 * layout.index(part) :][..., :8] for part in "qkv"]


def _attention(net, dense, attend, layout):
    if layout.startswith("apart"):

        def forward(m, x):
            parts = {part: getattr(m, f"p{i}")(x) for i, part in enumerate(layout[-3:])}
            return m.out(attend(parts["q"], parts["k"], parts["v"]))

        return net(forward, **{f"p{i}": dense(8, 8) for i in range(3)}, out=dense(8, 8))
    return net(
        lambda m, x: m.out(attend(*_split(m.fused(x), layout))), fused=dense(8, 24), out=dense(8, 8)
    )


@pytest.mark.parametrize(
    ("in_torch", "in_flax"),
    [
        ("apart qkv", "apart kvq"),
        ("qkv", "apart vqk"),
        ("by head", "apart qkv"),
        ("apart qkv", "kqv"),
        ("apart kqv", "by head"),
        ("qkv", "by head"),
        ("qkv", "vkq"),
    ],
)
@pytest.mark.slow
def test_fused_attention(in_torch, in_flax):
    net = _attention(TorchNet, nn.Linear, torch_attention, in_torch)
    assert_faithful(net, _attention(FlaxNet, linear, flax_attention, in_flax), SEQUENCES)


@pytest.mark.slow
def test_rotary_embeddings_that_pair_other_features():
    angles = np.outer(np.arange(5), [1.0, 0.3])[:, None].astype(np.float32)

    def by_halves(x):
        a, b = x.unflatten(-1, (2, 4)).chunk(2, -1)
        cos, sin = torch.tensor(np.cos(angles)), torch.tensor(np.sin(angles))
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).flatten(2)

    def by_neighbours(x):
        a, b = (x.reshape(2, 5, 2, 4)[..., i::2] for i in range(2))
        cos, sin = np.cos(angles), np.sin(angles)
        return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)

    def rotary(attend, turn):
        return lambda q, k, v: attend(turn(q), turn(k), v)

    def numbered(net, dense, attend):
        """Names, shapes and siblings are all alike, so one block's order misleads the next."""

        def forward(m, x):
            x = m.p3(attend(m.p0(x), m.p1(x), m.p2(x)))
            return m.p7(m.p4(x) * m.p5(x) ** 2 + m.p6(x))

        return net(forward, **{f"p{i}": dense(8, 8) for i in range(8)})

    net = numbered(TorchNet, nn.Linear, rotary(torch_attention, by_halves))
    flax_net = numbered(FlaxNet, linear, rotary(flax_attention, by_neighbours))
    assert_faithful(net, flax_net, SEQUENCES)


@pytest.mark.slow
def test_stock_attention_and_a_tied_head():
    net, flax_net = models.transformer_pair()
    assert_faithful(net, flax_net, TOKENS)
    keys = net.block.self_attn.in_proj_bias.detach()[8:16]  # Softmax hides this bias.
    np.testing.assert_array_equal(flax_net.mix.key.bias[...].reshape(-1), keys)


def test_bare_parameters():
    net = TorchNet(
        lambda m, x: F.linear((x * m.a + m.b).tanh() * m.c + m.d, m.e) @ m.f * m.g.exp(),
        **{name: parameter(4) for name in "dcba"},
        e=parameter(4, 4),
        f=parameter(4, 4),
        g=parameter(1),
    )
    flax_net = FlaxNet(
        lambda m, x: (m.u + m.v * jnp.tanh(m.w + m.x * x)) @ m.y @ m.z[...].T * jnp.exp(m.t[...]),
        **{name: param(1, 4) for name in "uvwx"},
        y=param(4, 4),
        z=param(4, 4),
        t=param(),
    )
    assert_faithful(net, flax_net, VECTORS)


@pytest.mark.parametrize("first", ["a linear", "a norm"])
@pytest.mark.slow
def test_deep_branches_in_another_order(first):
    def build(net, dense, norm, join, order):
        def forward(m, x):
            ends = {}
            for i in order:
                y = getattr(m, f"a{order.index(i)}")(x)
                y = getattr(m, f"b{order.index(i)}")(y * (y > 0))
                ends[i] = getattr(m, f"c{order.index(i)}")(y * (y > 0))
            return m.head(join([ends[i] for i in range(3)], -1))

        parts = {f"{layer}{i}": dense(4, 4) for layer in "abc" for i in range(3)}
        parts |= {f"a{i}": norm() for i in range(3) if first == "a norm"}
        return net(forward, **parts, head=dense(12, 2))

    net = build(TorchNet, nn.Linear, lambda: nn.LayerNorm(4, 1e-6), torch.cat, [0, 1, 2])
    flax_net = build(FlaxNet, linear, lambda: nnx.LayerNorm(4, **RNGS), jnp.concatenate, [2, 0, 1])
    assert_faithful(net, flax_net, VECTORS)
    np.testing.assert_array_equal(flax_net.c0.bias[...], net.c2.bias.detach())


def test_a_layer_called_twice():
    def forward(m, x):
        return m.shared(m.norm(m.between(m.norm(m.shared(x)))))

    net = TorchNet(
        forward, shared=nn.Linear(4, 4), between=nn.Linear(4, 4), norm=nn.RMSNorm(4, 1e-6)
    )
    flax_net = FlaxNet(
        forward, shared=linear(4, 4), between=linear(4, 4), norm=nnx.RMSNorm(4, **RNGS)
    )
    assert_faithful(net, flax_net, VECTORS)


def test_grouped_padded_and_pointwise_convolutions():
    net = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=2, dilation=2, groups=3),
        nn.GroupNorm(2, 6, 1e-6),
        nn.ZeroPad2d((0, 1, 0, 1)),
        nn.Conv2d(6, 4, 3, 2, groups=2),
        nn.Conv2d(4, 4, 1),
    )
    flax_net = nnx.Sequential(
        conv(3, 6, kernel_dilation=2, feature_group_count=3),
        nnx.GroupNorm(6, 2, **RNGS),
        conv(6, 4, strides=2, feature_group_count=2),
        linear(4, 4),
    )
    assert_faithful(net, flax_net, IMAGES, images=True)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.slow
def test_transposed_convolutions(transpose_kernel):
    net = nn.ConvTranspose2d(3, 3, 4, 2, 1)
    flax_net = nnx.ConvTranspose(3, 3, (4, 4), 2, transpose_kernel=transpose_kernel, **RNGS)
    link = assert_faithful(net, flax_net, IMAGES, images=True)
    assert ("transpose_kernel=True" in " ".join(link.report.notes)) is not transpose_kernel


@pytest.mark.parametrize(("padding", "fix"), [("CAUSAL", None), ("SAME", "padding=((3, 0),)")])
def test_a_convolution_whose_tail_is_cut(padding, fix):
    net = TorchNet(lambda m, x: m.conv(x.mT)[..., :5].mT.tanh(), conv=nn.Conv1d(8, 8, 4, padding=3))
    flax_net = FlaxNet(lambda m, x: jnp.tanh(m.a(x)), a=conv(8, 8, (4,), padding=padding))
    if fix is None:
        assert_faithful(net, flax_net, SEQUENCES)
    else:
        (finding,) = du.port.match(net, flax_net, SEQUENCES).report.findings
        assert fix in finding.cause


def test_a_patch_embedding_as_a_linear_layer():
    net = TorchNet(
        lambda m, x: m.head(m.norm(m.patches(x).flatten(2).mT)),
        patches=nn.Conv2d(3, 12, 2, 2),
        norm=nn.LayerNorm(12, 1e-6),
        head=nn.Linear(12, 12),
    )

    def forward(m, x):
        patches = x.reshape(2, 3, 2, 3, 2, 3).swapaxes(2, 3).reshape(2, 9, 12)
        return m.c(m.b(m.a(patches)))

    flax_net = FlaxNet(forward, a=linear(12, 12), b=nnx.LayerNorm(12, **RNGS), c=linear(12, 12))
    assert_faithful(net, flax_net, IMAGES, images=True)


def test_weight_norm():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2)(jnp.tanh(linen.WeightNorm(linen.Dense(4))(x)))

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    net = nn.Sequential(normed, nn.Tanh(), nn.Linear(4, 2))
    variables = jax.eval_shape(Net().init, jax.random.key(0), VECTORS)
    assert_faithful(net, Net(), VECTORS, variables=variables)


def test_a_norm_that_adds_one_to_its_scale():
    net = nn.Sequential(nn.RMSNorm(4, 1e-6), nn.Linear(4, 2))
    flax_net = FlaxNet(
        lambda m, x: m.b(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + m.a)),
        a=param(4),
        b=linear(4, 2),
    )
    link = assert_faithful(net, flax_net, VECTORS, exact=False)
    assert "weight decay" in link.report.notes[0]


def test_buffers_that_flax_holds_as_parameters():
    net = TorchNet(lambda m, x: m.fc(x) * m.b + m.a, fc=nn.Linear(4, 4))
    net.register_buffer("a", torch.ones(4))
    net.register_buffer("b", torch.ones(4))
    flax_net = FlaxNet(lambda m, x: m.a * m.fc(x) + m.b, fc=linear(4, 4), a=param(4), b=param(4))
    assert_faithful(net, flax_net, VECTORS)


def test_bfloat16():
    net = _attention(TorchNet, nn.Linear, torch_attention, "apart qkv").bfloat16()

    def dense(*sizes):
        return linear(*sizes, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)

    flax_net = _attention(FlaxNet, dense, flax_attention, "apart kqv")
    link = du.port.match(net, flax_net, torch.from_numpy(SEQUENCES).bfloat16())
    assert link.report.ok, link.report
    link.to_flax(net, flax_net)
    assert flax_net.p0.kernel[...].dtype == jnp.bfloat16
    np.testing.assert_array_equal(flax_net.p0.kernel[...], du.to_numpy(net.p1.weight).T)
    torch.testing.assert_close(
        du.convert(link.to_torch(flax_net), "torch"), dict(net.state_dict()), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "formula", ["BTNH,NHD->BTD", "BTAH,AHD->BTD", "BNTH,DHN->BTD", "HBTN,NDH->BTD"]
)
def test_an_einsum_whatever_its_letters_and_order(formula):
    data, kernel = formula.replace("A", "N")[:-5].split(",")
    sizes = {"N": 2, "H": 4, "D": 8}

    def forward(m, x):
        heads = jnp.einsum(f"BTNH->{data}", x.reshape(2, 5, 2, 4))
        return jnp.einsum(formula, heads, m.b[...])

    flax_net = FlaxNet(forward, b=param(*map(sizes.get, kernel)))
    assert_faithful(nn.Linear(8, 8, bias=False), flax_net, SEQUENCES)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.slow
def test_a_transposed_convolution_under_weight_norm(transpose_kernel):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            layer = linen.ConvTranspose(3, (4, 4), (2, 2), transpose_kernel=transpose_kernel)
            return linen.WeightNorm(layer, feature_axes=-1 if transpose_kernel else -2)(x)

    net = nn.utils.parametrizations.weight_norm(nn.ConvTranspose2d(3, 3, 4, 2, 1))
    variables = jax.eval_shape(Net().init, jax.random.key(0), models.channels_last(IMAGES))
    assert_faithful(net, Net(), IMAGES, variables=variables, images=True)
