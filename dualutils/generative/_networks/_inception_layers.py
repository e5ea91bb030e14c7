"""The FID Inception-v3 as a table of layers, named as in its standard weight file.

This is the 2015 TensorFlow graph, not the published Inception-v3: its average pools leave the
padding out, its last block pools by maximum, and it has 1,008 classes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

SIZE = 299
FEATURES = 2048
CLASSES = 1008
BATCH_NORM_EPSILON = 0.001
BATCH_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Conv:
    """Convolution, batch norm and ReLU. With `same`, zero padding keeps the size."""

    name: str
    channels: int
    kernel: tuple[int, int] = (1, 1)
    stride: int = 1
    same: bool = True
    averaged: bool = False  # Whether a 3 x 3 average pool comes first.

    @property
    def padding(self) -> tuple[int, int]:
        return (self.kernel[0] // 2, self.kernel[1] // 2) if self.same else (0, 0)


@dataclass(frozen=True)
class MaxPool:
    """Over 3 x 3 windows."""

    stride: int = 2
    same: bool = False


@dataclass(frozen=True)
class Fork:
    """Branches that share an input, and whose outputs are joined along the channels."""

    branches: Sequence[Sequence["Layer"]]


Layer: TypeAlias = Conv | MaxPool | Fork

_1X1, _3X3, _5X5 = (1, 1), (3, 3), (5, 5)
_1X3, _3X1, _1X7, _7X1 = (1, 3), (3, 1), (1, 7), (7, 1)


def _chain(stem: str, *steps: tuple[int, tuple[int, int]], halving: bool = False) -> list[Layer]:
    """`stem_1`, `stem_2` and so on, from (channels, kernel) pairs. The last may halve the size."""
    layers: list[Layer] = []
    for number, (channels, kernel) in enumerate(steps, 1):
        halves = halving and number == len(steps)
        layers.append(Conv(f"{stem}_{number}", channels, kernel, 1 + halves, same=not halves))
    return layers


def _at_35(block: str, pooled: int) -> Fork:
    return Fork([
        [Conv(f"{block}.branch1x1", 64)],
        _chain(f"{block}.branch5x5", (48, _1X1), (64, _5X5)),
        _chain(f"{block}.branch3x3dbl", (64, _1X1), (96, _3X3), (96, _3X3)),
        [Conv(f"{block}.branch_pool", pooled, averaged=True)],
    ])  # fmt: skip


def _35_to_17(block: str) -> Fork:
    return Fork([
        [Conv(f"{block}.branch3x3", 384, _3X3, stride=2, same=False)],
        _chain(f"{block}.branch3x3dbl", (64, _1X1), (96, _3X3), (96, _3X3), halving=True),
        [MaxPool()],
    ])  # fmt: skip


def _at_17(block: str, n: int) -> Fork:
    return Fork([
        [Conv(f"{block}.branch1x1", 192)],
        _chain(f"{block}.branch7x7", (n, _1X1), (n, _1X7), (192, _7X1)),
        _chain(f"{block}.branch7x7dbl", (n, _1X1), (n, _7X1), (n, _1X7), (n, _7X1), (192, _1X7)),
        [Conv(f"{block}.branch_pool", 192, averaged=True)],
    ])  # fmt: skip


def _17_to_8(block: str) -> Fork:
    long = [(192, _1X1), (192, _1X7), (192, _7X1), (192, _3X3)]
    return Fork([
        _chain(f"{block}.branch3x3", (192, _1X1), (320, _3X3), halving=True),
        _chain(f"{block}.branch7x7x3", *long, halving=True),
        [MaxPool()],
    ])  # fmt: skip


def _at_8(block: str, *, by_maximum: bool) -> Fork:
    def both_ways(stem: str) -> Fork:
        return Fork([[Conv(f"{stem}a", 384, _1X3)], [Conv(f"{stem}b", 384, _3X1)]])

    single, double = f"{block}.branch3x3", f"{block}.branch3x3dbl"
    pool: list[Layer] = [MaxPool(stride=1, same=True)] if by_maximum else []
    return Fork([
        [Conv(f"{block}.branch1x1", 320)],
        [*_chain(single, (384, _1X1)), both_ways(f"{single}_2")],
        [*_chain(double, (448, _1X1), (384, _3X3)), both_ways(f"{double}_3")],
        [*pool, Conv(f"{block}.branch_pool", 192, averaged=not by_maximum)],
    ])  # fmt: skip


LAYERS: Sequence[Layer] = [
    Conv("Conv2d_1a_3x3", 32, _3X3, stride=2, same=False),
    Conv("Conv2d_2a_3x3", 32, _3X3, same=False),
    Conv("Conv2d_2b_3x3", 64, _3X3),
    MaxPool(),
    Conv("Conv2d_3b_1x1", 80),
    Conv("Conv2d_4a_3x3", 192, _3X3, same=False),
    MaxPool(),
    _at_35("Mixed_5b", pooled=32),
    _at_35("Mixed_5c", pooled=64),
    _at_35("Mixed_5d", pooled=64),
    _35_to_17("Mixed_6a"),
    _at_17("Mixed_6b", 128),
    _at_17("Mixed_6c", 160),
    _at_17("Mixed_6d", 160),
    _at_17("Mixed_6e", 192),
    _17_to_8("Mixed_7a"),
    _at_8("Mixed_7b", by_maximum=False),
    _at_8("Mixed_7c", by_maximum=True),
]


def convolutions(layers: Sequence[Layer] = LAYERS, channels: int = 3) -> Iterator[tuple[Conv, int]]:
    """Each convolution, with the number of channels that it takes."""
    for layer in layers:
        if isinstance(layer, Conv):
            yield layer, channels
        elif isinstance(layer, Fork):
            for branch in layer.branches:
                yield from convolutions(branch, channels)
        channels = _channels_after([layer], channels)


def _channels_after(layers: Sequence[Layer], channels: int) -> int:
    for layer in layers:
        if isinstance(layer, Conv):
            channels = layer.channels
        elif isinstance(layer, Fork):
            channels = sum(_channels_after(branch, channels) for branch in layer.branches)
    return channels


def weight_shapes() -> dict[str, tuple[int, ...]]:
    """The arrays that the network uses. The classifier's bias is not among them."""
    shapes: dict[str, tuple[int, ...]] = {"fc.weight": (CLASSES, FEATURES)}
    for conv, channels in convolutions():
        shapes[f"{conv.name}.conv.weight"] = (conv.channels, channels, *conv.kernel)
        for part in BATCH_NORM_PARTS:
            shapes[f"{conv.name}.bn.{part}"] = (conv.channels,)
    return shapes
