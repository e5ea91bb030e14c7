"""Finding wrong labels from the logits that one training run computes anyway."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualutils._core import collectives, numerics, states, validation
from dualutils._core.backends import backend_of
from dualutils._core.dispatch import dispatch, formula, write_tables
from dualutils._core.labels import read_ignore_index
from dualutils._core.logits import batches
from dualutils._core.logits.batches import Batch
from dualutils._core.logits.summary import count_classes
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas
from dualutils.curriculum import _batches, _suspects

# A choice is one int32: a probability in its high bits, and a class in its low ones. The largest
# is then the most confident, in whatever order batches, replicas and merges bring them.
_MAX_CLASSES = 2**20
_LEVELS = 2**11 - 1
_NO_CHOICE = -1
_SEVERAL = 2**31 - 1  # Stands for both choices of a sample that has several labels, as a text has.
_READ = ("log_prob", "confidence", "margin", "label", "rival")
_RULED_OUT = -16.0  # The log probability that stands for -inf: that of float32's last digit.


class AuditState(NamedTuple):
    """The state of `LabelAudit`: five numbers for each sample.

    Attributes:
        totals: `(num_instances, 3)` sums over the visits: of 1, and of the log probabilities
            of the label and of the best other class.
        choices: `(num_instances, 2)` packed records of the label, and of the other class that
            the model gave the highest probability.
    """

    totals: Array
    choices: Array


@dataclass(frozen=True)
class LabelAudit:
    """Ranks the samples by how likely their label is wrong, and suggests the right one.

    Give it each training batch's logits, from the first epoch on. It works with any loss. Among
    documents, or other samples of many labels each, it finds the outliers at both ends. The
    margin is from Pleiss et al., "Identifying Mislabeled Data using the Area Under the Margin
    Ranking", NeurIPS 2020.

    Args:
        num_instances: The size of the dataset.

    >>> audit = LabelAudit(3)
    >>> state = audit.update(audit.init(), [[4.0, 0.0], [4.0, 0.0]], [0, 1], [0, 2])
    >>> result = audit.compute(state)
    >>> result["suspects"].tolist(), result["suggested"].tolist()
    ([2], [0, -1, 0])
    """

    num_instances: int

    def __post_init__(self) -> None:
        size = validation.integer("num_instances", self.num_instances, minimum=0)
        validation.set_fields(self, num_instances=size)

    def init(self, like: Array = None) -> AuditState:
        """An empty state.

        Args:
            like: An array whose backend and device the state takes. Without it, the state is
                NumPy until the first update moves it.
        """
        totals = np.zeros((self.num_instances, 3), np.float32)
        choices = np.full((self.num_instances, 2), _NO_CHOICE, np.int32)
        return states.place(AuditState(totals, choices), like)

    def update(
        self,
        state: AuditState,
        logits: Array,
        labels: Array,
        indices: Array,
        *,
        mask: Array = None,
        ignore_index: int | None = None,
        class_axis: int = -1,
        donate: bool = False,
        across: Across = None,
    ) -> AuditState:
        """Record a batch. A row that holds NaN or +inf is left out.

        Args:
            state: From `init`, `update` or `merge`.
            logits: The model's own `(..., C)` scores, with no temperature applied, a
                `logits.Linear` head, or their `logits.Summary`.
            labels: `(...)` class ids.
            indices: Each sample's position in the dataset. They may cover only the leading axes,
                so that a sequence or image has one index, and the mean over its labels. In a
                packed batch, give each token its document's index.
            mask: True for the samples that count, aligned with their leading axes.
            ignore_index: A label that marks samples to skip, such as -100.
            class_axis: The axis of `logits` that holds the classes; 1 for `(N, C, H, W)`.
            donate: Give up `state`, so that the cost does not depend on `num_instances`.
            across: The replicas that share the batch. Each records all of it.

        Returns:
            The new state.

        Raises:
            IndexError: If a label or index that counts is out of range, and is on the host.
        """
        self._check("state", state)
        ignore_index = read_ignore_index(ignore_index)
        backend, batch, indices, state = _batches.read(
            Batch(logits, labels, mask),
            indices,
            state,
            num_instances=self.num_instances,
            ignore_index=ignore_index,
            class_axis=class_axis,
            allow_soft=False,
        )
        if not 2 <= count_classes(batch.logits) <= _MAX_CLASSES:
            raise ValueError(
                f"logits must have 2 to {_MAX_CLASSES} classes, got {count_classes(batch.logits)}. "
                "For a binary classifier's single logit z, pass the pair (0, z)"
            )
        return _record(
            backend,
            state,
            batches.without_gradient(backend, batch),
            indices,
            ignore_index=ignore_index,
            donate=donate,
            replicas=collectives.find(backend, across, *batches.arrays_of(batch), indices),
        )

    def merge(self, a: AuditState, b: AuditState) -> AuditState:
        """The state that has seen the batches of both `a` and `b`, such as two runs'."""
        self._check("a", a)
        self._check("b", b)
        backend, (a, b) = dispatch(a=a, b=b)
        return _merge(backend, a, b)

    def compute(self, state: AuditState) -> dict[str, NDArray[Any]]:
        """Judge every sample from `state`. Waits for the device.

        Returns:
            NumPy arrays. The first three have shape `(num_instances,)`.

            - `score`: the mean cross-entropy, which is high for a wrong label. NaN if never seen.
            - `margin`: the mean of the label's logit minus the best other. NaN if never seen.
            - `suggested`: for a suspect, the other class that the model was surest of. For any
              other sample its own label. -1 if it was never seen, or has several labels.
            - `suspects`: the indices whose labels look wrong, by falling score. Their margins are
              negative, by more than their class's rarity explains. If most samples have several
              labels, their margins are also far below the others', as for garbled text.
            - `too_easy`: among such samples, the indices whose margins are far above the
              others', as for repeated text, by rising score.
        """
        self._check("state", state)
        totals, choices = (backend_of(x).to_numpy(x) for x in state)
        seen = totals[:, 0] > 0
        at_label, at_rival = totals[:, 1:].T / np.where(seen, totals[:, 0], np.nan)
        score, margin = 0 - at_label, at_label - at_rival
        label, rival = choices.T.astype(np.int64) % _MAX_CLASSES
        is_suspect, is_easy = np.zeros((2, self.num_instances), bool)
        has_one = seen & (choices != _SEVERAL).any(axis=1)
        if has_one.sum() < seen.sum() / 2:
            is_suspect[seen], is_easy[seen] = _suspects.find_outliers(margin[seen], totals[seen, 0])
        else:
            columns = at_label, at_rival, label, rival
            is_suspect = margin < 0
            is_suspect[has_one] = _suspects.look_wrong(*[x[has_one] for x in columns])
        suspects, easy = np.flatnonzero(is_suspect), np.flatnonzero(is_easy)
        return {
            "score": score,
            "margin": margin,
            "suggested": np.where(has_one, np.where(is_suspect, rival, label), -1),
            "suspects": suspects[np.argsort(-score[suspects], kind="stable")],
            "too_easy": easy[np.argsort(score[easy], kind="stable")],
        }

    def _check(self, name: str, state: AuditState) -> None:
        validation.require_state(name, state, AuditState)
        states.require_shape(name, state.totals, (self.num_instances, 3), self)


