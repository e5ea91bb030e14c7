"""What the built-in feature extractors share, and the two that wrap torch-only libraries."""

import abc
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core.arrays import asarray
from dualutils._core.backends import backend_of, framework_of, missing_extra
from dualutils._core.dispatch import dispatch
from dualutils._core.files import StrPath
from dualutils._core.images import Layout, channels_last, read_layout
from dualutils._core.types import Array
from dualutils.generative._networks import _vision


class InceptionOutput(NamedTuple):
    """What the Inception network gives for N images, in float32.

    Attributes:
        features: `(N, 2048)` pooled activations, for FID, KID and PRDC.
        probabilities: `(N, 1008)` class probabilities, for the Inception Score.
    """

    features: Array
    probabilities: Array


class Extractor(abc.ABC):
    """A network that takes either layout, grey or colour, and images of any size."""

    protocol: str
    """Names the network, its weights and its resizing. Only equal protocols are comparable."""

    @abc.abstractmethod
    def __call__(self, images: Array, *, layout: Layout | None = None) -> Any: ...

    @abc.abstractmethod
    def _extract(self, batches: Iterable[Array], like: Array) -> tuple[Array, ...]:
        """The joined outputs for uint8 NHWC batches: one of any backend, or several on the host.

        They stay where they were computed, which for host data is beside `like` if possible.
        Batches are resized as they come, so that only a few large ones are in memory.
        """

    def _call(self, images: Array, layout: Layout | None) -> list[Array]:
        backend, (like,) = dispatch(images=images)
        if like is None or like.dtype != backend.xp.uint8:
            raise TypeError(
                f"images must be uint8, got {getattr(like, 'dtype', None)}; "
                "convert floats with dualutils.generative.to_uint8"
            )
        # Host images are left on the host, so that they are free to go to an accelerator.
        source = like if framework_of(images) else backend.to_numpy(like)
        layout = read_layout(source, layout)
        outputs = self._extract([channels_last(backend_of(source), source, layout)], None)
        if framework_of(outputs[0]) == framework_of(images):
            return list(outputs)
        return [asarray(output, like=like) for output in outputs]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.protocol}>"


def inception_protocol(weights: Iterable[NDArray[Any]]) -> str:
    return f"inception-v3/weights={_fingerprint(weights)}/resize=bilinear-299"


def _fingerprint(weights: Iterable[NDArray[Any]]) -> str:
    """The sum of the weights' float32 bit patterns, modulo 2³². Files store it: never change it.

    Unlike a hash, it survives a library renaming, reordering, transposing or fusing its tensors.
    """
    total = sum(
        int(np.asarray(w, np.float32).view(np.uint32).sum(dtype=np.uint64)) for w in weights
    )
    return f"{total % 2**32:08x}"


class DINOv2(Extractor):
    """The class token of a DINOv2 model, as an extractor. Needs the `dinov2` extra.

    Images are resized to 224 x 224 (bicubic, antialiased). The model runs on torch.

    Args:
        model: Its name on huggingface.co, or its folder.
        device: The torch device to run on. By default a tensor's own, and for other arrays
            torch's accelerator.

    Attributes:
        protocol: Names the network, its weights and its resizing.
    """

    def __init__(self, model: StrPath = "facebook/dinov2-small", *, device: Any = None) -> None:
        try:
            self._model = _vision.pretrained().dinov2(os.fspath(model), device)
        except ModuleNotFoundError as error:
            raise missing_extra("DINOv2", "dinov2", error) from error
        weights = _fingerprint(self._model.weights())
        self.protocol = f"dinov2/weights={weights}/resize=bicubic-antialias-224"

    def __call__(self, images: Array, *, layout: Layout | None = None) -> Array:
        """Run the model, without gradients.

        Args:
            images: uint8, `(N, C, H, W)` or `(N, H, W, C)`, of any size and with 1 or 3 channels.
            layout: "NCHW" or "NHWC", needed only where both fit the shape.

        Returns:
            `(N, width)` float32 features, on the images' backend.
        """
        return self._call(images, layout)[0]

    def _extract(self, batches: Iterable[Array], like: Array) -> tuple[Array, ...]:
        return self._model(_for_torch(batches))


class GanMetricsInception(Extractor):
    """pytorch-gan-metrics' own Inception network, which fetches its own weights.

    Needs the `gan-metrics` extra.

    Args:
        device: The torch device to run on. By default a tensor's own, and for other arrays
            torch's accelerator.

    Attributes:
        protocol: That of `Inception` with the same weights.
    """

    def __init__(self, *, device: Any = None) -> None:
        try:
            self._model = _vision.pretrained().gan_metrics_inception(device)
        except ModuleNotFoundError as error:
            raise missing_extra("GanMetricsInception", "gan-metrics", error) from error
        self.protocol = inception_protocol(self._model.weights())

    def __call__(self, images: Array, *, layout: Layout | None = None) -> InceptionOutput:
        """Run the network, without gradients.

        Args:
            images: uint8, `(N, C, H, W)` or `(N, H, W, C)`, of any size and with 1 or 3 channels.
            layout: "NCHW" or "NHWC", needed only where both fit the shape.

        Returns:
            The features and probabilities, on the images' backend.
        """
        return InceptionOutput(*self._call(images, layout))

    def _extract(self, batches: Iterable[Array], like: Array) -> tuple[Array, ...]:
        return self._model(_for_torch(batches))


def _for_torch(batches: Iterable[Array]) -> Iterator[Array]:
    return (x if framework_of(x) == "torch" else backend_of(x).to_numpy(x) for x in batches)
