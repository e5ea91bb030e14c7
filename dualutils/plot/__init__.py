"""Pictures of results. They need matplotlib: install dualutils with its `plot` extra.

Each call draws on `ax`, or on a new figure, and returns matplotlib's axes; `curves`, which may
draw several, returns the figure.
"""

from dualutils.plot._classifier import confusion, reliability
from dualutils.plot._curriculum import curriculum
from dualutils.plot._curves import curves
from dualutils.plot._data import label_density, suspects

__all__ = ["confusion", "curriculum", "curves", "label_density", "reliability", "suspects"]
