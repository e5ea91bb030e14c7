"""dualutils' jax backend: jitted kernels and lax collectives.

Internal. This module satisfies `dualutils._core.protocol.Backend`, which documents every hook.
"""

from typing import Literal

import jax.numpy as xp

from dualutils_jax.arrays import (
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
from dualutils_jax.averaging import *
from dualutils_jax.collectives import all_stack, all_sum, count_replicas, find_replicas
from dualutils_jax.head import *
from dualutils_jax.logits import *
from dualutils_jax.ranking import *
from dualutils_jax.rows import *
from dualutils_jax.tables import *
from dualutils_jax.transforms import compile, scale_gradient, stop_gradient

name: Literal["jax"] = "jax"
