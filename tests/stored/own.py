"""Classes of a user's own. Stored pickles name this module and these classes, so neither moves."""

import numpy as np

import dualutils as du


class Within(du.metrics.Summed):
    """An exact count, a float sum and a vector, with a setting that identifies its states."""

    def __init__(self, tolerance):
        self.tolerance = tolerance

    def zeros(self):
        return {"close": 0, "error": 0.0, "far": np.zeros(2, np.int64)}

    def terms(self, predictions, targets):
        error = abs(predictions - targets)
        return {"close": error < self.tolerance, "error": error, "far": (1 * (error > 1), 1)}

    def result(self, totals):
        return {name: totals[name] / totals["samples"] for name in ("close", "error", "far")}


class LargestLogit:
    """A metric that is not a `Summed`."""

    def init(self, like=None):
        return {"largest": du.asarray(np.float32(0), like=like)}

    def update(self, state, logits, labels, **options):
        return self.merge(state, {"largest": logits.max()})

    def merge(self, a, b):
        return {"largest": du.namespace(b["largest"]).maximum(a["largest"], b["largest"])}

    def compute(self, state):
        return {"largest": float(state["largest"])}
