"""From the matcher's choices to a map in which every element has exactly one partner."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from dualutils.port import _recipes
from dualutils.port._hints import Hints
from dualutils.port._recipes import Piece, WeightMap
from dualutils.port._search.bare_weights import arrangements
from dualutils.port._search.matcher import Matcher
from dualutils.port._search.problem import Problem
from dualutils.port._tracing.flax_model import FlaxModel
from dualutils.port._tracing.torch_model import TorchModel
from dualutils.port._views import Shape, View, group

Pieces = dict[str, list[Piece]]  # By Flax weight.

_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


@dataclass(frozen=True)
class Outcome:
    weights: WeightMap
    unmatched_torch: list[str]
    unmatched_flax: list[str]
    undetermined: set[str]  # Flax weights with several possible partners, and no evidence.
    by_name: dict[str, str]  # Unused weights, which only their names pair.


def conclude(
    torch: TorchModel, flax: FlaxModel, matcher: Matcher, hints: Hints, constants: Collection[str]
) -> Outcome:
    """`constants` are frozen torch parameters that Flax computes for itself."""
    open_choices, assignment = matcher.undetermined(), matcher.assignment
    doubtful = {piece for choice in open_choices for piece in assignment.pieces(choice)}
    doubtful = {piece for piece in doubtful if piece.flax.weight not in hints.allowed}
    found = (p for c in assignment.taken for p in assignment.pieces(c) if p not in doubtful)
    pieces = hints.pieces | group(found, lambda piece: piece.flax.weight)
    unused = _pair_unused(torch, flax, matcher.problem, pieces)
    pieces |= unused
    surplus, padded = set(_double_uses(matcher.problem, pieces)), matcher.problem.vocabularies
    pieces = {
        name: own
        for name, own in pieces.items()
        if name not in surplus and _covers(own, flax.shapes[name], padded)
    }

    taken = {name: sum(piece.size for piece in own) for name, own in _by_torch(pieces).items()}
    taken |= {n: math.prod(torch.shapes[n]) for pair in hints.custom.values() for n in pair.torch}
    zero = [
        name
        for name, (_, rows) in torch.summed_biases.items()
        if "bias_hh" in name and taken.get(name) == rows < torch.shapes[name][0]
    ]
    ignored_torch = {*hints.ignored_torch, *constants, *(torch.optional - taken.keys())}
    paired_flax = {*pieces, *hints.custom}
    ignored_flax = hints.ignored_flax | (flax.optional - paired_flax)
    weights = WeightMap(
        torch_shapes=torch.shapes,
        flax_shapes=flax.shapes,
        pieces=list(itertools.chain(*pieces.values())),
        aliases=torch.aliases,
        zero=zero,
        buffers=sorted(torch.buffers),
        flax_paths={name: flax.paths[name] for name in flax.shapes},
        ignored_torch=sorted(ignored_torch),
        ignored_flax=sorted(ignored_flax),
        custom=hints.custom,
    )
    whole = {name for name, size in taken.items() if size >= math.prod(torch.shapes[name])}
    settled_torch, settled_flax = {*whole, *zero, *ignored_torch}, paired_flax | ignored_flax
    return Outcome(
        weights,
        [name for name in torch.shapes if name not in settled_torch],
        [name for name in flax.shapes if name not in settled_flax],
        {piece.flax.weight for piece in doubtful},
        {name: own[0].torch.weight for name, own in unused.items()},
    )


def _by_torch(pieces: Pieces) -> Pieces:
    return group(itertools.chain(*pieces.values()), lambda piece: piece.torch.weight)


def _pair_unused(torch: TorchModel, flax: FlaxModel, problem: Problem, pieces: Pieces) -> Pieces:
    """No value can confirm these, so it takes a hint, or a distinctive name and one way to fit."""
    taken = {*problem.excluded, *_by_torch(pieces)}
    found = {}
    for name, shape in flax.shapes.items():
        is_hinted = name in problem.allowed
        if name in problem.given or name in problem.flax.leaves:
            continue
        ours, last = View.whole(name, shape).squeeze(), _last(name)
        if is_hinted:
            names = list(problem.allowed[name])
            if len(names) > 1:  # A whole layer.
                names = [n for n in names if _last(n) in (last, _TORCH_NAMES.get(last))]
        else:
            names = [n for n in torch.shapes if n not in problem.torch.leaves and _last(n) == last]
            names = [] if last in ("weight", "bias", "scale") else names
        views = [
            view
            for partner in names
            if partner not in taken and math.prod(torch.shapes[partner]) == ours.size
            for view in _usual_layouts(torch, partner, last, ours.shape)[: 1 if is_hinted else 2]
        ]
        if len(views) == 1:
            found[name] = _recipes.pair_views(ours, views[0])
            taken.add(views[0].weight)
    return found


def _usual_layouts(torch: TorchModel, name: str, flax_key: str, shape: Shape) -> list[View]:
    view = View.whole(name, torch.shapes[name])
    is_stock = isinstance(torch.owner_of(name), (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))
    if is_stock and flax_key == "kernel" and len(view.shape) > 1:
        view = view.transpose([*range(2, len(view.shape)), 1, 0])
    return arrangements(view, shape)


def _double_uses(problem: Problem, pieces: Pieces) -> Iterator[str]:
    """Flax weights whose partner is taken, unless they are whole copies of one that torch ties."""
    for name, own in _by_torch(pieces).items():
        first, *others = names = dict.fromkeys(piece.flax.weight for piece in own)
        is_whole = sum(p.size for p in own) == len(names) * math.prod(problem.torch.shapes[name])
        is_tied = others and is_whole and len(problem.torch.leaves.get(name, ())) >= len(names)
        if not is_tied and _recipes.overlap((piece.torch, piece.shape) for piece in own):
            yield from others or [first]


def _covers(pieces: Sequence[Piece], shape: Shape, vocabularies: Mapping[int, int]) -> bool:
    windows = [(piece.flax, piece.shape) for piece in pieces if not piece.added]
    sizes = [math.prod(shape) // n * vocabularies.get(n, n) for n in (1, *shape)]
    return _recipes.size_of(pieces) in sizes and not _recipes.overlap(windows)


def _last(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[2]
