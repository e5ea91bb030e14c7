"""Scores for classifiers and regressors, for one batch or streamed over many."""

import sys as _sys

from dualutils.metrics._accuracy import AccuracyState, RealFakeAccuracy, TopKAccuracy
from dualutils.metrics._binary import RealFakeResult, real_fake_accuracy
from dualutils.metrics._binned_auroc import AUROC, AUROCState
from dualutils.metrics._calibration import Calibration, CalibrationState
from dualutils.metrics._classification import Classification, ClassificationState
from dualutils.metrics._collection import Collection, CollectionState
from dualutils.metrics._curves import auroc, average_precision
from dualutils.metrics._mean import Mean, MeanState
from dualutils.metrics._perplexity import Perplexity
from dualutils.metrics._ranking import TopK, topk, topk_accuracy, topk_correct
from dualutils.metrics._regression import Regression, RegressionState
from dualutils.metrics._summed import Metric, Summed, SummedState
from dualutils.metrics._temperature import fit_temperature

# Pickles name the module that defined a class.
_sys.modules[f"{__name__}._streaming"] = _sys.modules[__name__]

__all__ = [
    "AUROC",
    "AUROCState",
    "AccuracyState",
    "Calibration",
    "CalibrationState",
    "Classification",
    "ClassificationState",
    "Collection",
    "CollectionState",
    "Mean",
    "MeanState",
    "Metric",
    "Perplexity",
    "RealFakeAccuracy",
    "RealFakeResult",
    "Regression",
    "RegressionState",
    "Summed",
    "SummedState",
    "TopK",
    "TopKAccuracy",
    "auroc",
    "average_precision",
    "fit_temperature",
    "real_fake_accuracy",
    "topk",
    "topk_accuracy",
    "topk_correct",
]
