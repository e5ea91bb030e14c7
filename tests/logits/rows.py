"""The summary and its gradient, row by row in float64, and logits that have broken other code."""

import math

import numpy as np
import torch
from scipy.special import entr, logsumexp

import dualutils as du

NAN, INF = math.nan, math.inf
FIELDS = du.logits.Summary._fields[:-1]
LONG = 9001  # Two of the kernels' tiles, and part of a third.


def summary_of_row(row, label):
    classes = len(row)
    if not 0 <= label < classes:
        return [NAN] * 8 + [classes] * 4 + [True]
    order = sorted((i for i in range(classes) if not math.isnan(row[i])), key=lambda i: -row[i])
    rival = next((i for i in order if i != label), classes)
    total = logsumexp(row) if np.isfinite(row.max()) else NAN
    log_p, p = row - total, np.exp(row - total)
    return [
        *(log_p[label], total, entr(p).sum(), log_p.mean(), p.max(), (p * p).sum(), row.sum()),
        row[label] - (row[rival] if rival < classes else -INF),
        order[0] if order else classes,
        order.index(label) if label in order else classes,
        *(rival, label, True),
    ]


def expected_summary(logits, labels, mask=True):
    logits, labels = du.to_numpy(logits).astype(np.float64), du.to_numpy(labels)
    rows, mask = logits.reshape(-1, logits.shape[-1]), np.broadcast_to(mask, labels.shape)
    with np.errstate(all="ignore"):
        found = [
            summary_of_row(row, label) if counts else [0.0] * 8 + [0] * 4 + [False]
            for row, label, counts in zip(rows, labels.flat, mask.flat, strict=True)
        ]
    return {x: np.reshape([row[i] for row in found], labels.shape) for i, x in enumerate(FIELDS)}


def assert_summary(summary, logits, labels, mask=True):
    assert summary.num_classes == logits.shape[-1]
    for name, expected in expected_summary(logits, labels, mask).items():
        found = du.to_numpy(getattr(summary, name))
        assert found.shape == expected.shape, name
        if expected.dtype.kind == "f":
            assert found.dtype == np.float32, name
            # A sum of signed numbers rounds in proportion to their size, and not to its own.
            atol = 2e-6 * (math.sqrt(logits.shape[-1]) * 10 if name == "sum_of_logits" else 1)
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=atol, err_msg=name)
        else:
            assert found.dtype.kind == expected.dtype.kind, name
            np.testing.assert_array_equal(found, expected, err_msg=name)


def weighted(summary, weights):
    """A scalar whose upstream gradients are `weights`: one array for each of the first fields."""
    return sum((summary[i] * weights[i]).sum() for i in range(len(weights)))


def expected_gradient(logits, labels, weights, mask=True):
    """By autograd through torch's own softmax."""
    live = torch.tensor(np.broadcast_to(mask, labels.shape).copy())
    values = torch.tensor(du.to_numpy(logits).astype(np.float64)).clamp(-1e4)
    z = torch.where(live[..., None], values, 0).requires_grad_()
    log_p = z.log_softmax(-1)
    at_label = log_p.gather(-1, torch.tensor(labels)[..., None] * live[..., None])[..., 0]
    fields = at_label, z.logsumexp(-1), -(log_p.exp() * log_p).sum(-1), log_p.mean(-1)
    weighted(fields, torch.tensor(du.to_numpy(weights)) * live).backward()
    return z.grad.numpy()


def _traps():
    rng = np.random.default_rng(0)

    def draw(*shape):
        return np.float32(rng.normal(0, 3, shape)), rng.integers(0, shape[-1], shape[:-1])

    yield "short rows", *draw(2, 70, 5), True
    yield "one class", *draw(3, 1), True
    yield "one row", *map(np.asarray, draw(7)), True
    yield "a partial last tile", *draw(3, LONG), True
    yield "whole tiles", *draw(2, 8192), True

    logits, labels = draw(3, LONG)
    yield "near 1,000", logits + 1000, labels, True
    yield "rising", np.sort(logits), labels, True
    yield "ties in every tile", np.round(logits / 9), labels, True

    ruled_out = logits.copy()
    ruled_out[0, :5000], ruled_out[1, 1:], ruled_out[2, ::2] = -INF, -INF, -INF
    yield "ruled out", ruled_out, np.array([LONG - 1, 0, 1]), True

    logits, labels = draw(4, 6)
    logits[1], logits[2, 3], labels[1:3] = NAN, INF, (-100, 2**31 - 1)
    yield "masked garbage", logits, labels, np.array([True, False, False, True])
    yield "every row masked", logits, labels, np.zeros(4, bool)


TRAPS = {name: trap for name, *trap in _traps()}


def awkward_rows(classes=4, rows=600):
    """Ties, both zeros, infinities and NaN, in every arrangement that a short row allows."""
    rng = np.random.default_rng(0)
    values = np.float32([NAN, -NAN, INF, -INF, -INF, 0.0, -0.0, 1.0, 1.0, -2.0])
    picks = [rng.choice(rng.choice(len(values), 3), classes) for _ in range(rows)]
    return values[np.array(picks)], rng.integers(0, classes, rows)
