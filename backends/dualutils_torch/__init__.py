"""dualutils' torch backend: tensor kernels and torch.distributed.

Internal. This module satisfies `dualutils._core.protocol.Backend`, which documents every hook.
"""

from typing import Literal

import array_api_compat.torch as xp

from dualutils_torch.arrays import (
    adopt,
    as_index,
    can_follow,
    copy,
    device,
    find_dtype,
    kind,
    matmul,
    move,
    peek,
    to_dlpack,
    to_numpy,
    widen,
)
from dualutils_torch.averaging import *
from dualutils_torch.collectives import all_stack, all_sum, count_replicas, find_replicas
from dualutils_torch.head import *
from dualutils_torch.logits import *
from dualutils_torch.ranking import *
from dualutils_torch.rows import *
from dualutils_torch.tables import *
from dualutils_torch.transforms import compile, scale_gradient, stop_gradient

name: Literal["torch"] = "torch"
