"""Where a metric's totals lie in its state, and the label that ties a state to its metric."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dualutils._core import states, validation
from dualutils.metrics import _totals
from dualutils.metrics._totals import Slot, Totals

SAMPLES = "samples"
_LONGEST_LABEL = 120  # Some checkpoint formats make a file name of it.


class Layout(NamedTuple):
    """A state holds `{label: Totals}`. As a key, the label is static under jit, and is saved."""

    label: str
    slots: tuple[Slot, ...]
    counts: int
    sums: int


def make(label: str, slots: Sequence[Slot]) -> Layout:
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL - 9]} {zlib.crc32(label.encode()):08x}"
    return Layout(label, tuple(slots), *_totals.sizes(slots))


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


def read_slots(owner: str, zeros: Any) -> list[Slot]:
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
        slots.append(Slot(name, value.dtype.kind != "f", value.shape))
    return slots


def unpack(name: str, state: Any, kind: type, layout: Layout) -> Totals:
    """The totals of a state, which must come from a metric of the same class and settings."""
    labelled: Any = validation.require_state(name, state, kind).totals
    if layout.label not in labelled:
        raise ValueError(f"{name} does not belong to {layout.label}, but to {', '.join(labelled)}")
    totals: Totals = labelled[layout.label]
    counts, sums = layout.counts, layout.sums
    states.require_shape(name, totals.tally, (2, counts) if counts else None, layout.label)
    states.require_shape(name, totals.total, (sums,) if sums else None, layout.label)
    return totals
