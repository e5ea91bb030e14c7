"""Flax and optax adapters."""

from dualutils._core.backends import missing_extra as _missing_extra

try:
    import flax as _flax
    import optax as _optax
except ModuleNotFoundError as _error:
    raise _missing_extra("dualutils.flax", "flax", _error) from _error

from dualutils.flax._curriculum import CurriculumLoss
from dualutils.flax._ema import ModelEMA
from dualutils.flax._fds import FDSLayer
from dualutils.flax._optax import ema_params, ema_state, track_ema

__all__ = ["CurriculumLoss", "FDSLayer", "ModelEMA", "ema_params", "ema_state", "track_ema"]
