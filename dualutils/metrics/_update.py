"""One update of any number of `Summed` metrics that share their totals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from dualutils._core import collectives, numerics, validation
from dualutils._core import labels as class_labels
from dualutils._core.backends import load_backend
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.logits import batches
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import FIELDS, Summary, count_classes
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Across, Array, Replicas
from dualutils.metrics import _binary, _reading, _totals
from dualutils.metrics._layout import SAMPLES
from dualutils.metrics._totals import Slot, Term, Totals

Reads = Literal["logits", "real or fake", "scores", "anything"]
"""What a metric takes. Several that share a batch read it in the first of their ways."""

_SMALL_BATCH = 2**14  # Logits.
_WAYS: tuple[Reads, ...] = get_args(Reads)


class Member(NamedTuple):
    """A `Summed`. If it is `built_in`, its terms come from a summary inside the formula."""

    metric: Any
    slots: tuple[Slot, ...]
    reads: Reads
    built_in: bool


def update(
    members: Sequence[Member],
    totals: Totals,
    arrays: Sequence[Any],
    mask: Array,
    ignore_index: int | None,
    class_axis: int,
    across: Across,
) -> Totals:
    if len(arrays) == 0:
        raise TypeError("update needs a batch after the state")
    ignore_index = class_labels.read_ignore_index(ignore_index)
    given = _reading.Given(arrays[0], arrays[-1], mask, ignore_index, class_axis)
    needs = [member.reads for member in members]
    reads = [way for way in _WAYS if way in needs][0]  # noqa: RUF015
    if reads == "real or fake" and any([need != reads for need in needs]):  # noqa: C419
        reads = "logits"
    own = [type(member.metric).__name__ for member in members if not member.built_in]
    if own and isinstance(arrays[0], Summary):
        validation.refuse_summary(f"{own[0]}, a metric with terms of its own,")

    shared = None
    if reads == "anything":
        named = {f"batch[{i}]": arrays[i] for i in range(len(arrays))}
        backend, (*values, mask, totals) = dispatch(**named, mask=mask, state=totals)
        values, mask = _read_anything(backend, values, mask, given)
    else:
        if len(arrays) != 2:
            first = "scores" if reads == "scores" else "logits"
            raise TypeError(f"update needs {first} and labels, got {len(arrays)} arrays")
        whole = any([not m.built_in or m.metric._needs_logits() for m in members])  # noqa: C419
        backend, dispatched, (totals,) = _reading.dispatch_batch(given, whole, state=totals)
        keys = None
        if reads == "logits":
            batch = _reading.read_logits(backend, dispatched, given)
            keys = _reading.read_keys(backend, dispatched.logits, given)
        elif reads == "scores":
            batch = _reading.read_scores(backend, dispatched, given)
            keys = _reading.read_fingerprints(backend, batch, given)
        else:
            batch, ignore_index = _binary.read_batch(backend, dispatched, given), None
        for member in members:
            if member.reads != "anything":
                member.metric._check(batch)
        shared, (*values, mask) = (batch, keys), batches.arrays_of(batch)

    terms: list[list[Term] | None] = [None] * len(members)
    if own:
        values, mask = _hide_skipped_labels(backend, values, mask, ignore_index)
        terms = [None if m.built_in else _own_terms(backend, m, values, mask) for m in members]
    # A user's metric stays out of the settings: it need not be hashable, nor constant.
    plan = tuple([m if m.built_in else replace(m, metric=None) for m in members])
    return _add(
        backend,
        totals,
        shared if len(own) < len(members) else None,
        terms,
        mask if own else None,
        plan=plan,
        ignore_index=ignore_index,
        replicas=collectives.find(backend, across, *values),
    )


@formula()
def _add(
    backend: Backend,
    totals: Totals,
    shared: tuple[Batch, Array] | None,
    terms: list[Any],
    mask: Array,
    *,
    plan: tuple[Member, ...],
    ignore_index: int | None,
    replicas: Replicas,
) -> Totals:
    if shared is not None and replicas is None and all([x is None for x in terms]):  # noqa: C419
        views = _small_host_views(backend, [*shared[0], shared[1], *totals])
        if views is not None:
            arguments: Any = Totals(*views[4:]), (Batch(*views[:3]), views[3]), terms, None
            options: dict[str, Any] = {"plan": plan, "ignore_index": ignore_index, "replicas": None}
            added = _add(load_backend("numpy"), *arguments, **options)
            return Totals(*[None if x is None else backend.adopt("state", x) for x in added])
    if shared is not None:
        batch, keys = shared
        asked = [name for member in plan if member.built_in for name in member.metric._fields]
        wanted = tuple([name for name in FIELDS if name in asked])
        summary = _reading.summarize(backend, batch, keys, ignore_index, wanted)
        mask = (
            class_labels.counted(batch.labels, batch.mask, ignore_index)
            if summary is None
            else summary.mask
        )
        classes = 0 if summary is None else count_classes(summary)
        ignores_a_class = ignore_index is not None and 0 <= ignore_index < classes
    pairs = []
    for i, member in enumerate(plan):
        if member.built_in:
            seen = keys if summary is None else summary  # Binary scores have only fingerprints.
            if ignores_a_class:
                seen = member.metric._ignoring(backend, summary, ignore_index)
            named = member.metric._terms(backend, batch, seen)
            pairs += [(slot, _as_term(named[slot.name])) for slot in member.slots]
        else:
            pairs += [(member.slots[j], terms[i][j]) for j in range(len(member.slots))]
    return _totals.add_batch(backend, totals, pairs, mask, replicas)


def _small_host_views(backend: Backend, arrays: list[Array]) -> list[Array] | None:
    """NumPy views of another backend's arrays, if they are free and the logits are few.

    Such a batch costs what its hundred operations cost to call, and NumPy's cost about half.
    """
    views = None if isinstance(arrays[0], Summary) else backend.host_views(arrays)
    if views is None or views[0].size > _SMALL_BATCH or backend.uses_kernel(arrays[0]):
        return None
    return views


def _as_term(term: Any) -> Term:
    if not isinstance(term, tuple):
        return Term(None, term)
    return Term(term[0], None if isinstance(term[1], int) and term[1] == 1 else term[1])


def _read_anything(
    backend: Backend, batch: list[Array], mask: Array, given: _reading.Given
) -> tuple[list[Array], Array]:
    """For a user's metric alone: `class_axis` is the first array's, and the labels come last."""
    for i, x in enumerate(batch):
        validation.require_real(backend, f"batch[{i}]", x)
    first = class_labels.classes_last(backend, batch[0], given.class_axis, "batch[0]")
    batch = [first, *batch[1:]]
    if mask is not None:
        mask = validation.as_mask(backend, mask)
    if given.ignore_index is not None:
        mask = validation.sample_mask(backend, mask, tuple(batch[-1].shape))
    return batch, mask


def _hide_skipped_labels(
    backend: Backend, batch: list[Array], mask: Array, ignore_index: int | None
) -> tuple[list[Array], Array]:
    """Mask the ignored labels, and make all masked ones 0, so that `terms` may index with them."""
    labels = batch[-1]
    if ignore_index is not None:
        mask = class_labels.counted(_reading.comparable(backend, labels), mask, ignore_index)
    if mask is None or backend.kind(labels) != "int" or labels.shape[: mask.ndim] != mask.shape:
        return batch, mask
    return [*batch[:-1], labels * validation.sample_mask(backend, mask, tuple(labels.shape))], mask


def _own_terms(backend: Backend, member: Member, batch: list[Array], mask: Array) -> list[Term]:
    """Call a user's `terms`, and check them against the slots. The last slot counts samples."""
    owner, slots = f"{type(member.metric).__name__}.terms", member.slots[:-1]
    named = member.metric.terms(*[backend.stop_gradient(x) for x in batch])
    names = [slot.name for slot in slots]
    if not isinstance(named, Mapping) or sorted(named) != sorted(names):
        found = list(named) if isinstance(named, Mapping) else type(named).__name__
        raise ValueError(f"{owner} must return a dict with the keys of zeros, {names}, got {found}")
    terms, shapes = [], []
    for slot in slots:
        term, shape = _read_term(backend, f"{owner}[{slot.name!r}]", slot, named[slot.name], mask)
        terms.append(term)
        shapes.append(shape)
    summed_up = shapes[0] == () and all([x.ndim > 0 for x in batch])  # noqa: C419
    if summed_up or any([shape != shapes[0] for shape in shapes]):  # noqa: C419
        raise ValueError(
            f"{owner} must give each sample's own terms, not their sum, and the same samples for "
            f"every total; got samples of shapes {shapes} for {names}. {SAMPLES!r} counts them"
        )
    if math.prod(shapes[0]) > max([math.prod(x.shape) for x in batch]):
        raise ValueError(
            f"{owner} gave samples of shape {shapes[0]} for arrays of shapes "
            f"{[tuple(x.shape) for x in batch]}, which have been broadcast against each other. "
            "Give the arrays one shape, as with predictions[:, 0]"
        )
    xp = backend.xp
    return [*terms, Term(None, xp.ones(shapes[0], dtype=xp.bool, device=backend.device(batch[0])))]


