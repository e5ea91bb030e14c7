"""Temperature scaling."""

import functools
import math

import numpy as np

from dualutils._core import labels as class_labels
from dualutils._core import numerics
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.logits import batches
from dualutils._core.logits.batches import Batch
from dualutils._core.protocol import Backend
from dualutils._core.types import Array
from dualutils.metrics import _reading, _refusals

_WIDEST_SEARCH = 60.0  # In the temperature's logarithm.
_FIELDS = ("log_prob", "sum_of_logits", "margin", "label")


def fit_temperature(
    logits: Array,
    labels: Array,
    *,
    mask: Array = None,
    ignore_index: int | None = None,
    class_axis: int = -1,
) -> float:
    """The T that minimises the cross-entropy of `logits / T` (Guo et al., 2017).

    Fit it on samples that the model was not trained on. Dividing by it changes no prediction.
    It makes about ten passes over the logits on their own device, and waits for each.

    Args:
        logits: `(..., C)` logits or log-probabilities. -inf rules a class out.
        labels: `(...)` integer classes.
        mask: True or nonzero for the samples that count, along the samples' leading axes.
        ignore_index: A label whose samples do not count, such as -100.
        class_axis: The logits' axis of classes.

    Returns:
        A positive float. It is above 1 for a model that is too confident.

    Raises:
        ValueError: If no temperature is best: no sample counts, none is wrong, the logits are no
            better than chance, or one of them is NaN. Also if they are probabilities.

    >>> round(fit_temperature([[2.0, 0.0]] * 4, [0, 0, 0, 1]), 4)  # 2 / ln 3
    1.8205
    """
    from scipy.optimize import brentq

    ignore_index = class_labels.read_ignore_index(ignore_index)
    given = _reading.Given(logits, labels, mask, ignore_index, class_axis)
    backend, (logits, labels, mask) = dispatch(logits=logits, labels=labels, mask=mask)
    batch = _reading.read_logits(backend, Batch(logits, labels, mask), given)
    gaps, summary = _gaps(backend, batch, ignore_index=ignore_index)
    samples, bad, wrong, distance = backend.to_numpy(summary).tolist()
    if not samples:
        raise ValueError("fit_temperature got no samples that count")
    if bad:
        raise ValueError(
            f"{bad:.0f} samples have a logit of NaN or +inf, -inf at their label, or a label that "
            "is no class. If they are padding, pass ignore_index= or mask="
        )
    _refusals.no_probabilities(distance / samples)
    if not wrong:
        raise ValueError(
            "no sample is misclassified, so the loss falls for ever as the temperature goes to 0. "
            "Fit on more samples, which the model was not trained on"
        )

    @functools.cache
    def slope(log_temperature: float) -> float:
        """Of the loss, against 1 / T. The loss is convex in that, so the slope has one root."""
        inverse = backend.adopt("T", np.asarray(math.exp(-log_temperature)), gaps, narrow=True)
        return float(backend.to_numpy(_slope(backend, gaps, inverse)))

    if slope(_WIDEST_SEARCH) >= 0:
        raise ValueError(
            "the logits are no better than chance, so the loss falls for ever as the temperature "
            "rises. Check that the labels belong to these logits"
        )
    direction = 1.0 if slope(0.0) > 0 else -1.0
    near, far = 0.0, direction
    while slope(far) * direction > 0 and abs(far) < _WIDEST_SEARCH:
        near, far = far, direction * min(2 * abs(far), _WIDEST_SEARCH)
    return math.exp(brentq(slope, near, far, xtol=1e-7))


@formula()
def _gaps(backend: Backend, batch: Batch, *, ignore_index: int | None) -> tuple[Array, Array]:
    """Each logit less its label's, 0 in masked rows; and the sums that show if a fit exists."""
    xp, summary = backend.xp, batches.summarize(backend, batch, ignore_index, _FIELDS)
    counted = numerics.mask_or_ones(backend, batch.labels, summary.mask)
    logits, ids = backend.widen(batch.logits), summary.label.clip(None, batch.logits.shape[-1] - 1)
    gaps = xp.where(counted[..., None], logits - backend.pick(logits, ids[..., None]), 0.0)
    unsound = ~xp.isfinite(summary.log_prob)
    counts = numerics.count_each(backend, [counted, unsound, summary.margin < 0])
    distance = xp.sum(xp.where(counted, abs(summary.sum_of_logits - 1), 0.0))
    return gaps, xp.concat([xp.astype(counts, distance.dtype), distance[None]])


@formula()
def _slope(backend: Backend, gaps: Array, inverse: Array) -> Array:
    xp = backend.xp
    # Subtracted before scaling, so that nothing overflows.
    odds = xp.exp((gaps - xp.max(gaps, axis=-1, keepdims=True)) * inverse)
    weighted = xp.nan_to_num(odds * gaps)  # A class that is ruled out gives 0 * -inf.
    return xp.sum(xp.sum(weighted, axis=-1) / xp.sum(odds, axis=-1))
