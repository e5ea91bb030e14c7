"""Short ways to write a pair of models, and the checks that every faithful pair must pass."""

import copy
import functools

import jax
import numpy as np
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

import dualutils as du

RNGS = {"rngs": nnx.Rngs(0)}
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class TorchNet(nn.Module):
    """`forward(self, *inputs)` over the given parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class FlaxNet(nnx.Module):
    def __init__(self, forward, **parts):
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, *inputs):
        return self.function(self, *inputs)


def linear(size_in, size_out, **settings):
    return nnx.Linear(size_in, size_out, kernel_init=_small, **settings, **RNGS)


def conv(size_in, size_out, kernel=(3, 3), **settings):
    return nnx.Conv(size_in, size_out, kernel, kernel_init=_small, **settings, **RNGS)


def _small(key, shape, dtype):
    """Drawn in NumPy: JAX would compile its generator for each shape."""
    return jax.device_put(np.asarray(normal(*shape, seed=len(shape)) / 4, dtype))


def param(*shape):
    return nnx.Param(_small(None, shape, np.float32))


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def channels_last(x):
    return np.moveaxis(x, 1, -1)


def randomise(net, seed=1):
    """Leave no bias at zero and no scale at one, where a wrong pairing would not show."""
    generator = torch.Generator().manual_seed(seed)
    for name, x in net.state_dict().items():
        if x.is_floating_point():
            values = torch.randn(x.shape, generator=generator) / max(x[0].numel() ** 0.5, 2)
            x.copy_(values.abs() + 0.5 if name.endswith("running_var") else values)
    return net


def run_flax(model, *inputs):
    graph, state = nnx.split(model)
    return np.asarray(jit(lambda state: nnx.merge(graph, state)(*inputs))(state))


def assert_faithful(net, flax_net, x, *, variables=None, images=False, exact=True, **arguments):
    """Match, then move other weights and compare on other inputs. Returns the link."""
    link = du.port.match(net, flax_net, x, variables=variables, **arguments)
    assert link.report.ok, link.report
    assert link.report.error < 1e-5

    randomise(net).eval()
    x = normal(*x.shape, seed=7) if x.dtype.kind == "f" else x[:, ::-1].copy()
    flax_x = channels_last(x) if images else x
    if variables is None:
        moved = link.to_flax(net, flax_net)
        actual = run_flax(flax_net, flax_x)
    else:
        moved = link.to_flax(net, variables)
        actual = np.asarray(jit(flax_net.apply)(moved, flax_x))
    expected = net(torch.from_numpy(x)).detach().numpy()
    expected = channels_last(expected) if images and expected.ndim == 4 else expected
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())

    back = link.to_torch(moved, randomise(copy.deepcopy(net), seed=2))
    if exact:
        torch.testing.assert_close(back.state_dict(), net.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(back(torch.from_numpy(x)), net(torch.from_numpy(x)))
    return link


def torch_attention(q, k, v, heads=2, **settings):
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, **settings).transpose(1, 2).flatten(2)


def flax_attention(q, k, v, heads=2, **settings):
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, **settings).reshape(*q.shape[:2], -1)


def mlp_pair(width=6):
    net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
    flax_net = FlaxNet(
        lambda m, x: m.head(jax.numpy.tanh(m.body(x))), body=linear(4, width), head=linear(width, 3)
    )
    return net, flax_net


def cnn_pair():
    """For images of shape (3, 6, 6). The Flax model is in evaluation mode."""
    net = TorchNet(
        lambda m, x: m.fc(F.max_pool2d(m.bn(m.stem(x)).relu(), 2).flatten(1)),
        stem=nn.Conv2d(3, 4, 3, padding=1, bias=False),
        bn=nn.BatchNorm2d(4),
        fc=nn.Linear(36, 5),
    )

    def forward(m, x):
        x = nnx.max_pool(nnx.relu(m.norm(m.conv_0(x))), (2, 2), (2, 2))
        return m.head(x.reshape(len(x), -1))

    norm = nnx.BatchNorm(4, momentum=0.9, use_running_average=True, **RNGS)
    return net, FlaxNet(forward, conv_0=conv(3, 4, use_bias=False), norm=norm, head=linear(36, 5))


def transformer_pair():
    """A causal language model of 11 tokens and up to 6 positions, with a tied head."""

    def torch_forward(m, tokens):
        x = m.embed(tokens) + m.positions[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return F.linear(m.final(m.block(x, mask)), m.embed.weight)

    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    net = TorchNet(
        torch_forward,
        embed=nn.Embedding(11, 8),
        positions=parameter(6, 8),
        block=block,
        final=nn.LayerNorm(8),
    )

    def flax_forward(m, tokens):
        x = m.table(tokens) + m.place[: tokens.shape[1]]
        x = x + m.mix(m.norm_0(x), mask=nnx.make_causal_mask(tokens))
        x = x + m.down(nnx.gelu(m.up(m.norm_1(x)), approximate=False))
        return m.table.attend(m.norm_2(x))

    return net, FlaxNet(
        flax_forward,
        table=nnx.Embed(11, 8, embedding_init=_small, **RNGS),
        place=param(6, 8),
        mix=nnx.MultiHeadAttention(2, 8, decode=False, kernel_init=_small, **RNGS),
        up=linear(8, 16),
        down=linear(16, 8),
        **{f"norm_{i}": nnx.LayerNorm(8, epsilon=1e-5, **RNGS) for i in range(3)},
    )


VECTORS, SEQUENCES, IMAGES = normal(5, 4), normal(2, 5, 8), normal(2, 3, 6, 6)
TOKENS = np.random.default_rng(0).integers(11, size=(3, 6))
