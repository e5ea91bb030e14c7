"""What the plots share: their axes, their colours, and reading their arguments."""

import os
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

from dualutils._core.arrays import to_numpy
from dualutils._core.backends import missing_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Told apart with any common kind of colour blindness.
BLUE, ORANGE, GREY = "#2b6cb0", "#d95f02", "#6b7280"
# For users' text, in which matplotlib would take `$` for the start of a formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}

ClassNames: TypeAlias = Sequence[Any] | Mapping[Any, Any]


def axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    """`ax`, or the axes of a new figure of this size in inches."""
    return figure(width, height).subplots() if ax is None else ax


def figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise missing_extra("dualutils.plot", "plot", error) from error
    return pyplot.figure(figsize=(width, height), layout="constrained")


def read_field(result: Any, name: str, source: str) -> NDArray[Any]:
    """One entry of a `compute` result, on the host. `source` says which call gives it."""
    found = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
    if found is None or callable(found):
        keys = result if isinstance(result, Mapping) else ()
        shared = [key for key in keys if str(key).endswith(f"/{name}")]
        hint = f". It has {shared}: pass one metric's entries, without the prefix" if shared else ""
        raise ValueError(f"result has no {name!r}; expected the result of {source}{hint}")
    return to_numpy(found)


def read_class_names(class_names: ClassNames | None, classes: int) -> list[str]:
    if class_names is None:
        return [str(i) for i in range(classes)]
    if isinstance(class_names, (str, bytes, os.PathLike, Set)):
        raise TypeError(
            f"class_names must be a list in the order of the classes, or a dict, got "
            f"{type(class_names).__name__}. For a file with a name on each line, pass "
            "Path(file).read_text('utf-8-sig').splitlines()"
        )
    if isinstance(class_names, Mapping):
        by_index = _names_by_index(class_names, classes)
        if missing := [i for i in range(classes) if i not in by_index]:
            raise ValueError(
                f"class_names must name classes 0 to {classes - 1}, but lacks {missing[0]}"
            )
        class_names = [by_index[i] for i in range(classes)]
    # One too many is often a header or a background class, which would shift every name.
    if len(class_names) != classes:
        raise ValueError(
            f"class_names must name {classes} classes, got {len(class_names)}. "
            "If the last ones do not occur, pass dict(enumerate(class_names))"
        )
    names = [x.item() if getattr(x, "ndim", None) == 0 else x for x in class_names]
    return [(x.decode() if isinstance(x, bytes) else str(x)).strip() for x in names]


def _names_by_index(mapping: Mapping[Any, Any], classes: int) -> dict[int, Any]:
    """From `id2label` or `label2id`. JSON turns indices into text, but names may be digits too."""
    keys, values = list(mapping), list(mapping.values())
    readings = [
        dict(zip(map(int, indices), names, strict=True))
        for is_index in (lambda x: isinstance(x, Integral), lambda x: str(x).isdecimal())
        for indices, names in ((keys, values), (values, keys))
        if all(map(is_index, indices))
    ]
    if not readings:
        raise ValueError("class_names must map class indices to names, or names to indices")
    return next((x for x in readings if x.keys() >= set(range(classes))), readings[0])
