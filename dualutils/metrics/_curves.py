"""The exact areas under the ROC and the precision-recall curve."""

import math
from typing import Any, Literal, cast

import numpy as np

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.logits.batches import Batch
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.metrics import _reading
from dualutils.metrics._reading import PROBABILITY_SLACK

Average = Literal["macro", "micro"]
_Curve = Literal["auroc", "average_precision"]


def auroc(
    scores: ArrayT | HostData,
    labels: Array,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
    average: Average | None = None,
) -> ArrayT:
    """The exact area under the ROC curve: the chance that a positive outranks a negative.

    Ties count one half, and NaN scores rank last. Scores are ranked as they are, with no softmax.

    Args:
        scores: `(...)` for two classes, or `(..., C)` with a score for each class.
        labels: Of the scores' shape, where 0 is negative and all else positive; or `(...)`
            integer classes for `(..., C)` scores.
        mask: Boolean, true for the labels that count, along their leading axes.
        ignore_index: A label that does not count, such as -100.
        class_axis: The scores' axis of classes.
        average: "macro" is the mean of each class's area against the rest, and "micro" pools
            every score into one curve. Integer classes default to "macro". Labels of the scores'
            shape default to "micro", or to "macro" if `class_axis` is not -1.

    Returns:
        A float32 scalar; NaN without both positives and negatives. Integer classes that no
        sample has are left out of the mean.

    >>> float(auroc([0.1, 0.4, 0.4, 0.9], [0, 0, 1, 1]))
    0.875
    """
    given = _reading.Given(scores, labels, mask, ignore_index, class_axis)
    return cast(ArrayT, _read_and_score("auroc", given, average))


def average_precision(
    scores: ArrayT | HostData,
    labels: Array,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
    average: Average | None = None,
) -> ArrayT:
    """The mean, over the positives, of the precision among all that score at least as high.

    So equal scores share one threshold, as in scikit-learn, and nothing is interpolated. NaN
    scores rank last. Scores are ranked as they are, with no softmax.

    Args:
        scores: `(...)` for two classes, or `(..., C)` with a score for each class.
        labels: Of the scores' shape, where 0 is negative and all else positive; or `(...)`
            integer classes for `(..., C)` scores.
        mask: Boolean, true for the labels that count, along their leading axes.
        ignore_index: A label that does not count, such as -100.
        class_axis: The scores' axis of classes.
        average: "macro", the default, is the mean of each class's value against the rest.
            "micro" pools every score into one curve. Labels of the scores' shape with three or
            more axes need this or `class_axis`. Two classes warn without it, since the usual score
            is that of `scores[:, 1]` alone.

    Returns:
        A float32 scalar: 0 without positives, and NaN without samples. Integer classes that no
        sample has are left out of the mean.

    >>> float(average_precision([0.1, 0.4, 0.4, 0.9], [0, 0, 1, 0]))  # doctest: +ELLIPSIS
    0.333...
    """
    given = _reading.Given(scores, labels, mask, ignore_index, class_axis)
    return cast(ArrayT, _read_and_score("average_precision", given, average))


def _read_and_score(curve: _Curve, given: _reading.Given, average: Average | None) -> Array:
    ignore_index = class_labels.read_ignore_index(given.ignore_index)
    backend, (scores, labels, mask) = dispatch(
        scores=given.scores, labels=given.labels, mask=given.mask
    )
    validation.require_real(backend, "scores", scores)
    scores = _reading.keep_order(backend, given.scores, scores)
    scores, labels, mask = _reading.read_scores(backend, Batch(scores, labels, mask), given)
    has_columns = scores.ndim > labels.ndim or (scores.ndim > 1 and scores.shape[-1] > 1)
    if average is not None:
        macro = validation.choice("average", average, ("macro", "micro")) == "macro"
    elif not has_columns or scores.ndim > labels.ndim or given.class_axis != -1:
        macro = True
    else:
        macro = _default_for_equal_shapes(curve, tuple(scores.shape))
    if scores.ndim > labels.ndim:
        _warn_if_logits(backend, curve, given)
        # The two classes' ROC curves have one area, but their precisions differ.
        if curve == "average_precision" and average is None and scores.shape[-1] == 2:
            validation.warn_once(
                "average_precision of two columns",
                "average_precision of two columns is the mean over both classes, which hides a "
                'rare one. Pass scores[:, 1] to score class 1, or average="macro" for the mean',
            )
    area, lacking = _area(
        backend,
        scores,
        labels,
        mask,
        curve=curve,
        macro=macro and has_columns,
        ignore_index=ignore_index,
    )
    _warn_if_lacking(backend, curve, lacking, given)
    return area


def _default_for_equal_shapes(curve: _Curve, shape: tuple[int, ...]) -> bool:
    """Whether the last axis holds labels of their own, or only more samples."""
    choices = (
        'Pass average="macro" if the last axis holds a label for each class, or average="micro" '
        "to pool all scores into one curve"
    )
    if curve == "average_precision":
        if len(shape) > 2:
            raise ValueError(f"scores and labels of shape {shape} can be read two ways. {choices}")
        return True
    if len(shape) == 2:
        validation.warn_once(
            "auroc pools", f"auroc pools scores and labels of one shape. {choices}"
        )
    return False


