"""Top-k selection and accuracy. Ties go to the lowest index, and NaN ranks last."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, cast

from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData


class TopK(NamedTuple, Generic[ArrayT]):
    """The result of `topk`."""

    values: ArrayT
    indices: ArrayT


def topk(x: ArrayT | HostData, k: int) -> TopK[ArrayT]:
    """The k largest entries along the last axis, largest first. `values` is differentiable.

    >>> topk([2.0, float("nan"), 7.0, 2.0], 3).indices.tolist()
    [2, 0, 3]
    """
    backend, (x,) = dispatch(x=x)
    validation.require_real(backend, "x", x)
    k = validation.integer("k", k, minimum=0)
    if x.ndim == 0 or k > x.shape[-1]:
        raise ValueError(
            f"x must have at least k={k} entries on its last axis, got {tuple(x.shape)}"
        )
    return _topk(backend, x, k=k)


@formula(per_sample=True)
def _topk(backend: Backend, x: Array, *, k: int) -> TopK:
    indices = backend.top_indices(x, k)
    return TopK(backend.take_along(x, indices), indices)


def topk_correct(logits: ArrayT | HostData, labels: Array, k: int = 1) -> ArrayT:
    """Whether each label is among the k highest of its `(..., C)` logits.

    >>> topk_correct([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 2], k=2).tolist()
    [True, False]
    """
    backend, _, logits, labels, _ = read_batch(None, logits, labels, None)
    return cast(ArrayT, _correct(backend, logits, labels, k=validation.integer("k", k)))


@formula(per_sample=True)
def _correct(backend: Backend, logits: Array, labels: Array, *, k: int) -> Array:
    return _hits(backend, logits, labels, None, (k,))[0]


def topk_accuracy(
    logits: ArrayT | HostData, labels: Array, k: int | Sequence[int] = 1, *, mask: Array = None
) -> ArrayT:
    """The fraction of labels among their k highest logits: a scalar, or one for each of several k.

    >>> topk_accuracy([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 0], k=(1, 2)).tolist()
    [0.5, 1.0]
    """
    backend, _, logits, labels, mask = read_batch(None, logits, labels, mask)
    single = not isinstance(k, (tuple, list, range))
    return cast(ArrayT, _accuracy(backend, logits, labels, mask, ks=read_ks(k), single=single))


@formula()
def _accuracy(
    backend: Backend,
    logits: Array,
    labels: Array,
    mask: Array,
    *,
    ks: tuple[int, ...],
    single: bool,
) -> Array:
    counts = count_hits(backend, logits, labels, mask, ks)
    return numerics.fraction(backend, counts[0] if single else counts[:-1], counts[-1])


def read_ks(k: Any) -> tuple[int, ...]:
    ks = k if isinstance(k, (tuple, list, range)) else (k,)
    if len(ks) == 0:
        raise ValueError(f"k must hold at least one integer, got {k!r}")
    return tuple([validation.integer("k", each) for each in ks])


def read_batch(
    state: Any, logits: Array, labels: Array, mask: Array
) -> tuple[Backend, Any, Array, Array, Array]:
    backend, (logits, ids, counted, state) = dispatch(
        logits=logits, labels=labels, mask=mask, state=state
    )
    shape = validation.sample_shape(backend, logits)
    ids = validation.sample_ids(backend, "labels", ids, shape)
    counted = validation.sample_mask(backend, counted, shape)
    validation.require_in_range(backend, "labels", labels, logits.shape[-1], mask)
    return backend, state, logits, ids, counted


def _hits(
    backend: Backend, logits: Array, labels: Array, mask: Array, ks: tuple[int, ...]
) -> list[Array]:
    logits = backend.stop_gradient(logits)
    classes = logits.shape[-1]
    labels, valid = numerics.safe_ids(labels, classes)
    index = labels[..., None]
    value = backend.take_along(logits, index)
    valid = valid & (value == value)[..., 0]  # A NaN at the label is wrong for every k.
    if mask is not None:
        valid = valid & mask
    ahead = backend.count_ahead(logits, index, value)
    return [valid & (ahead < min(k, classes)) for k in ks]


def count_hits(
    backend: Backend, logits: Array, labels: Array, mask: Array, ks: tuple[int, ...]
) -> Array:
    """The correct samples for each k, then all samples."""
    hits = _hits(backend, logits, labels, mask, ks)
    return numerics.count_each(backend, [*hits, numerics.mask_or_ones(backend, labels, mask)])
