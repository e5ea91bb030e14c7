"""An extractor that was left in training mode."""

import copy
import functools
import sys

import numpy as np
import pytest
import torch
from flax import nnx

from dualutils.generative import evaluate, statistics
from generative.material import frechet_by_sqrtm, random_images
from support.runner import assert_identical

REAL = random_images(40, 3, 2, 2)
FAKE = REAL // 2


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Dropout().eval())

    def forward(self, images):
        return torch.nn.functional.dropout(self.layers(images.float()), 0.5, self.training)[
            ..., 0, 0
        ]


NETWORK = Network()


class Holder:
    def __init__(self, network):
        self.parts = {"network": [network]}

    def __call__(self, images):
        return self.parts["network"][0](images)


def fid(extractor, array):
    settings = {"extractor": extractor, "progress": False, "batch_size": 20}
    real = statistics(array(REAL), **settings)
    return evaluate(lambda i, _: array(FAKE[i]), real, num_samples=40, **settings).fid


EXPECTED = pytest.approx(frechet_by_sqrtm(REAL[..., 0, 0], FAKE[..., 0, 0]), rel=1e-4)
here = sys.modules[__name__]


@pytest.mark.parametrize(
    "hold",
    [
        lambda network: network,
        lambda network: network.forward,
        lambda network: torch.no_grad()(lambda x: network(x)),
        lambda network: functools.partial(Network.forward, network),
        lambda _: lambda x: torch.cat([NETWORK(half) for half in x.chunk(2)]),
        lambda _: lambda x: here.NETWORK(x),
        Holder,
    ],
)
def test_torch(hold):
    before = copy.deepcopy(NETWORK.state_dict())
    assert fid(hold(NETWORK), torch.tensor) == EXPECTED
    assert_identical(NETWORK.state_dict(), before)
    assert [layer.training for layer in NETWORK.modules()] == [True, True, True, False]


def test_the_sampler_keeps_its_mode_and_an_error_restores_the_extractor_s():
    def sample(indices, seed):
        assert NETWORK.training
        return torch.zeros(len(indices), 1, 2, 2, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="running_mean"):
        evaluate(sample, (np.zeros(3), np.eye(3)), extractor=NETWORK)
    assert NETWORK.training


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit])
def test_nnx(transform):
    rngs = nnx.Rngs(0)
    network = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    apply = transform(lambda model, x: model(x[..., 0, 0] * 1.0))
    assert fid(lambda x: apply(network, x), np.asarray) == EXPECTED
    norm, dropout = network.layers
    assert (norm.use_running_average, dropout.deterministic) == (False, False)
    assert not norm.mean[...].any()
