"""The cases for `du.imbalance`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step, as_precise_as
from dualutils._core.types import Array

_EDGES, _WINDOW = (0, 1, 2, 3, 4), (0.5, 1.0, 0.5)


def cases(data: Inputs) -> Iterator[Case]:
    imbalance = du.imbalance

    def smooth(features: Array, seen: Array, labels: Array, *, probabilistic: bool) -> Array:
        fds = imbalance.FDS(_EDGES, _WINDOW, probabilistic=probabilistic)
        state = as_precise_as(seen, fds.init(seen.shape[1], like=seen))
        state = fds.end_epoch(fds.observe(state, seen, labels))
        return fds.apply(state, features, labels[: len(features)])

    labels, features = data.between(-0.5, 4.5, 48), data.between(0.1, 2, 6, 4)
    window = imbalance.kernel_window()
    for call in (imbalance.label_density, imbalance.lds_weights):
        yield Case(f"imbalance.{call.__name__}", partial(call, window=window), (labels, _EDGES))
    m1, v1, m2, v2 = data.between(0.5, 2, 4, 4)
    v1[1] = 0
    for calibrate in (imbalance.calibrate_mean_var, imbalance.calibrate_mean_var_bayes):
        name = f"imbalance.{calibrate.__name__}"
        yield Step(name, calibrate, (features, m1, v1, m2, v2), grad=True)
    batch = features, data.between(0.1, 2, 48, 4), labels
    yield Case("imbalance.FDS", partial(smooth, probabilistic=False), batch, grad=True)
    yield Case("imbalance.FDS", partial(smooth, probabilistic=True), batch)
    errors = 2 * data.normal(16), labels[:16], data.between(0.5, 2, 16)
    for kind in ("huber", "focal_l1"):
        loss = partial(imbalance.weighted_loss, kind=kind)
        yield Step("imbalance.weighted_loss", loss, errors, grad=True)
    shots = data.normal(48), labels, np.repeat(np.arange(3, dtype=np.float32), [101, 50, 5]), _EDGES
    yield Case("imbalance.shot_metrics", imbalance.shot_metrics, shots)
