"""The Inception network on generated weights, against a plain float64 pass over its layers.

It shows whether a device's convolutions keep full precision. Nothing is downloaded.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage, special

import dualutils as du
from dualutils._cli.check.case import Case
from dualutils.generative._networks import _inception_layers as table

_Weights = Mapping[str, NDArray[Any]]


def case(images: NDArray[np.uint8]) -> Case:
    """For one square NHWC image. The weights are made only if a framework runs the case."""
    weights = functools.cache(_generate_weights)
    network = functools.cache(lambda: du.generative.Inception(weights()))
    return Case(
        "generative.Inception",
        lambda images: network()(images),
        (images,),
        reference=lambda images: _classify(images[0], weights()),
        needs_framework=True,
        rtol=1e-3,
        atol=1e-4,
    )


def _generate_weights() -> _Weights:
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in table.weight_shapes().items():
        # This spread keeps the activations of one size through all the layers.
        spread = 0.1 if len(shape) == 1 else math.sqrt(6 / math.prod(shape[1:]))
        centre = float(name.endswith(("bn.weight", "bn.running_var")))
        weights[name] = centre + spread * (2 * random.random(shape, np.float32) - 1)
    return weights


def _classify(image: NDArray[np.uint8], weights: _Weights) -> Any:
    zoom = table.SIZE / len(image)
    x = ndimage.zoom(image / 127.5 - 1, (zoom, zoom, 1), order=1, mode="nearest", grid_mode=True)
    features = _forward(table.LAYERS, x, weights).mean(axis=(0, 1))[None]
    probabilities = special.softmax(features @ weights["fc.weight"].T, axis=-1)
    return du.generative.InceptionOutput(features, probabilities)


def _forward(layers: Sequence[table.Layer], x: NDArray[Any], weights: _Weights) -> NDArray[Any]:
    for layer in layers:
        if isinstance(layer, table.Fork):
            x = np.concatenate([_forward(branch, x, weights) for branch in layer.branches], axis=-1)
        elif isinstance(layer, table.MaxPool):
            # Zero padding changes no maximum, as the input comes from a ReLU.
            x = _windows(x, (3, 3), layer.stride, layer.same).max(axis=(-2, -1))
        else:
            x = _convolve(layer, x, weights)
    return x


def _convolve(layer: table.Conv, x: NDArray[Any], weights: _Weights) -> NDArray[Any]:
    if layer.averaged:
        total, size = (
            _windows(z, (3, 3)).sum(axis=(-2, -1)) for z in (x, np.ones_like(x[..., :1]))
        )
        x = total / size
    patches = _windows(x, layer.kernel, layer.stride, layer.same)
    x = np.tensordot(patches, weights[f"{layer.name}.conv.weight"], ((2, 3, 4), (1, 2, 3)))
    gain, shift, mean, variance = (
        weights[f"{layer.name}.bn.{part}"].astype(np.float64) for part in table.BATCH_NORM_PARTS
    )
    normalised = (x - mean) / np.sqrt(variance + table.BATCH_NORM_EPSILON)
    activated: NDArray[Any] = np.maximum(gain * normalised + shift, 0)
    return activated


def _windows(
    x: NDArray[Any], size: tuple[int, int], stride: int = 1, same: bool = True
) -> NDArray[Any]:
    """A `(rows, columns, channels, *size)` view of a `(height, width, channels)` image."""
    if same:
        x = np.pad(x, [(side // 2, side // 2) for side in (*size, 0)])
    return sliding_window_view(x, size, axis=(0, 1))[::stride, ::stride]
