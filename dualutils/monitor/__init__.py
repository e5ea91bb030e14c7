"""Watching a run: meters, progress, a log file, a file of scalars and TensorBoard."""

from dualutils.monitor._history import ScalarLog, read_scalars
from dualutils.monitor._logger import get_logger
from dualutils.monitor._meter import Meter
from dualutils.monitor._progress import Progress
from dualutils.monitor._tensorboard import TensorBoard

__all__ = ["Meter", "Progress", "ScalarLog", "TensorBoard", "get_logger", "read_scalars"]
