"""The FID Inception network, run from its table of layers on torch or JAX."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core.backends import backend_of
from dualutils._core.dispatch import formula
from dualutils._core.files import StrPath
from dualutils._core.images import Layout
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.generative._networks import _inception_layers as table
from dualutils.generative._networks import _inception_weights, _vision
from dualutils.generative._networks._extractors import (
    Extractor,
    InceptionOutput,
    inception_protocol,
)


class _Parameters(NamedTuple):
    filters: dict[str, Any]  # OIHW on the host; once placed, as the backend packed them.
    biases: dict[str, Array]
    classifier: Array


class Inception(Extractor):
    """The Inception-v3 that FID and the Inception Score are defined by, on torch or JAX.

    Args:
        weights: A `.pth` or `.safetensors` file, or a mapping from names to arrays. By default
            what `DUALUTILS_INCEPTION_WEIGHTS` names, or else the standard
            `pt_inception-2015-12-05` file, which is downloaded once, checked against its hash and
            cached.

    Attributes:
        protocol: Names the network, its weights and its resizing.

    Raises:
        OSError: If the weights cannot be found or downloaded.
        ValueError: If they are not this network's.
    """

    def __init__(self, weights: StrPath | Mapping[str, Array] | None = None) -> None:
        arrays = _inception_weights.read(weights)
        self.protocol = inception_protocol(arrays.values())
        self._on_host = _fold_batch_norms(arrays)
        self._placed: dict[Hashable, _Parameters] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Placed weights were packed for the machine and the release that pickled them.
        vars(self).update(state, _placed={})

    def __call__(self, images: Array, *, layout: Layout | None = None) -> InceptionOutput:
        """Run the network in full float32, without gradients.

        NumPy images run on the default backend if that is torch or JAX, or else on the framework
        that the program uses, and on its accelerator.

        Args:
            images: uint8, `(N, C, H, W)` or `(N, H, W, C)`, of any size and with 1 or 3 channels.
            layout: "NCHW" or "NHWC", needed only where both fit the shape.

        Returns:
            The features and probabilities, on the images' backend and device.
        """
        return InceptionOutput(*self._call(images, layout))

    def _extract(self, batches: Iterable[Array], like: Array) -> tuple[Array, ...]:
        rest = iter(batches)
        parts = list(itertools.islice(rest, 2))
        if len(parts) > 1:
            # Resized on the host, since JAX would compile again for every size.
            parts = [_resize(backend_of(x), x) for x in parts]
            parts = [np.concatenate(parts + [_resize(backend_of(x), x) for x in rest])]
        backend, images = _vision.onto_framework(parts[0], like)
        return _classify(backend, _resize(backend, images), self._parameters(backend, images))

    def _parameters(self, backend: Backend, like: Array) -> _Parameters:
        vision = _vision.hooks(backend)
        key = (backend.name, vision.placement(like))
        filters, biases, classifier = self._on_host

        def place(values: NDArray[Any]) -> Array:
            return backend.move(backend.adopt("weights", values), like)

        if key not in self._placed:
            with vision.constants():
                self._placed[key] = _Parameters(
                    {name: place(vision.pack_filter(x)) for name, x in filters.items()},
                    {name: place(x) for name, x in biases.items()},
                    place(classifier),
                )
        return self._placed[key]


def _fold_batch_norms(arrays: Mapping[str, NDArray[Any]]) -> _Parameters:
    filters, biases = {}, {}
    for conv, _ in table.convolutions():
        gain, shift, mean, variance = (
            arrays[f"{conv.name}.bn.{part}"].astype(np.float64) for part in table.BATCH_NORM_PARTS
        )
        scale = gain / np.sqrt(variance + table.BATCH_NORM_EPSILON)
        weight = arrays[f"{conv.name}.conv.weight"]
        filters[conv.name] = (weight * scale[:, None, None, None]).astype(np.float32)
        biases[conv.name] = (shift - mean * scale).astype(np.float32)
    return _Parameters(filters, biases, np.ascontiguousarray(arrays["fc.weight"].T))


@formula(per_sample=True)
def _resize(backend: Backend, images: Array) -> Array:
    """Bilinear, without antialiasing and with corners not aligned, to float32 RGB."""
    # Along the width a gather moves single pixels, so it is done while there are fewer rows.
    for axis in (2, 1) if images.shape[1] < table.SIZE else (1, 2):
        images = _resize_axis(backend, images, axis)
    return backend.xp.broadcast_to(backend.widen(images), (*images.shape[:3], 3))


def _resize_axis(backend: Backend, images: Array, axis: int) -> Array:
    size = images.shape[axis]
    if size == table.SIZE:
        return images
    centres = np.clip((np.arange(table.SIZE) + 0.5) * (size / table.SIZE) - 0.5, 0, size - 1)
    before, after = (
        backend.widen(backend.xp.take(images, backend.adopt("ids", ids, images), axis=axis))
        for ids in (np.floor(centres).astype(np.int64), np.ceil(centres).astype(np.int64))
    )
    share = (centres % 1).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    return before + backend.adopt("share", share, images) * (after - before)


@formula(per_sample=True)
def _classify(backend: Backend, images: Array, parameters: _Parameters) -> tuple[Array, Array]:
    xp, vision = backend.xp, _vision.hooks(backend)
    zero = xp.zeros((), dtype=images.dtype, device=backend.device(images))

    def run(layers: Sequence[table.Layer], x: Array) -> Array:
        for layer in layers:
            if isinstance(layer, table.Fork):
                x = xp.concat([run(branch, x) for branch in layer.branches], axis=-1)
            elif isinstance(layer, table.MaxPool):
                x = vision.max_pool(x, layer.stride, int(layer.same))
            else:
                weight, bias = parameters.filters[layer.name], parameters.biases[layer.name]
                x = vision.convolve(x, weight, bias, layer.stride, layer.padding)
                # An average commutes with a 1 x 1 convolution, which leaves fewer channels to pool.
                x = xp.maximum(vision.average_pool(x) if layer.averaged else x, zero)
        return x

    def pooled(pixels: Array) -> Array:
        return xp.mean(run(table.LAYERS, pixels * (2 / 255) - 1), axis=(1, 2))

    features = vision.infer(pooled, images)
    return features, xp.exp(backend.log_softmax(backend.matmul(features, parameters.classifier)))
