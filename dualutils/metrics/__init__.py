"""Top-k, real/fake accuracy and AUROC, for one batch or streamed over many."""

from dualutils.metrics._binary import RealFakeResult, auroc, real_fake_accuracy
from dualutils.metrics._ranking import TopK, topk, topk_accuracy, topk_correct
from dualutils.metrics._streaming import (
    AccuracyState,
    Mean,
    MeanState,
    RealFakeAccuracy,
    TopKAccuracy,
)

__all__ = [
    "AccuracyState",
    "Mean",
    "MeanState",
    "RealFakeAccuracy",
    "RealFakeResult",
    "TopK",
    "TopKAccuracy",
    "auroc",
    "real_fake_accuracy",
    "topk",
    "topk_accuracy",
    "topk_correct",
]
