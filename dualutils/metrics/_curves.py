"""The exact areas under the ROC and the precision-recall curve."""

import math
from typing import Any, Literal, cast

from dualutils._core import labels as class_labels
from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.logits.batches import Batch
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData
from dualutils.metrics import _reading

Average = Literal["macro", "micro"]
_Curve = Literal["auroc", "average_precision"]
_PERCENT_SLACK = 5  # Percentages are often rounded to whole numbers.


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

    Ties count one half, and NaN scores rank last. Float64 scores on the host keep their order.

    Args:
        scores: `(...)` for two classes, or `(..., C)` with a score for each class. Beside integer
            classes, floats outside [0, 1] go through a softmax, unless they are percentages.
        labels: 0 or 1, of the scores' shape; or `(...)` integer classes for `(..., C)` scores. Any
            other label raises, or where it cannot be seen makes the result NaN.
        mask: True or nonzero for the labels that count, along their leading axes.
        ignore_index: A label that does not count, such as -100.
        class_axis: The scores' axis of classes.
        average: "macro", the default, is the mean of each class's area against the rest. "micro"
            pools every score into one curve. Labels of the scores' shape with three or more axes
            need this or `class_axis`.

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
    scores rank last.

    Args:
        scores: `(...)` for two classes, or `(..., C)` with a score for each class. Beside integer
            classes, floats outside [0, 1] go through a softmax, unless they are percentages.
        labels: 0 or 1, of the scores' shape; or `(...)` integer classes for `(..., C)` scores. Any
            other label raises, or where it cannot be seen makes the result NaN.
        mask: True or nonzero for the labels that count, along their leading axes.
        ignore_index: A label that does not count, such as -100.
        class_axis: The scores' axis of classes.
        average: "macro", the default, is the mean of each class's value against the rest.
            "micro" pools every score into one curve. Labels of the scores' shape with three or
            more axes need this or `class_axis`. Without it, two classes give the value of class 1.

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
    if average is not None:
        validation.choice("average", average, ("macro", "micro"))
    backend, arrays = dispatch(scores=given.scores, labels=given.labels, mask=given.mask)
    batch = _reading.read_scores(backend, Batch(*arrays), given)
    keys = _reading.read_keys(backend, arrays[0], given)
    shape, by_class = tuple(batch.logits.shape), _reading.has_classes(batch)
    has_columns = by_class or (len(shape) > 1 and shape[-1] > 1)
    is_open = average is None and given.class_axis == -1
    if is_open and has_columns and not by_class and len(shape) > 2:
        raise ValueError(
            f'scores and labels of shape {shape} can be read two ways. Pass average="macro" if the '
            'last axis holds a label for each class, or average="micro" to pool all scores into '
            "one curve"
        )
    area, lacking = _area(
        backend,
        batch,
        None if keys is None else backend.xp.reshape(keys, shape),
        curve=curve,
        macro=has_columns and average != "micro",
        binary=by_class and shape[-1] == 2 and average is None,
        ignore_index=ignore_index,
    )
    _warn_if_lacking(backend, curve, lacking, given)
    return area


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
    batch: Batch,
    keys: Array,
    *,
    curve: _Curve,
    macro: bool,
    binary: bool,
    ignore_index: int | None,
) -> tuple[Array, Array]:
    """The area, and whether there were samples but some curve lacked a class."""
    xp, (scores, labels, mask), by_class = backend.xp, batch, _reading.has_classes(batch)
    counted = class_labels.counted(labels, mask, ignore_index)
    counted = numerics.mask_or_ones(backend, labels, counted)
    # Widened, since autocast refuses to join arrays of the other half precision.
    scores = backend.widen(scores) if backend.kind(scores) == "float" else scores
    keys = scores if keys is None else keys
    if by_class:
        classes = xp.arange(scores.shape[-1], device=backend.device(scores))
        positive = labels[..., None] == classes
        spoiled = xp.any(counted & ~xp.any(positive, axis=-1))
        counted = counted[..., None]
        if backend.kind(scores) == "float":
            in_percent = abs(xp.sum(scores, axis=-1, keepdims=True) - 100) < _PERCENT_SLACK
            are_logits = xp.any(counted & ((scores < 0) | (scores > 1)))
            are_logits = are_logits & xp.any(counted & ((scores < 0) | ~in_percent))
            keys = xp.where(are_logits, _log_softmax(backend, scores), keys)
        if binary:
            keys, positive, by_class = keys[..., 1:], positive[..., 1:], False
    else:
        positive = labels == 1
        spoiled = xp.any(counted & ~positive & (labels != 0))

    curves = keys.shape[-1] if macro else 1
    shape = (math.prod(keys.shape) // curves, curves)
    rows = [xp.reshape(x, shape).T for x in (keys, counted & positive, counted & ~positive)]
    positives, negatives = _count_per_score(backend, *rows)
    areas = (_roc if curve == "auroc" else _precision)(backend, positives, negatives)

    has_positives, has_negatives = xp.any(positives > 0, axis=-1), xp.any(negatives > 0, axis=-1)
    whole = has_positives & has_negatives if curve == "auroc" else has_positives
    included = has_positives if by_class else has_positives | has_negatives
    area = xp.sum(xp.where(included, areas, 0.0)) / xp.sum(backend.widen(included))
    lacking = xp.any(has_positives | has_negatives) & ~xp.all(whole)
    return xp.where(spoiled, math.nan, area), lacking


def _log_softmax(backend: Backend, logits: Array) -> Array:
    """The top class is kept out of the sum, or all that lead by 17 or more would tie at 0."""
    xp = backend.xp
    gaps = logits - xp.max(logits, axis=-1, keepdims=True)
    others = xp.sum(xp.where(gaps == 0, 0.0, xp.exp(gaps)), axis=-1, keepdims=True)
    tops = xp.sum(xp.astype(gaps == 0, gaps.dtype), axis=-1, keepdims=True)
    return gaps - xp.log1p(others + (tops - 1))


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
