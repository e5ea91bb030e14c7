"""Recipes: how the elements of torch's weights and of Flax's correspond.

A recipe is a list of pieces, each a pair of equally shaped windows, one on a weight of either
side. That covers slices, transposes, flips, reshapes, stacking and interleaving, and reads the
same in both directions.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dualutils.port._copying import copy
from dualutils.port._views import Indices, Shape, Values, View, group, strided

Reader = Callable[[str], Values]
CONFIGS = ("config", "generation_config")
_ALIGNMENT = 64  # JAX adopts a host buffer without a copy only if it is aligned so.


class Window(NamedTuple):
    """A place in a flattened weight, as `as_strided` would give it. Units are elements."""

    weight: str
    offset: int
    strides: Shape

    def on(self, array: Values, shape: Shape) -> Values:
        return strided(np.ascontiguousarray(array).reshape(-1), self.offset, shape, self.strides)

    def ends(self, shape: Sequence[int]) -> tuple[int, int]:
        """The lowest and the highest address."""
        spans = [(size - 1) * stride for size, stride in zip(shape, self.strides, strict=True)]
        low = self.offset + sum(span for span in spans if span < 0)
        return low, low + sum(map(abs, spans))


class Piece(NamedTuple):
    """`flax = torch + shift` on two windows. An `added` piece goes on top of another."""

    shape: Shape
    flax: Window
    torch: Window
    shift: float = 0.0
    added: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_flipped(self) -> bool:
        strides = zip(self.flax.strides, self.torch.strides, strict=True)
        return any(ours * theirs < 0 for ours, theirs in strides)


class Custom(NamedTuple):
    """A user's own pair of functions, for what is more than a rearrangement."""

    torch: tuple[str, ...]
    forward: Callable[..., Any]
    inverse: Callable[[Any], Any]


class Hub(NamedTuple):
    """How transformers stores the torch model. In `stored`, a file's tensor is the `flax` side."""

    prefix: str = ""  # The base model's name.
    stored: Sequence[Piece] = ()
    configs: Mapping[str, str] = {}  # JSON, for those of `CONFIGS` that the model has.

    def by_weight(self) -> dict[str, list[Piece]]:
        return group(self.stored, lambda piece: piece.torch.weight)


def size_of(pieces: Iterable[Piece]) -> int:
    """How many elements the pieces fill."""
    return sum(piece.size for piece in pieces if not piece.added)


def pair_views(
    flax: View, torch: View, *, shift: float = 0.0, added: bool = False, limit: int | None = None
) -> list[Piece]:
    """The pieces that pair the elements of two views, or the first `limit` along each axis."""
    axes = zip(flax.axes, torch.axes, strict=True)
    runs = [list(itertools.islice(_runs(np.stack(pair)), limit)) for pair in axes]
    pieces = []
    for combination in itertools.product(*runs):
        start = sum((first for first, _ in combination), np.array([flax.offset, torch.offset]))
        loops = _simplify([loop for _, loops in combination for loop in loops])
        shape, flax_strides, torch_strides = zip(*loops, strict=True) if loops else ((), (), ())
        windows = (
            Window(flax.weight, int(start[0]), flax_strides),
            Window(torch.weight, int(start[1]), torch_strides),
        )
        pieces.append(Piece(shape, *windows, shift, added))
    return pieces


_Loop = tuple[int, int, int]  # A count, Flax's stride and torch's.