def _warn_if_logits(backend: Backend, curve: _Curve, given: _reading.Given) -> None:
    scores = backend.peek(given.scores)
    if scores is None or scores.size == 0:
        return
    rows = np.moveaxis(scores, given.class_axis, -1)
    rows = rows[(0,) * (rows.ndim - 2)][:8].astype(np.float64)
    with np.errstate(all="ignore"):
        sums = np.stack([rows.sum(axis=-1), np.exp(rows).sum(axis=-1)])
    if (np.abs(sums - 1) > PROBABILITY_SLACK).all():
        validation.warn_once(
            ("logits as scores", curve),
            f"{curve} ranks each class's scores as they are, and these are not probabilities. "
            "Pass the softmax of logits; or, to rank raw scores, one-hot labels and average=",
        )


def _warn_if_lacking(
    backend: Backend, curve: _Curve, lacking: Array, given: _reading.Given
) -> None:
    seen = backend.peek(lacking)
    if seen is None:
        # The result is out of sight, but labels that are all alike may not be.
        labels = _reading.visible_labels(backend, given)
        if labels is None or labels.size == 0 or (labels != labels[0]).any():
            return
        if curve == "average_precision" and labels[0] != 0:
            return
    elif not seen:
        return
    needs = "positives and negatives" if curve == "auroc" else "positives"
    validation.warn_once(
        ("class absent", curve),
        f"{curve} needs {needs} for each class, and the labels lack some. It ranks a whole "
        "dataset, so pass all samples at once",
    )


@formula()
def _area(
    backend: Backend,
    scores: Array,
    labels: Array,
    mask: Array,
    *,
    curve: _Curve,
    macro: bool,
    ignore_index: int | None,
) -> tuple[Array, Array]:
    """The area, and whether there were samples but some curve lacked a class."""
    xp, by_class = backend.xp, scores.ndim > labels.ndim
    counted = class_labels.counted(labels, mask, ignore_index)
    counted = numerics.mask_or_ones(backend, labels, counted)
    if by_class:
        classes = xp.arange(scores.shape[-1], device=backend.device(scores))
        positive = labels[..., None] == classes
        spoiled = xp.any(counted & ~xp.any(positive, axis=-1))
        counted = counted[..., None]
    else:
        positive, spoiled = labels != 0, xp.any(counted & (labels != labels))

    curves = scores.shape[-1] if macro else 1
    shape = (math.prod(scores.shape) // curves, curves)
    # Widened, since autocast refuses to join arrays of the other half precision.
    scores = backend.stop_gradient(scores)
    scores = backend.widen(scores) if backend.kind(scores) == "float" else scores
    rows = [xp.reshape(x, shape).T for x in (scores, counted & positive, counted & ~positive)]
    positives, negatives = _count_per_score(backend, *rows)
    areas = (_roc if curve == "auroc" else _precision)(backend, positives, negatives)

    has_positives, has_negatives = xp.any(positives > 0, axis=-1), xp.any(negatives > 0, axis=-1)
    whole = has_positives & has_negatives if curve == "auroc" else has_positives
    included = has_positives if by_class else has_positives | has_negatives
    area = xp.sum(xp.where(included, areas, 0.0)) / xp.sum(backend.widen(included))
    lacking = xp.any(has_positives | has_negatives) & ~xp.all(whole)
    return xp.where(spoiled, math.nan, area), lacking


def _count_per_score(backend: Backend, scores: Array, *groups: Array) -> list[Array]:
    """How many of each group have each distinct score of a row, highest first; then zeros."""
    xp, (curves, size) = backend.xp, scores.shape
    order = backend.top_indices(scores, size)
    ranked = backend.take_along(scores, order)
    # Number the runs of equal scores. NaNs come last and form one run.
    previous = xp.concat([ranked[:, :1], ranked[:, :-1]], axis=1)
    run = xp.cumsum(backend.as_index((ranked != previous) & (previous == previous)), 1)
    starts = xp.arange(curves, device=backend.device(scores))[:, None] * size
    run = xp.reshape(run + starts, (curves * size,))

    def count(members: Array) -> Array:
        flags = xp.reshape(backend.as_index(backend.take_along(members, order)), (curves * size,))
        return xp.reshape(backend.add_rows(xp.zeros_like(run), run, flags), (curves, size))

    return [count(members) for members in groups]


def _roc(backend: Backend, positives: Array, negatives: Array) -> Any:
    xp = backend.xp
    through = xp.cumsum(negatives, 1)
    below, above = through[:, -1:] - through, through - negatives
    # In floats from here: the number of pairs overflows 32 bits at about 93,000 samples.
    weights, half = backend.widen(positives), backend.widen(negatives) / 2
    wins, losses = [xp.sum(weights * (backend.widen(x) + half), axis=-1) for x in (below, above)]
    return wins / (wins + losses)  # Unlike a count of pairs, this sum rounds as the wins do.


def _precision(backend: Backend, positives: Array, negatives: Array) -> Any:
    xp = backend.xp
    wrong, right = [backend.widen(xp.cumsum(x, 1)) for x in (negatives, positives)]
    weights, flagged = backend.widen(positives), (right + wrong).clip(1)
    gained, lost = [xp.sum(weights * (x / flagged), axis=-1) for x in (right, wrong)]
    return xp.where(gained > 0, gained / (gained + lost), 0.0)
