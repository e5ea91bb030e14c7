"""ResNet-18 in torch and in NNX, for the benchmark of a whole step."""

import jax
from flax import nnx
from torch import Tensor, nn

# The width going in, the width coming out and the stride of each residual block.
BLOCKS = [(64, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1)]
BLOCKS += [(128, 256, 2), (256, 256, 1), (256, 512, 2), (512, 512, 1)]


def torch_convolution(before: int, after: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class TorchBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.first = torch_convolution(before, after, 3, stride)
        self.second = torch_convolution(after, after, 3, 1)
        self.skip = torch_convolution(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def torch_resnet18(classes: int) -> nn.Module:
    stem = torch_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)
    return nn.Sequential(*stem, *[TorchBlock(*block) for block in BLOCKS], *head)


def flax_convolution(before: int, after: int, size: int, stride: int) -> nnx.Module:
    rngs = nnx.Rngs(0)
    convolution = nnx.Conv(before, after, (size, size), stride, use_bias=False, rngs=rngs)
    return nnx.Sequential(convolution, nnx.BatchNorm(after, rngs=rngs))


class FlaxBlock(nnx.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        self.first = flax_convolution(before, after, 3, stride)
        self.second = flax_convolution(after, after, 3, 1)
        self.skip = flax_convolution(before, after, 1, stride) if stride > 1 else nnx.identity

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.second(nnx.relu(self.first(x))) + self.skip(x))


def flax_resnet18(classes: int) -> nnx.Module:
    return nnx.Sequential(
        flax_convolution(3, 64, 7, 2),
        lambda x: nnx.max_pool(nnx.relu(x), (3, 3), (2, 2), "SAME"),
        *[FlaxBlock(*block) for block in BLOCKS],
        lambda x: x.mean((1, 2)),
        nnx.Linear(512, classes, rngs=nnx.Rngs(0)),
    )
