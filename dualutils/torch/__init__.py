"""PyTorch adapters: objects that own their state and update it in place."""

from dualutils._core.backends import load_backend as _load_backend

_load_backend("torch")  # Without torch, this names the extra to install.

from dualutils.torch._curriculum import CurriculumLoss
from dualutils.torch._ema import ModelEMA
from dualutils.torch._fds import FDSLayer
from dualutils.torch._sampler import EvalSampler
from dualutils.torch._train_sampler import TrainSampler
from dualutils.torch._weights import set_requires_grad

__all__ = [
    "CurriculumLoss",
    "EvalSampler",
    "FDSLayer",
    "ModelEMA",
    "TrainSampler",
    "set_requires_grad",
]
