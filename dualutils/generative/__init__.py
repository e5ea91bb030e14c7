"""FID, Inception Score, KID and precision/recall, with the networks that they are measured by."""

import sys as _sys

from dualutils.generative._frechet import frechet_distance
from dualutils.generative._inception_score import InceptionScore, inception_score
from dualutils.generative._kernel_distance import KernelDistance, kernel_distance
from dualutils.generative._moments import Moments, MomentsState
from dualutils.generative._networks import _extractors, _inception
from dualutils.generative._networks._extractors import DINOv2, GanMetricsInception, InceptionOutput
from dualutils.generative._networks._inception import Inception
from dualutils.generative._pipeline import _evaluate
from dualutils.generative._pipeline._evaluate import Evaluation, evaluate, statistics
from dualutils.generative._pixels import image_grid, save_image_grid, to_uint8
from dualutils.generative._prdc import PRDC, prdc
from dualutils.generative._statistics import Statistics, load_statistics, save_statistics

__all__ = [
    "PRDC",
    "DINOv2",
    "Evaluation",
    "GanMetricsInception",
    "Inception",
    "InceptionOutput",
    "InceptionScore",
    "KernelDistance",
    "Moments",
    "MomentsState",
    "Statistics",
    "evaluate",
    "frechet_distance",
    "image_grid",
    "inception_score",
    "kernel_distance",
    "load_statistics",
    "prdc",
    "save_image_grid",
    "save_statistics",
    "statistics",
    "to_uint8",
]


# Pickles name the module that defined a function or class, so its old names stay importable.
for _module in (_evaluate, _extractors, _inception):
    _sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
