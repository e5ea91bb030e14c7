"""Networks from libraries that only torch can run. The hooks are generative's `Pretrained`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from dualutils_torch.arrays import adopt, to_numpy
from dualutils_torch.vision import constants, default_device, full_precision

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DINOV2_SIZE = (224, 224)


class Model:
    """A frozen module. `forward` takes NCHW batches in [0, 1], which may differ in size."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[[Iterator[Tensor]], tuple[Tensor, ...]],
        device: Any,
    ) -> None:
        self._module, self._forward = module.float().eval().requires_grad_(False), forward
        self._device = None if device is None else torch.device(device)

    def weights(self) -> list[NDArray[Any]]:
        return [to_numpy(x) for x in self._module.state_dict().values() if x.is_floating_point()]

    def __call__(self, batches: Iterator[Any]) -> tuple[Tensor, ...]:
        first = next(batches)
        home = first.device if isinstance(first, Tensor) else None
        device = self._device or home or default_device()
        with constants():
            self._module.to(device)
        with full_precision(device):
            outputs = self._forward(_unit_rgb(x, device) for x in itertools.chain([first], batches))
        return tuple(output.to(home or device) for output in outputs)


def _unit_rgb(batch: Any, device: torch.device) -> Tensor:
    pixels = batch if isinstance(batch, Tensor) else adopt("images", batch)
    return pixels.to(device).permute(0, 3, 1, 2).float().div_(255).expand(-1, 3, -1, -1)


def dinov2(model: str, device: Any) -> Model:
    from transformers import AutoModel

    with constants():
        module, report = AutoModel.from_pretrained(
            model, dtype=torch.float32, output_loading_info=True
        )
    if not module.config.model_type.startswith("dinov2"):
        raise ValueError(f"model must be a DINOv2, but {model} is a {module.config.model_type}")
    # transformers would fill these with random values.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{model} lacks {len(missing)} weights, such as {missing[0]!r}")

    def forward(batches: Iterator[Tensor]) -> tuple[Tensor, ...]:
        resized = [
            functional.interpolate(x, _DINOV2_SIZE, mode="bicubic", antialias=True) for x in batches
        ]
        x = torch.cat(resized).clamp(0, 1)
        mean, std = (x.new_tensor(v)[:, None, None] for v in (_IMAGENET_MEAN, _IMAGENET_STD))
        if len(x) == 0:
            return (x.new_empty(0, module.config.hidden_size),)
        # A copy, or each result would keep all of its batch's tokens alive.
        return (module((x - mean) / std).pooler_output.clone(),)

    return Model(module, forward, device)


def gan_metrics_inception(device: Any) -> Model:
    from pytorch_gan_metrics.inception import InceptionV3

    with constants():
        module = InceptionV3([InceptionV3.BLOCK_INDEX_BY_DIM[dim] for dim in (2048, 1008)])

    def forward(batches: Iterator[Tensor]) -> tuple[Tensor, ...]:
        features, probabilities = zip(*map(module, batches), strict=True)
        return torch.cat(features).flatten(1), torch.cat(probabilities)

    return Model(module, forward, device)
