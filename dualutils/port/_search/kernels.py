"""The ways in which torch layers with the right input could fill a Flax kernel and its bias."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dualutils.port._search.assignment import Claim, Option
from dualutils.port._tracing.graph import Site
from dualutils.port._views import Indices, View, group

_MOST_OPTIONS = 200
_MOST_HEADS = 128

# Some of the Flax layer's outputs, a torch layer, and as many of its outputs.
_Segment = tuple[Indices, Site, Indices]
_Way = tuple[Hashable, list[_Segment]]  # With its options' family.
_Twins = Mapping[str, tuple[str, int]]


def kernel_options(
    kernel: View, bias: View | None, calls: Sequence[Site], twins: _Twins
) -> list[Option]:
    """`kernel` has its features in torch's order. `twins` are the biases that torch sums."""
    width = kernel.shape[-1]
    ways = itertools.chain(_slices(width, calls), _joins(width, calls), _by_head(width, calls))
    return [_option(kernel, bias, way, twins) for way in itertools.islice(ways, _MOST_OPTIONS)]


def _slices(width: int, calls: Sequence[Site]) -> Iterator[_Way]:
    """A whole torch layer, or a run of the outputs of a fused one."""
    columns = np.arange(width)
    for call in sorted(calls, key=lambda call: call.shape[-1] != width):
        spare = call.shape[-1] - width
        step = math.gcd(spare, width) if spare < 32 * math.gcd(spare, width) else width
        for start in sorted({*range(0, spare + 1, step), *range(spare, -1, -step)}):
            yield "contiguous", [(columns, call, columns + start)]


def _joins(width: int, calls: Sequence[Site]) -> Iterator[_Way]:
    """Several torch layers in one Flax layer: one after another, or interleaved by head."""
    narrower = [call for call in calls if call.shape[-1] < width]
    orders = (itertools.permutations(narrower, n) for n in range(len(narrower), 1, -1))
    tried = itertools.islice(itertools.chain.from_iterable(orders), 50_000)
    fitting = (order for order in tried if sum(call.shape[-1] for call in order) == width)
    joins = list(itertools.islice(fitting, 24))
    for heads in _head_counts(width):
        for order in joins:
            if not any(call.shape[-1] % heads for call in order):
                ends = np.cumsum([call.shape[-1] // heads for call in order])
                parts = np.split(np.arange(width).reshape(heads, -1), ends[:-1], axis=1)
                pairs = zip(parts, order, strict=True)
                yield heads, [(p.reshape(-1), call, np.arange(p.size)) for p, call in pairs]


def _by_head(width: int, calls: Sequence[Site]) -> Iterator[_Way]:
    """Some of the parts of a torch layer that holds them all for one head, and then the next."""
    for call in (call for call in calls if call.shape[-1] > width):
        for heads in _head_counts(math.gcd(width, call.shape[-1]))[1:]:
            columns, size = np.arange(call.shape[-1]).reshape(heads, -1), width // heads
            parts = 2 if 2 * columns.shape[1] == 3 * size else 1  # Flax fuses two of three.
            for start in range(0, columns.shape[1] - size + 1, size // parts):
                own = columns[:, start : start + size].reshape(heads, parts, -1)
                for theirs in (own, own.swapaxes(0, 1))[:parts]:
                    yield heads, [(np.arange(width), call, theirs.ravel())]


def _head_counts(width: int) -> list[int]:
    return [n for n in range(1, min(width, _MOST_HEADS + 1)) if width % n == 0] + [width]


def _option(kernel: View, bias: View | None, way: _Way, twins: _Twins) -> Option:
    family, segments = way
    pairs, addends = [], []
    for ours, call, theirs in segments:
        assert call.kernel is not None
        pairs.append((kernel.take(-1, ours), call.kernel.take(-1, theirs)))
        if bias and call.bias:
            flax, torch = bias.take(0, ours), call.bias.take(0, theirs)
            pairs.append((flax, torch))
            other, rows = twins.get(torch.weight, ("", 0))
            if len(summed := np.flatnonzero(torch.addresses() < rows)):
                addend = replace(torch.take(0, summed), weight=other)
                addends.append((flax.take(0, summed), addend, claim_columns(addend)))
    return Option(pairs, [claim_columns(torch) for _, torch in pairs], family, addends=addends)


def _columns(view: View) -> list[int]:
    *rows, columns = view.axes or [np.zeros(1, np.int64)]
    return list((view.offset + sum(int(axis.min()) for axis in rows) + columns).tolist())


def claim_columns(view: View) -> Claim:
    return view.weight, frozenset(_columns(view))


def split_biases(bias: View, kernel: View, calls: Sequence[Site], taken: Option) -> list[Option]:
    """For a bias that is added to a run of a fused kernel's outputs: what goes with each run."""
    partners: dict[int, tuple[View, int] | None] = {}  # By Flax column.
    for (ours, theirs), call in itertools.product(taken.pairs, calls):
        if call.kernel and call.bias and call.weight == theirs.weight:
            places = {column: (call.bias, i) for i, column in enumerate(_columns(call.kernel))}
            partners |= dict(zip(_columns(ours), map(places.get, _columns(theirs)), strict=True))
    found, options = list(map(partners.get, _columns(kernel))), []
    flat, size = bias.merge(range(len(bias.shape))), bias.size
    for start in range(0, len(found) - size + 1, max(math.gcd(size, len(found)), size // 32)):
        run = [(i, *partner) for i, partner in enumerate(found[start : start + size]) if partner]
        pairs = [
            (flat.take(0, [x[0] for x in part]), view.take(0, [x[2] for x in part]))
            for view, part in group(run, lambda x: x[1]).items()
        ]
        if len(run) == size:
            options.append(Option(pairs, [claim_columns(view) for _, view in pairs], "split"))
    return options


def reorderings(option: Option) -> Iterator[Option]:
    """The same layer with its outputs in other orders."""
    if option.family == "contiguous" and not option.addends:
        for order in _column_orders(option.pairs[0][0].shape[-1]):
            pairs = [(flax.take(-1, order), torch) for flax, torch in option.pairs]
            yield replace(option, pairs=pairs, column_order=order)


def _column_orders(width: int) -> Iterator[Indices]:
    columns = np.arange(width)
    for size in (n for n in range(2, width) if width % n == 0):  # As (C, HW) or as (HW, C).
        yield columns.reshape(size, -1).T.reshape(-1)
    for shares in (n for n in range(4, 19) if width % n == 0):  # Queries, and fewer key heads.
        sizes = np.array([shares - 2, 1, 1]) * (width // shares)
        for places in map(list, itertools.permutations(range(3))):
            runs = np.split(columns, np.cumsum(sizes[places])[:-1])
            yield np.concatenate([runs[i] for i in np.argsort(places)])
    for parts in (n for n in (2, 3, 4) if width % n == 0):  # Fused on both sides, but differently.
        for order in list(itertools.permutations(range(parts)))[1:]:
            yield columns.reshape(parts, -1)[list(order)].reshape(-1)
        for heads in _head_counts(width // parts)[1:]:
            by_head = columns.reshape(heads, parts, -1).swapaxes(0, 1).reshape(-1)
            yield from (by_head, np.argsort(by_head))
