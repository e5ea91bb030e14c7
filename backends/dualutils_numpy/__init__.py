"""dualutils' numpy backend: host arrays, one process.

Internal. This module satisfies `dualutils._core.protocol.Backend`, which documents every hook.
"""

from typing import Literal

import numpy as xp

from dualutils_numpy.arrays import (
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
from dualutils_numpy.averaging import *
from dualutils_numpy.collectives import all_stack, all_sum, count_replicas, find_replicas
from dualutils_numpy.head import *
from dualutils_numpy.logits import *
from dualutils_numpy.ranking import *
from dualutils_numpy.rows import *
from dualutils_numpy.tables import *
from dualutils_numpy.transforms import compile, scale_gradient, stop_gradient

name: Literal["numpy"] = "numpy"
