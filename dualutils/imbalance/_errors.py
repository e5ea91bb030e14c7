"""Regression errors: weighted for training, and split by how rare the label is for evaluation."""

import math
from typing import Any, Literal, TypeAlias, cast, get_args

import numpy as np
from numpy.typing import NDArray

from dualutils._core import numerics, validation
from dualutils._core.backends import load_backend
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.imbalance import _bins

LossKind: TypeAlias = Literal["l1", "mse", "huber", "focal_l1", "focal_mse"]


def weighted_loss(
    predictions: ArrayT | HostData,
    targets: Array,
    weights: Array = None,
    *,
    kind: LossKind = "l1",
    mask: Array = None,
) -> ArrayT:
    """The mean of `weights * loss`, with one prediction, target and weight for each sample.

    Args:
        predictions: Of any shape S, or `(*S, 1)`. The loss is differentiable in them.
        targets: Of shape S or `(*S, 1)`. They are matched to the predictions, never broadcast.
        weights: Of shape S or `(*S, 1)`, as from `lds_weights`. None weighs all alike.
        kind: "l1", "mse", "huber" (with a threshold of 1), or "focal_l1" or "focal_mse", which
            multiply the loss of an error e by `2 * sigmoid(0.2 * |e|) - 1`.
        mask: True or nonzero for the samples that count, over the leading axes of S.

    Returns:
        A scalar in float32, or in float64 if an argument is. A loss over no samples is 0.

    >>> float(weighted_loss([[1.0], [5.0]], [2.0, 2.0], weights=[3.0, 1.0]))
    3.0
    """
    kind = validation.choice("kind", kind, get_args(LossKind))
    backend, (predictions, targets, weights, mask) = dispatch(
        predictions=predictions, targets=targets, weights=weights, mask=mask
    )
    predictions, targets = _pair(backend, predictions, targets)
    shape = tuple(predictions.shape)
    if weights is not None:
        validation.require_real(backend, "weights", weights)
        weights = validation.per_sample("weights", weights, shape)
    mask = validation.sample_mask(backend, mask, shape)
    return cast(ArrayT, _weighted_loss(backend, predictions, targets, weights, mask, kind=kind))


@formula()
def _weighted_loss(
    backend: Backend, predictions: Array, targets: Array, weights: Array, mask: Array, *, kind: str
) -> Array:
    xp = backend.xp

    def unmasked(x: Array) -> Array:
        return x if mask is None else xp.where(mask, x, 0.0)

    errors = unmasked(backend.widen(predictions) - backend.widen(targets))
    if kind == "huber":
        slopes = numerics.clip(backend, errors, -1.0, 1.0)
        losses = slopes * (errors - slopes / 2)
    else:
        losses = errors * errors if kind.endswith("mse") else numerics.absolute(backend, errors)
    if kind.startswith("focal"):  # 2 sigmoid(x) - 1 is tanh(x / 2), which stays exact near 0.
        losses = losses * xp.tanh(0.1 * numerics.absolute(backend, errors))
    if weights is not None:
        losses = losses * unmasked(backend.widen(weights))
    if mask is None:
        return xp.sum(losses) / max(math.prod(losses.shape), 1)
    size = numerics.count(backend, mask)
    return xp.sum(losses) / xp.astype(xp.where(size > 0, size, 1), losses.dtype)


def shot_metrics(
    predictions: Array,
    targets: Array,
    train_labels: Array,
    edges: Array,
    *,
    thresholds: tuple[int, int] = (20, 100),
) -> dict[str, dict[str, float]]:
    """Errors over all samples, and over those whose labels were common or rare in training.

    It waits for the device, and raises as `lds_weights` does if the edges miss `train_labels`.

    Args:
        predictions: Of any shape S, or `(*S, 1)`.
        targets: Of shape S or `(*S, 1)`.
        train_labels: The labels of the whole training set, of any shape.
        edges: The `(bins + 1,)` rising edges, as from `bin_edges`.
        thresholds: A bin is few-shot with fewer training labels than the first, many-shot with
            more than the second, and otherwise medium-shot.

    Returns:
        For each of "all", "many", "medium" and "few", a dict of Python numbers: "mae", "mse",
        "gmean" (the geometric mean of the absolute errors) and "count". The errors of an empty
        group are NaN.

    >>> shot_metrics([1.5, 5.5], [0.5, 1.5], [0.5] * 101, edges=[0, 1, 2])["few"]
    {'mae': 4.0, 'mse': 16.0, 'gmean': 4.0, 'count': 1}
    """
    bins = _bins.Bins(edges)
    few_below, many_above = _read_thresholds(thresholds)
    backend, (predictions, targets, train_labels) = dispatch(
        predictions=predictions, targets=targets, train_labels=train_labels
    )
    validation.require_real(backend, "train_labels", train_labels)
    predictions, targets, train_labels = [
        backend.to_numpy(x).astype(np.float64).reshape(-1)
        for x in (*_pair(backend, predictions, targets), train_labels)
    ]
    host = load_backend("numpy")
    _bins.require_no_nan(host, "targets", targets)
    _bins.require_no_nan(host, "train_labels", train_labels)
    _bins.require_fitting("train_labels", train_labels, bins)
    with np.errstate(all="ignore"):  # An exact prediction has a log of -inf, and a gmean of 0.
        counts = _bins.count(host, _bins.assign(host, train_labels, bins), bins.size)
        shots = counts[_bins.assign(host, targets, bins)]
        errors = np.abs(predictions - targets)
        many, few = shots > many_above, shots < few_below
        return {
            "all": _summarise(errors),
            "many": _summarise(errors[many]),
            "medium": _summarise(errors[~many & ~few]),
            "few": _summarise(errors[few]),
        }


def _read_thresholds(thresholds: Any) -> tuple[int, int]:
    if not isinstance(thresholds, (tuple, list)) or len(thresholds) != 2:
        raise TypeError(f"thresholds must be a pair of counts (few, many), got {thresholds!r}")
    few = validation.integer("thresholds[0]", thresholds[0], 0)
    return few, validation.integer("thresholds[1]", thresholds[1], few)


def _summarise(errors: NDArray[Any]) -> dict[str, float]:
    def mean(values: NDArray[Any]) -> float:
        return float(values.mean()) if len(values) else math.nan

    gmean = math.exp(mean(np.log(errors)))
    return {"mae": mean(errors), "mse": mean(errors**2), "gmean": gmean, "count": len(errors)}


def _pair(backend: Backend, predictions: Array, targets: Array) -> tuple[Array, Array]:
    """Match `(N,)` with `(N, 1)`, which would otherwise broadcast to N x N errors."""
    validation.require_real(backend, "predictions", predictions)
    validation.require_real(backend, "targets", targets)
    # Inside vmap, a sample's prediction is (1,) and its target a scalar.
    if tuple(predictions.shape[-1:]) == (1,) and (predictions.ndim > 1 or targets.ndim == 0):
        predictions = predictions[..., 0]
    return predictions, validation.per_sample("targets", targets, tuple(predictions.shape))
