"""Where a metric's totals lie in its state, and the label that ties a state to its metric."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dualutils._core import states, validation
from dualutils._core.arrays import to_numpy
from dualutils._core.backends import backend_of
from dualutils._core.types import Array
from dualutils.metrics import _totals
from dualutils.metrics._totals import Slot, Totals

Reader = Callable[[Any], Any]

SAMPLES = "samples"
_LONGEST_LABEL = 120  # Some checkpoint formats make a file name of it.
_MOST_ENTRIES = 2**27  # Of 8 bytes each. An update needs several times as much.


class Layout(NamedTuple):
    """A state holds `{label: Totals}`. As a key, the label is static under jit, and is saved."""

    label: str
    slots: tuple[Slot, ...]
    counts: int
    sums: int
    ks: tuple[int, ...]  # Of a `TopKAccuracy`, to read what 0.2.0 stored.


_by_label: dict[str, Layout] = {}  # A checkpoint is restored from a state, without its metric.


def make(label: str, slots: Sequence[Slot], ks: tuple[int, ...] = ()) -> Layout:
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL - 9]} {zlib.crc32(label.encode()):08x}"
    _by_label[label] = Layout(label, tuple(slots), *_totals.sizes(slots), ks)
    return _by_label[label]


def counts(owner: Any, size: int, remedy: str) -> Array:
    """The zeros of `size` counts, for a metric whose settings may ask for too many."""
    if size > _MOST_ENTRIES:
        raise ValueError(
            f"{describe(owner)} needs a state of {size / 2**27:.1f} GiB, and the limit is 1. "
            f"{remedy}"
        )
    return np.zeros(size, np.int8)


def describe(metric: Any) -> str:
    """The class and its plain settings. Saved states hold this, so its form must not change."""
    if dataclasses.is_dataclass(metric):
        names = [field.name for field in dataclasses.fields(metric) if field.compare]
    else:
        names = sorted(vars(metric))
    settings = [(name, _plain(getattr(metric, name))) for name in names if name[0] != "_"]
    text = ", ".join([f"{name}={value!r}" for name, value in settings if value is not None])
    return f"{type(metric).__name__}({text})"


def _plain(value: Any) -> Any:
    """`value` if its repr is the same in every process, or else None."""
    if isinstance(value, (tuple, list)):
        return tuple([_plain(each) for each in value])
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, (int, float, str)) else None


def read_slots(owner: str, zeros: Any, added: Sequence[str]) -> list[Slot]:
    """The slots that a metric's `zeros()` declares."""
    if not isinstance(zeros, Mapping):
        raise TypeError(f"{owner}.zeros must return a dict, got {type(zeros).__name__}")
    slots = []
    for name, zero in zeros.items():
        value = np.asarray(zero)
        if name == SAMPLES:
            raise ValueError(f"{owner}.zeros must not hold {SAMPLES!r}, which is counted for you")
        if value.dtype.kind not in "biuf" or value.size == 0 or value.any():
            raise ValueError(
                f"{owner}.zeros must give {name!r} as 0, 0.0 or an array of zeros, got {zero!r}"
            )
        slots.append(Slot(name, value.dtype.kind != "f", value.shape, name in added))
    return slots


def unpack(name: str, state: Any, kind: type, layout: Layout) -> Totals:
    """The totals of a state, which must come from a metric of the same class and settings."""
    labelled: Any = validation.require_state(name, state, kind).totals
    labelled = _upgraded(labelled, layout)
    if layout.label not in labelled:
        raise ValueError(f"{name} does not belong to {layout.label}, but to {', '.join(labelled)}")
    totals: Totals = labelled[layout.label]
    counts, sums = layout.counts, layout.sums
    states.require_shape(name, totals.tally, (2, counts) if counts else None, layout.label)
    states.require_shape(name, totals.total, (sums,) if sums else None, layout.label)
    return totals


def _upgraded(stored: Any, layout: Layout) -> Any:
    """Today's labelled totals, from those of 0.2.0 or an accuracy's bare tally. Others stay."""
    if isinstance(stored, Mapping):
        totals = stored.get(layout.label)
    else:
        totals = Totals(_by_rank(stored, layout.ks) if layout.ks else stored, None, None)
        stored = {layout.label: totals}
    if totals is None or totals.tally is None or totals.tally.shape[-1] == layout.counts:
        return stored
    added, _ = _totals.sizes([slot for slot in layout.slots if slot.added])
    if tuple(totals.tally.shape) != (2, layout.counts - added):
        return stored
    xp = backend_of(totals.tally).xp
    zeros = xp.broadcast_to(xp.zeros_like(totals.tally[:, :1]), (2, added))
    return {layout.label: totals._replace(tally=xp.concat([totals.tally, zeros], axis=1))}


def _by_rank(tally: Array, ks: tuple[int, ...]) -> Array:
    """0.2.0 counted the labels within each k, and then all of them."""
    if tuple(tally.shape) != (2, len(ks) + 1):
        raise ValueError(f"the stored state does not belong to TopKAccuracy(k={ks})")
    xp = backend_of(tally).xp
    columns, within = [xp.zeros_like(tally[:, 0])] * (max(ks) + 1), 0
    for k, i in sorted({k: i for i, k in enumerate((*ks, max(ks) + 1))}.items()):
        columns[k - 1], within = tally[:, i] - within, tally[:, i]
    return xp.stack(columns, axis=1)


def from_stored(like: Any, stored: dict[str, Any], read: Reader) -> dict[str, Any]:
    """A state's `_from_stored`: today's fields from a checkpoint's, which `read` fills in."""
    layout = _by_label.get(next(iter(like.totals)))
    if layout is None:
        return stored
    if set(stored) == {"tally"}:
        return {"totals": _upgraded(to_numpy(read(stored["tally"])), layout)}
    labelled = stored.get("totals")
    if not (isinstance(labelled, dict) and layout.label in labelled):
        return stored
    fields = read(labelled[layout.label])
    totals = Totals(**{name: x if x is None else to_numpy(x) for name, x in fields.items()})
    return stored | {"totals": _upgraded({layout.label: totals}, layout)}