@formula()
def _record(
    backend: Backend,
    state: AuditState,
    batch: Batch,
    indices: Array,
    *,
    ignore_index: int | None,
    donate: bool,
    replicas: Replicas,
) -> AuditState:
    rows, size = math.prod(batch.labels.shape), state.totals.shape[0]
    if not donate:
        state = AuditState(*map(backend.copy, state))
    if size == 0 or rows == 0:
        return state
    summary = batches.summarize(backend, batch, ignore_index, _READ)
    # How far apart a sequence's rows may be, with time on the last axis or on the first.
    strides = (1,) if indices.ndim == 1 else (1, math.prod(indices.shape[1:]))
    indices, in_range = numerics.clip_ids(backend, _batches.flat(backend, indices), size)
    mask = numerics.combine_masks(
        _batches.flat(backend, summary.mask), _batches.spread(backend, in_range, rows)
    )
    found = *[_batches.flat(backend, getattr(summary, x)) for x in _READ], indices, mask
    if replicas is None:
        return AuditState(*write_tables(_add, backend, state, *found, strides=strides))
    return AuditState(*_add(backend, state, *found, strides=strides, replicas=replicas))


def _add(
    backend: Backend,
    tables: Sequence[Array],
    log_prob: Array,
    confidence: Array,
    margin: Array,
    label: Array,
    rival: Array,
    indices: Array,
    mask: Array,
    *,
    strides: tuple[int, ...],
    replicas: Replicas = None,
) -> tuple[Array, Array]:
    """Add each row's log probability and class, of the label and of its rival."""
    xp = backend.xp
    at_rival = xp.fmin(xp.log(confidence), log_prob - margin)  # The latter may be -inf - -inf.
    totals = xp.stack([xp.ones_like(log_prob), log_prob, at_rival], axis=1)
    totals = xp.nan_to_num(totals, neginf=_RULED_OUT)
    levels = xp.astype(xp.exp(totals[:, 1:]) * _LEVELS, xp.int32)
    ids = xp.stack([label, rival, _batches.spread(backend, indices, label.shape[0])], axis=1)
    choices = levels * _MAX_CLASSES + ids[:, :2]
    for stride in strides:  # A sequence shows as neighbours with one index and two labels.
        repeats = ids == xp.roll(ids, stride, axis=0)
        choices = xp.where(repeats[:, 2:] > repeats[:, :1], _SEVERAL, choices)
    counted = numerics.combine_masks(confidence > 0, mask)  # False for NaN.
    if numerics.drop_if_all_true(backend, counted) is not None:
        totals = xp.where(counted[:, None], totals, 0.0)
        choices = xp.where(counted[:, None], choices, _NO_CHOICE)
    if indices.shape[0] < log_prob.shape[0]:
        totals = _batches.by_index(backend, totals, indices.shape[0]).sum(1)
        choices = xp.max(_batches.by_index(backend, choices, indices.shape[0]), axis=1)
    indices, totals, choices = collectives.join(backend, [indices, totals, choices], replicas)
    return (
        backend.add_rows(tables[0], indices, totals),
        backend.max_rows(tables[1], indices, xp.astype(choices, xp.int32, copy=False)),
    )


@formula()
def _merge(backend: Backend, a: AuditState, b: AuditState) -> AuditState:
    return AuditState(a.totals + b.totals, backend.xp.maximum(a.choices, b.choices))