def _read_term(
    backend: Backend, name: str, slot: Slot, term: Any, mask: Array
) -> tuple[Term, tuple[int, ...]]:
    """The term with its positions made safe, and the shape of its samples."""
    position, value = term if isinstance(term, tuple) else (None, term)
    _, (position, value) = dispatch(**{f"the index of {name}": position, name: value})
    validation.require_real(backend, name, value)
    if slot.exact and backend.kind(value) == "float" and 0 not in value.shape:
        raise TypeError(f"{name} is {value.dtype}, but zeros made it a count; start it at 0.0")
    value = backend.stop_gradient(value)
    if position is None:
        leading = value.ndim - len(slot.shape)
        if leading < 0 or tuple(value.shape[leading:]) != slot.shape:
            raise ValueError(
                f"{name} must have the samples' axes and then its total's, {slot.shape}, "
                f"got {tuple(value.shape)}"
            )
        return Term(None, value), tuple(value.shape[:leading])

    validation.require_kind(backend, f"the index of {name}", position, "int")
    shape = tuple(position.shape)
    if len(slot.shape) != 1 or tuple(value.shape) not in (shape, ()):
        raise ValueError(
            f"{name} is (index, value), so its total must be a vector and the two must have one "
            f"shape; got a total of {slot.shape}, {shape} and {tuple(value.shape)}"
        )
    mask = validation.sample_mask(backend, mask, shape)
    validation.require_in_range(backend, f"the index of {name}", position, slot.shape[0], mask)
    position, valid = numerics.safe_ids(backend.as_index(position), slot.shape[0])
    return Term(position, backend.xp.where(valid, value, backend.xp.zeros_like(value))), shape
