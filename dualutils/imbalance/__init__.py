"""Regression on imbalanced labels: label and feature distribution smoothing (LDS and FDS).

Bins are `[edges[i], edges[i + 1])`, and labels beyond the ends join the end bins. Labels and edges
are compared in float32. From Yang et al., "Delving into Deep Imbalanced Regression", ICML 2021,
and Wang and Wang, "Variational Imbalanced Regression: Fair Uncertainty Quantification via
Probabilistic Smoothing", NeurIPS 2023.
"""

from dualutils.imbalance._bins import bin_edges
from dualutils.imbalance._calibration import calibrate_mean_var, calibrate_mean_var_bayes
from dualutils.imbalance._errors import shot_metrics, weighted_loss
from dualutils.imbalance._fds import FDS, FDSState
from dualutils.imbalance._lds import label_density, lds_weights
from dualutils.imbalance._window import kernel_window

__all__ = [
    "FDS",
    "FDSState",
    "bin_edges",
    "calibrate_mean_var",
    "calibrate_mean_var_bayes",
    "kernel_window",
    "label_density",
    "lds_weights",
    "shot_metrics",
    "weighted_loss",
]
