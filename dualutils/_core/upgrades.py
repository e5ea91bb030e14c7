"""Fields that an earlier release stored, and that today's states and settings have replaced."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple


class Upgrade(NamedTuple):
    old: tuple[str, ...]  # The first of these marks the stored form.
    new: str  # A field that marks today's.
    convert: Callable[[Mapping[str, Any]], dict[str, Any]]  # Of NumPy arrays and plain values.


_known: list[Upgrade] = []


def register(
    old: tuple[str, ...], new: str, convert: Callable[[Mapping[str, Any]], dict[str, Any]]
) -> None:
    _known.append(Upgrade(old, new, convert))


def find(stored: Collection[Any], wanted: Collection[Any]) -> Iterator[tuple[str, Upgrade]]:
    """The upgrades that lead from the `stored` keys to the `wanted` ones, each with its prefix.

    In a state dict the prefix is a module's name and a dot. Elsewhere it is empty.
    """
    for upgrade in _known:
        for key in [x for x in stored if isinstance(x, str) and x.endswith(upgrade.old[0])]:
            prefix = key.removesuffix(upgrade.old[0])
            if key not in wanted and prefix + upgrade.new in wanted:
                yield prefix, upgrade


def has_first_defaults(step: Any) -> bool:
    """Whether this is the step of a `ModelEMA` or a `track_ema` that 0.2.0 or earlier started.

    Those go on under the defaults of their time. They count in int32, and later ones in int64 on
    torch and uint32 on JAX: a new field would keep Orbax and the like from restoring them.
    """
    return str(getattr(step, "dtype", "")).removeprefix("torch.") == "int32"
