"""Scanned, rematerialised, vmapped and recurrent models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import dualutils as du
from port import models
from port.models import (
    RNGS,
    SEQUENCES,
    VECTORS,
    FlaxNet,
    TorchNet,
    assert_faithful,
)

pytestmark = pytest.mark.slow


def _torch_blocks():
    def block():
        return TorchNet(
            lambda m, x: x + m.fc(m.norm(x)).tanh(), norm=nn.LayerNorm(4, 1e-6), fc=nn.Linear(4, 4)
        )

    return nn.Sequential(block(), block(), block())


def test_nnx_scan_and_remat():
    @nnx.vmap(in_axes=0)
    def block(key):
        rngs = nnx.Rngs(key)
        return FlaxNet(
            lambda m, x: x + jnp.tanh(m.b(m.a(x))),
            a=nnx.LayerNorm(4, rngs=rngs),
            b=nnx.Linear(4, 4, rngs=rngs),
        )

    def forward(m, x):
        step = nnx.remat(lambda x, block: block(x))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, m.blocks)

    flax_net = nnx.eval_shape(
        lambda: FlaxNet(forward, blocks=block(jax.random.split(jax.random.key(0), 3)))
    )
    assert_faithful(_torch_blocks(), flax_net, VECTORS)


def test_linen_scan_and_remat():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + jnp.tanh(linen.Dense(4)(linen.LayerNorm()(x))), None

    class Stack(linen.Module):
        def setup(self):
            axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
            self.blocks = linen.scan(linen.remat(Block), length=3, **axes)()

        def __call__(self, x):
            return self.blocks(x, None)[0]

    variables = jax.eval_shape(Stack().init, jax.random.key(0), VECTORS)
    assert_faithful(_torch_blocks(), Stack(), VECTORS, variables=variables)


def test_a_vmapped_ensemble():
    def member():
        return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6, 1e-6), nn.Linear(6, 2))

    class Member(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2)(linen.LayerNorm()(linen.Dense(6)(x)))

    net = TorchNet(
        lambda m, x: torch.stack([member(x) for member in m.members]),
        members=nn.ModuleList([member(), member(), member()]),
    )
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    ensemble = linen.vmap(Member, in_axes=None, axis_size=3, **axes)()
    variables = jax.eval_shape(ensemble.init, jax.random.key(0), VECTORS)
    assert_faithful(net, ensemble, VECTORS, variables=variables)


def _torch_rnn(kind, **settings):
    return TorchNet(lambda m, x: m.rnn(x)[0], rnn=kind(8, 8, batch_first=True, **settings))


class _LinenRNN(linen.Module):
    cell: type

    @linen.compact
    def __call__(self, x):
        return linen.RNN(self.cell(8))(x)


@pytest.mark.parametrize(
    ("kind", "cell"),
    [(nn.LSTM, linen.LSTMCell), (nn.LSTM, linen.OptimizedLSTMCell), (nn.GRU, linen.GRUCell)],
)
def test_linen_recurrent_layers(kind, cell):
    variables = jax.eval_shape(_LinenRNN(cell).init, jax.random.key(0), SEQUENCES)
    net, flax_net = _torch_rnn(kind), _LinenRNN(cell)
    link = assert_faithful(net, flax_net, SEQUENCES, variables=variables, exact=False)
    assert "train as two" in link.report.notes[0]


def test_a_deep_bidirectional_lstm():
    def build():
        def layer(size):
            cells = nnx.OptimizedLSTMCell(size, 8, rngs=rngs), nnx.LSTMCell(size, 8, rngs=rngs)
            return nnx.Bidirectional(*(nnx.RNN(cell, rngs=rngs) for cell in cells), rngs=rngs)

        rngs = nnx.Rngs(0)
        return FlaxNet(lambda m, x: m.second(m.first(x)), first=layer(8), second=layer(16))

    net, flax_net = _torch_rnn(nn.LSTM, num_layers=2, bidirectional=True), nnx.eval_shape(build)
    link = du.port.match(net, flax_net, SEQUENCES)
    assert link.report.ok, link.report
    moved = link.to_flax(net)["first"]["backward_rnn"]["cell"]
    summed = net.rnn.bias_ih_l0_reverse + net.rnn.bias_hh_l0_reverse
    np.testing.assert_array_equal(moved["hf"]["bias"], summed[8:16].detach())


def test_nnx_gru_has_no_b_hn():
    net = _torch_rnn(nn.GRU)
    flax_net = nnx.RNN(nnx.GRUCell(8, 8, **RNGS), **RNGS)
    link = du.port.match(net, flax_net, SEQUENCES)
    (finding,) = link.report.findings
    assert "b_hn" in finding.cause
    with pytest.raises(ValueError, match="b_hn"):
        link.accept_findings().to_flax(net, flax_net)

    net.rnn.bias_hh_l0.data[16:] = 0
    link = du.port.match(net, flax_net, SEQUENCES)
    assert link.report.ok, link.report
    expected = net(torch.from_numpy(SEQUENCES)).detach()
    actual = models.run_flax(link.to_flax(net, flax_net), SEQUENCES)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_folder_gets_the_sum_of_two_biases_once(tmp_path):
    net = TorchNet(lambda m, x: m.cell(x, x.flip(0)), cell=nn.RNNCell(4, 4))
    layers = {"a": nnx.Linear(4, 4, **RNGS), "b": nnx.Linear(4, 4, use_bias=False, **RNGS)}
    flax_net = FlaxNet(lambda m, x: jax.nn.tanh(m.a(x) + m.b(x[::-1])), **layers)
    link = du.port.match(net, flax_net, VECTORS)
    back = du.checkpoint.load(link.to_torch(link.to_flax(net), tmp_path), backend="torch")
    summed = (net.cell.bias_ih + net.cell.bias_hh).detach()
    assert torch.equal(back["cell.bias_ih"] + back["cell.bias_hh"], summed)
