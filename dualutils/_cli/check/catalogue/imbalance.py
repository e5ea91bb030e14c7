"""The cases for `du.imbalance`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step, as_precise_as
from dualutils._core.types import Array, Tree

_EDGES, _WINDOW = (0, 1, 2, 3, 4), (0.5, 1.0, 0.5)


def cases(data: Inputs) -> Iterator[Case]:
    imbalance = du.imbalance

    labels, features = data.between(-0.5, 4.5, 48), data.between(0.1, 2, 6, 4)
    window = imbalance.kernel_window()
    for call in (imbalance.label_density, imbalance.lds_weights):
        yield Case(f"imbalance.{call.__name__}", partial(call, window=window), (labels, _EDGES))
    m1, v1, m2, v2 = data.between(0.5, 2, 4, 4)
    v1[1] = 0
    for calibrate in (imbalance.calibrate_mean_var, imbalance.calibrate_mean_var_bayes):
        name = f"imbalance.{calibrate.__name__}"
        yield Step(name, calibrate, (features, m1, v1, m2, v2), grad=True)
    seen = data.between(0.1, 2, 48, 4)
    for probabilistic in (False, True):
        fds = imbalance.FDS(_EDGES, _WINDOW, probabilistic=probabilistic)
        yield Case("imbalance.FDS", partial(_learn, fds), (seen, labels))
    yield from _fds_steps(data, features, seen, labels)
    yield Case("imbalance.bin_edges", lambda x: imbalance.bin_edges(x).tolist(), (labels,))
    errors = 2 * data.normal(16), labels[:16], data.between(0.5, 2, 16)
    yield Step("imbalance.weighted_loss", _masked_loss, (*errors, data.mask(16)), grad=True)
    for kind in ("huber", "focal_l1"):
        loss = partial(imbalance.weighted_loss, kind=kind)
        yield Step("imbalance.weighted_loss", loss, errors, grad=True)
    shots = data.normal(48), labels, np.repeat(np.arange(3, dtype=np.float32), [101, 50, 5]), _EDGES
    yield Case("imbalance.shot_metrics", imbalance.shot_metrics, shots)


def _fds_steps(data: Inputs, features: Array, seen: Array, labels: Array) -> Iterator[Step]:
    fds = du.imbalance.FDS(_EDGES, _WINDOW)
    # So many more bins than rows that `observe` touches only the rows' own.
    fine = du.imbalance.FDS(np.linspace(0, 4, 129), _WINDOW)

    def observe(settings: du.imbalance.FDS, state: Tree, x: Array, y: Array, mask: Array) -> Tree:
        return settings.observe(state, x, y, mask=mask, donate=True)

    def start(settings: du.imbalance.FDS, x: Array) -> Tree:
        return settings.init(x.shape[1], like=x)

    few = data.normal(6, 320), np.round(labels[:6]), data.mask(6)
    for settings, batch in ((fds, (seen, labels, data.mask(48))), (fine, few)):
        call, init = partial(observe, settings), partial(start, settings)
        yield Step("imbalance.FDS.observe", call, batch, init=init)

    def apply(x: Array, y: Array, mask: Array, state: Tree) -> Array:
        return fds.apply(state, x, y, mask=mask)

    with du.use_backend("numpy"):
        learned = _learn(fds, seen, labels)
    arguments = features, labels[:6], data.mask(6), learned
    yield Step("imbalance.FDS.apply", apply, arguments, grad=True)


def _learn(fds: du.imbalance.FDS, features: Array, labels: Array) -> Tree:
    state = as_precise_as(features, fds.init(features.shape[1], like=features))
    return fds.end_epoch(fds.observe(state, features, labels))


def _masked_loss(predictions: Array, targets: Array, weights: Array, mask: Array) -> Array:
    return du.imbalance.weighted_loss(predictions, targets, weights, mask=mask)
