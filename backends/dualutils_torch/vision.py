"""Convolution and pooling. The hooks are generative's `Vision`.

NHWC tensors are passed to torch as channels-last views, which copies nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dualutils_torch.arrays import adopt
from dualutils_torch.versions import ieee_float32

# Fewer pay too often for rearranging the filters; more push the activations out of the cache.
_IMAGES_PER_THREAD = 4


def default_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def has_started() -> bool:
    return bool(torch.cuda.is_initialized())


def upload(values: NDArray[Any]) -> Tensor:
    return adopt("images", values).to(default_device())


def placement(x: Tensor) -> torch.device:
    return x.device


def constants() -> AbstractContextManager[Any]:
    return torch.inference_mode(False)


def pack_filter(weight: NDArray[Any]) -> NDArray[Any]:
    # Still OIHW, but channels-last in memory.
    return np.ascontiguousarray(weight.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast, and neither TF32 nor bfloat16 inside float32 kernels."""
    switches = "cpu" if device.type in ("cpu", "xpu") else "cuda"  # Those two run on oneDNN.
    with ieee_float32(switches), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def infer(network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    chunks = (
        images.split(_IMAGES_PER_THREAD * torch.get_num_threads()) if images.is_cpu else [images]
    )
    with full_precision(images.device):
        return torch.cat([network(chunk.contiguous()) for chunk in chunks])


def _nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: tuple[int, int]
) -> Tensor:
    return _nhwc(functional.conv2d(_nchw(x), weight, bias, stride, padding))


def max_pool(x: Tensor, stride: int, padding: int) -> Tensor:
    return _nhwc(functional.max_pool2d(_nchw(x), 3, stride, padding))


def average_pool(x: Tensor) -> Tensor:
    return _nhwc(functional.avg_pool2d(_nchw(x), 3, 1, 1, count_include_pad=False))
