"""What the plots share: their axes, their colours, and reading their arguments."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from dualutils._core.arrays import to_numpy
from dualutils._core.backends import missing_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Told apart with any common kind of colour blindness.
BLUE, ORANGE, GREY = "#2b6cb0", "#d95f02", "#6b7280"


def axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    """`ax`, or the axes of a new figure of this size in inches."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise missing_extra("dualutils.plot", "plot", error) from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def read_field(result: Any, name: str, source: str) -> NDArray[Any]:
    """One entry of a `compute` result, on the host. `source` says which call gives it."""
    found = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
    if found is None or callable(found):
        keys = result if isinstance(result, Mapping) else ()
        shared = [key for key in keys if str(key).endswith(f"/{name}")]
        hint = f". It has {shared}: pass one metric's entries, without the prefix" if shared else ""
        raise ValueError(f"result has no {name!r}; expected the result of {source}{hint}")
    return to_numpy(found)


def read_class_names(class_names: Sequence[Any] | None, classes: int) -> list[str]:
    if class_names is None:
        return [str(i) for i in range(classes)]
    if len(class_names) < classes:
        raise ValueError(f"class_names must name {classes} classes, got {len(class_names)}")
    return [str(name) for name in class_names]