def _runs(addresses: Indices) -> Iterator[tuple[Indices, list[_Loop]]]:
    """Cut two rows of addresses into runs that nested loops with fixed strides can visit."""
    while addresses.size:
        length, loops = 1, []
        while (repeats := addresses.shape[1] // length) > 1:
            blocks = addresses[:, : repeats * length].reshape(2, repeats, length)
            step = blocks[:, 1, 0] - blocks[:, 0, 0]
            expected = blocks[:, :1] + np.outer(step, np.arange(repeats))[..., None]
            regular = (blocks == expected).all(axis=(0, 2))
            count = repeats if regular.all() else int(regular.argmin())
            if count == 1:
                break
            loops.append((count, int(step[0]), int(step[1])))
            length *= count
        yield addresses[:, 0], loops
        addresses = addresses[:, length:]


def _simplify(loops: list[_Loop]) -> list[_Loop]:
    """Order loops as Flax stores them, and join those that are contiguous on both sides."""
    joined: list[_Loop] = []
    for count, flax, torch in sorted(loops, key=lambda loop: -abs(loop[1])):
        if joined and joined[-1][1:] == (count * flax, count * torch):
            count *= joined.pop()[0]
        joined.append((count, flax, torch))
    return joined


def to_flax(
    pieces: Sequence[Piece], shape: Shape, read: Reader, dtype: Any, *, linear: bool = False
) -> Values:
    """Build a Flax weight from torch's. `linear` is for gradients and moments.

    A gradient has no shift, and two biases that are summed each have the gradient of their sum.
    """
    read = functools.lru_cache(1)(read)
    result = _allocate(shape, dtype, pieces)
    for piece in sorted(pieces, key=lambda piece: piece.added):
        source = piece.torch.on(read(piece.torch.weight), piece.shape)
        target = piece.flax.on(result, piece.shape)
        if piece.added:
            if not linear:
                target += source.astype(dtype)
        else:
            copy(target, source + piece.shift if piece.shift and not linear else source)
    return result


def read_view(
    view: View, pieces: Iterable[Piece], shape: Shape, read: Reader, fallback: Callable[[str], Any]
) -> Values:
    """Part of a Flax weight, to compute with. It is torch's own memory if one piece holds it."""
    name, low, high, _ = view.region
    ends = [(p, *p.flax.ends(p.shape)) for p in pieces if p.flax.weight == name]
    own = [piece for piece, start, end in ends if start <= high and low <= end]
    if not own:
        value = np.asarray(fallback(name), np.float32)
        return view.read(value) if value.ndim else np.full(view.shape, value)
    first, steps = own[0], [np.diff(axis).min(initial=high + 1) for axis in view.axes]
    is_same = first.flax.ends(first.shape) == (low, high) and first.size == view.size
    if len(own) > 1 or not is_same or first.shift or min([0, *steps, *first.flax.strides]) < 0:
        return view.read(to_flax(own, shape, read, np.float32))
    order = np.argsort(steps)[::-1]  # A piece's loops are in the order in which Flax stores them.
    stored = first.torch.on(read(first.torch.weight), first.shape)
    return stored.reshape([view.shape[axis] for axis in order]).transpose(np.argsort(order))


def to_torch(pieces: Sequence[Piece], result: Values, read: Reader, *, linear: bool) -> Values:
    """Fill a torch weight from Flax's. Of two summed biases, the first takes the whole sum."""
    read = functools.cache(read)
    if size_of(pieces) < result.size:
        result[...] = 0
    for piece in pieces:
        if linear or not piece.added:
            source = piece.flax.on(read(piece.flax.weight), piece.shape)
            shifted = source - piece.shift if piece.shift and not linear else source
            copy(piece.torch.on(result, piece.shape), shifted)
    return result


def _allocate(shape: Shape, dtype: Any, pieces: Sequence[Piece]) -> Values:
    allocate = np.empty if size_of(pieces) == math.prod(shape) else np.zeros
    length = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate(length + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    aligned: Values = raw[start : start + length].view(dtype).reshape(shape)
    return aligned


def count_uses(windows: Iterable[tuple[Window, Shape]], shape: Shape) -> Values:
    """How many of the windows hold each element of a weight."""
    counts = np.zeros(shape, np.uint8)
    for window, window_shape in windows:
        window.on(counts, window_shape)[...] += 1
    return counts


def overlap(windows: Iterable[tuple[Window, Shape]]) -> bool:
    """Whether an element is in two of the windows. The layers of a stack are counted apart."""
    runs: list[tuple[int, int, list[tuple[Window, Shape]]]] = []
    for (low, high), window, shape in sorted((w.ends(shape), w, shape) for w, shape in windows):
        start, end, run = runs.pop() if runs and low <= runs[-1][1] else (low, high, [])
        run.append((window._replace(offset=window.offset - start), shape))
        runs.append((start, max(end, high), run))
    return any(len(run) > 1 and count_uses(run, (b - a + 1,)).max() > 1 for a, b, run in runs)


@dataclass(frozen=True)
class WeightMap:
    """All that a conversion needs. It knows neither framework.

    `aliases` gives the other names of tied torch weights. `zero` names torch weights with a part
    that Flax lacks, which must therefore be zero. `buffers` are the torch weights that are no
    parameters. `ignored` weights are left as they are.
    """

    torch_shapes: Mapping[str, Shape]
    flax_shapes: Mapping[str, Shape]
    pieces: Sequence[Piece]
    aliases: Mapping[str, str] = field(default_factory=dict)
    zero: Sequence[str] = ()
    buffers: Sequence[str] = ()
    flax_paths: Mapping[str, Sequence[str | int]] = field(default_factory=dict)
    ignored_torch: Sequence[str] = ()
    ignored_flax: Sequence[str] = ()
    custom: Mapping[str, Custom] = field(default_factory=dict)
    hub: Hub = Hub()  # noqa: RUF009 (a pickle that lacks it needs the class's)

    @functools.cached_property
    def by_flax(self) -> dict[str, list[Piece]]:
        return group(self.pieces, lambda piece: piece.flax.weight)

    @functools.cached_property
    def copied(self) -> list[str]:
        """The torch weights that are used twice, where Flax has a copy for each use."""
        return [n for n, p in self.by_torch.items() if size_of(p) > math.prod(self.torch_shapes[n])]

    @functools.cached_property
    def by_torch(self) -> dict[str, list[Piece]]:
        return group(self.pieces, lambda piece: piece.torch.weight)

    def sources_of_flax(self, name: str) -> list[str]:
        """The torch weights that a Flax weight is made from."""
        if name in self.custom:
            return list(self.custom[name].torch)
        return list(dict.fromkeys(piece.torch.weight for piece in self.by_flax[name]))

    def sources_of_torch(self, name: str) -> list[str]:
        """The Flax weights that a torch weight is made from."""
        custom = [flax for flax, pair in self.custom.items() if name in pair.torch]
        return custom or list(dict.fromkeys(piece.flax.weight for piece in self.by_torch[name]))

    def flax_weight(self, name: str, read: Reader, dtype: Any, *, linear: bool = False) -> Values:
        if name not in self.custom:
            return to_flax(self.by_flax[name], self.flax_shapes[name], read, dtype, linear=linear)
        pair = self._function_of(name, linear)
        return np.array(pair.forward(*map(read, pair.torch)), dtype)

    def torch_weight(
        self,
        name: str,
        read: Reader,
        dtype: Any,
        *,
        linear: bool = False,
        out: Values | None = None,
    ) -> Values:
        """`out` is a contiguous array that may be used for the result."""
        if name in self.by_torch:
            result = np.empty(self.torch_shapes[name], dtype) if out is None else out
            return to_torch(self.by_torch[name], result, read, linear=linear)
        (flax,) = self.sources_of_torch(name)
        pair = self._function_of(flax, linear)
        parts = pair.inverse(read(flax))
        return np.array(parts[pair.torch.index(name)] if len(pair.torch) > 1 else parts, dtype)

    def _function_of(self, name: str, linear: bool) -> Custom:
        if linear:
            raise ValueError(
                f"{name} is paired by functions that do more than rearrange and shift it, so its "
                "gradients and moments have no equal in the other framework"
            )
        return self.custom[name]

    def require_no_copies(self) -> None:
        for name in self.copied:
            raise ValueError(
                f"torch ties {name}, and Flax trains {' and '.join(self.sources_of_torch(name))} "
                "apart, so gradients and moments have no equal. Tie them in both, or in neither"
            )

    def would_lose(self, name: str, value: Values) -> bool:
        """Whether a torch weight has values other than zero where no piece holds it."""
        windows = [(piece.torch, piece.shape) for piece in self.by_torch[name]]
        return bool(value[count_uses(windows, self.torch_shapes[name]) == 0].any())
