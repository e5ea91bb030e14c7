"""What the user has said about the weights, through `pairs` and `ignore`."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dualutils.port import _recipes
from dualutils.port._recipes import Custom, Piece
from dualutils.port._tracing.flax_model import FlaxModel
from dualutils.port._tracing.torch_model import TorchModel
from dualutils.port._views import Shape, Values, View

_MOST_PIECES = 64


@dataclass
class Hints:
    """`allowed` gives the torch weights among which to look for a Flax weight's partner.

    Pairs of functions become `pieces` if they only rearrange and shift, and stay `custom` if not.
    """

    allowed: dict[str, list[str]] = field(default_factory=dict)
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    custom: dict[str, Custom] = field(default_factory=dict)
    ignored_torch: set[str] = field(default_factory=set)
    ignored_flax: set[str] = field(default_factory=set)


def read_hints(pairs: Any, ignore: Any, torch: TorchModel, flax: FlaxModel) -> Hints:
    if not isinstance(pairs, Mapping | None):
        raise TypeError(f"pairs must map Flax names to torch names, got {type(pairs).__name__}")
    hints, torch_names = Hints(), [*torch.shapes, *torch.aliases]
    for name in [ignore] if isinstance(ignore, str) else ignore:
        _require(name, "ignore", "either model", [*torch_names, *flax.shapes])
        hints.ignored_torch.update(_find(name, torch.shapes))
        hints.ignored_flax.update(_find(name, flax.shapes))

    for key, value in (pairs or {}).items():
        ours = _require(key, "pairs", "the Flax model", flax.shapes)
        has_functions = isinstance(value, tuple | list) and any(map(callable, value))
        if has_functions and (
            len(value) != 3 or not all(map(callable, value[1:])) or len(ours) > 1
        ):
            raise ValueError(
                f"pairs[{key!r}] must pair one weight with (torch_name, forward, inverse)"
            )
        names = value[0] if has_functions else value
        found = [
            torch.aliases.get(weight, weight)
            for name in (names if isinstance(names, tuple | list) else [names])
            for weight in _require(name, "pairs", "the torch model", torch_names)
        ]
        if not has_functions:
            hints.allowed |= dict.fromkeys(ours, found)
            continue
        (name,), custom = ours, Custom(tuple(found), *value[1:])
        values = [torch.real_value(source).astype(np.float32) for source in found]
        result = np.asarray(custom.forward(*values))
        if result.shape != flax.shapes[name]:
            raise ValueError(
                f"pairs[{key!r}]: forward gives shape {result.shape}, "
                f"but {name} has {flax.shapes[name]}"
            )
        if pieces := _as_pieces(name, custom, [x.shape for x in values]):
            hints.pieces[name] = pieces
        else:
            _require_inverse(key, custom, values, result)
            hints.custom[name] = custom
    return hints


def _find(name: str, weights: Iterable[str]) -> list[str]:
    """A weight, or all of a layer's. "." and "/" are alike, and Linen's collection is optional."""
    wanted = name.replace(".", "/")
    spellings = [wanted, f"params/{wanted}", f"batch_stats/{wanted}"]
    prefixes = tuple(f"{spelling}/" for spelling in spellings)
    return [w for w in weights if f"{w.replace('.', '/')}/".startswith(prefixes)]


def _require(name: Any, argument: str, model: str, weights: Collection[str]) -> list[str]:
    if not isinstance(name, str):
        raise TypeError(f"{argument} takes names as strings, got {name!r}")
    if found := _find(name, weights):
        return found
    closest = ", ".join(difflib.get_close_matches(name, weights, cutoff=0))
    raise ValueError(
        f"{argument} names {name!r}, which is not in {model}; the closest are {closest}"
    )


def _as_pieces(name: str, custom: Custom, shapes: Sequence[Shape]) -> list[Piece]:
    """Find what `forward` does by giving it each element's address. Empty if it does more."""
    starts = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])

    def forward(flat: Values) -> Values:
        parts = map(np.reshape, np.split(flat, starts[1:-1]), shapes)
        with np.errstate(all="ignore"):
            return np.asarray(custom.forward(*parts), np.float64).reshape(-1)

    shift = float(forward(np.zeros(starts[-1]))[0])
    if not np.isfinite(shift):
        return []
    addresses = np.rint(forward(np.arange(starts[-1], dtype=np.float64)) - shift)
    if not ((addresses >= 0) & (addresses < starts[-1])).all():
        return []
    addresses, noise = addresses.astype(np.int64), np.random.default_rng(0).normal(size=starts[-1])
    if not np.allclose(forward(noise), noise[addresses] + shift, rtol=1e-6, atol=1e-6):
        return []
    pieces = []
    for source, start, end in zip(custom.torch, starts, starts[1:], strict=False):
        (ours,) = np.nonzero((addresses >= start) & (addresses < end))
        views = View(name, (ours,)), View(source, (addresses[ours] - start,))
        pieces += _recipes.pair_views(*views, shift=shift, limit=_MOST_PIECES)
    return pieces if sum(piece.size for piece in pieces) == len(addresses) else []


def _require_inverse(key: str, custom: Custom, values: Sequence[Values], result: Values) -> None:
    back = custom.inverse(result)
    parts = [np.asarray(x) for x in (back if len(values) > 1 else [back])]
    is_shaped = [x.shape for x in parts] == [x.shape for x in values]
    # Several sets of torch weights may give one Flax weight, as under weight norm.
    with np.errstate(all="ignore"):
        is_undone = is_shaped and np.allclose(custom.forward(*parts), result, rtol=1e-3, atol=1e-5)
    if not is_undone:
        raise ValueError(f"pairs[{key!r}]: inverse does not undo forward")
