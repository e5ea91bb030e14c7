"""Several metrics with one state, one update and one result."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from dualutils._core import labels as class_labels
from dualutils._core import states
from dualutils._core.types import Across, Array
from dualutils.metrics import _layout, _summed, _totals, _update
from dualutils.metrics._mean import Mean
from dualutils.metrics._regression import Regression
from dualutils.metrics._summed import Metric, Summed
from dualutils.metrics._totals import Totals

# The arrays of the metrics that have no labels.
_PLAIN_BATCHES: dict[type, tuple[str, ...]] = {
    Mean: ("values",),
    Regression: ("predictions", "targets"),
}


class CollectionState(NamedTuple):
    """The state of `Collection`.

    Attributes:
        totals: The packed counts and sums, under a label of the metrics that share them.
        others: The states of the metrics that are not made of sums, by name.
    """

    totals: dict[str, Totals]
    others: dict[str, Any]

    def _from_stored(self, *stored: Any) -> dict[str, Any]:
        return _layout.from_stored(self, *stored)


class Collection:
    """Metrics that take the same batch, as one metric.

    The classification metrics and `Summed` ones share their work on the logits and their totals,
    so with `across` they make two collectives at most. Any other `Metric` makes its own update.

    Args:
        ignore_index: A label whose samples do not count in any update, such as -100.
        **metrics: The metrics, by name.

    >>> from dualutils.metrics import Classification, TopKAccuracy
    >>> metrics = Collection(top=TopKAccuracy(k=2), classes=Classification(3))
    >>> result = metrics.compute(metrics.update(metrics.init(), [[3, 2, 1], [1, 2, 3]], [0, 1]))
    >>> result["top2"], result["accuracy"]
    (1.0, 0.5)
    """

    def __init__(self, *, ignore_index: int | None = None, **metrics: Metric) -> None:
        if not metrics:
            raise ValueError("Collection needs at least one metric, as name=metric")
        self._metrics, self._ignore_index = metrics, class_labels.read_ignore_index(ignore_index)
        skipped = {} if ignore_index is None else {"ignore_index": self._ignore_index}
        self._arguments: dict[str, Any] = {**metrics, **skipped}
        self._summed: dict[str, Summed] = {}
        self._others: dict[str, Metric] = {}
        for name, metric in sorted(metrics.items()):
            if isinstance(metric, type) or not isinstance(metric, Metric):
                raise TypeError(
                    f"{name} must be a metric, with init, update, merge and compute; got {metric!r}"
                )
            if isinstance(metric, Summed) and _has_the_usual_methods(metric):
                self._summed[name] = metric
            else:
                self._others[name] = metric
        self._members = [metric._planned()[1] for metric in self._summed.values()]
        labels = [f"{name}={metric._planned()[0].label}" for name, metric in self._summed.items()]
        self._layout = _layout.make(
            f"Collection({', '.join([*labels, *self._others])})",
            [slot for member in self._members for slot in member.slots],
        )
        takes_logits = any(member.reads in ("logits", "real or fake") for member in self._members)
        for name, metric in self._others.items():
            if takes_logits and isinstance(metric, (Mean, Regression)):
                raise ValueError(
                    f"every metric of a Collection gets the same batch, and {name} does not take "
                    "logits and labels; keep it apart. Perplexity's loss is the mean cross-entropy"
                )
        self._plain = {
            name: _PLAIN_BATCHES[type(metric)]
            for name, metric in self._others.items()
            if type(metric) in _PLAIN_BATCHES
        }

    def __repr__(self) -> str:
        return f"Collection({', '.join(f'{k}={m!r}' for k, m in self._arguments.items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collection) and self._arguments == other._arguments

    def __hash__(self) -> int:
        return hash(self._layout.label)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._arguments), ()

    def init(self, like: Array = None) -> CollectionState:
        """An empty state: NumPy until the first update moves it, or on `like`'s device."""
        totals = states.place(_totals.zeros(self._layout.slots), like)
        others = {name: metric.init(like) for name, metric in self._others.items()}
        return CollectionState({self._layout.label: totals}, others)

    def update(
        self,
        state: CollectionState,
        *batch: Array,
        mask: Array = None,
        ignore_index: int | None = None,
        class_axis: int = -1,
        across: Across = None,
    ) -> CollectionState:
        """Add a batch to every metric.

        Args:
            state: From `init`, `update` or `merge`. It is left as it was.
            *batch: The arrays that the metrics take. For a classifier, `(..., C)` logits, their
                `logits.Summary` or a `logits.Linear` head, and then `(...)` integer labels.
            mask: True or nonzero for the samples that count, along the samples' leading axes.
            ignore_index: A label whose samples do not count, in place of the collection's own.
            class_axis: The logits' axis of classes.
            across: A JAX axis name or a torch process group, to add every replica's batch.

        Returns:
            The new state.
        """
        totals = _layout.unpack("state", state, CollectionState, self._layout)
        ignore_index = self._ignore_index if ignore_index is None else ignore_index
        for name, takes in self._plain.items():
            if len(batch) != len(takes) or ignore_index is not None or class_axis != -1:
                raise TypeError(
                    f"every metric of a Collection gets the same batch, here of {len(batch)} "
                    f"arrays, but {name} takes only {' and '.join(takes)}, with no ignore_index "
                    "or class_axis; keep it apart"
                )
        if len(self._members) > 0:
            totals = _update.update(
                self._members, totals, batch, mask, ignore_index, class_axis, across
            )
        # Only the options in use are passed on, since a metric need not know the others.
        options = {"mask": mask, "ignore_index": ignore_index, "across": across}
        options = {name: value for name, value in options.items() if value is not None}
        if class_axis != -1:
            options["class_axis"] = class_axis
        others = {k: m.update(state.others[k], *batch, **options) for k, m in self._others.items()}
        return CollectionState({self._layout.label: totals}, others)

    def merge(self, a: CollectionState, b: CollectionState) -> CollectionState:
        """The state that has seen the batches of both `a` and `b`."""
        totals = _summed.merge_totals(a, b, CollectionState, self._layout)
        others = {k: m.merge(a.others[k], b.others[k]) for k, m in self._others.items()}
        return CollectionState(totals, others)

    def compute(self, state: CollectionState) -> dict[str, Any]:
        """Every metric's result for `state`, in one dict. Waits for the device.

        Returns:
            The metrics' own keys, except that a key which several give becomes "name/key" for
            each. A result that is a single number goes under its metric's name.
        """
        packed = _layout.unpack("state", state, CollectionState, self._layout)
        totals = _totals.read(packed, [member.slots for member in self._members])
        results = {k: m._finish(t) for (k, m), t in zip(self._summed.items(), totals, strict=True)}
        for name, metric in self._others.items():
            result = metric.compute(state.others[name])
            results[name] = dict(result) if isinstance(result, Mapping) else {name: result}
        uses = Counter(key for result in results.values() for key in result)
        return {
            key if uses[key] == 1 else f"{name}/{key}": value
            for name in self._metrics
            for key, value in results[name].items()
        }


def _has_the_usual_methods(metric: Summed) -> bool:
    """Whether it can share its totals, as a subclass with methods of its own cannot."""
    methods = metric.init, metric.update, metric.merge, metric.compute
    return all(getattr(each, "__module__", "").startswith("dualutils.") for each in methods)
