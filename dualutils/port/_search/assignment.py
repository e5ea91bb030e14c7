"""The pairing so far: a choice for each Flax weight, and the option taken for it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dualutils.port import _recipes
from dualutils.port._recipes import Piece, Reader
from dualutils.port._search.replay import Replay
from dualutils.port._tracing.graph import Graph, Node
from dualutils.port._views import Indices, Values, View

# A torch weight, and the addresses that stand for the part of it taken. None is all of it.
Claim = tuple[str, frozenset[int] | None]


@dataclass(frozen=True, eq=False)
class Option:
    """One way to fill some Flax weights: pairs of a Flax view and a torch view.

    Options of one `family` are rivals: only the values that they give can tell them apart.
    `addends` are torch biases to add on top, unless another Flax weight takes them.
    """

    pairs: Sequence[tuple[View, View]] = ()
    claims: Sequence[Claim] = ()
    family: Hashable = None
    shift: float = 0.0
    addends: Sequence[tuple[View, View, Claim]] = ()
    column_order: Indices | None = None
    needs_agreement: bool = False  # It is too unlikely to be taken for merely doing better.

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        return [p for pair in self.pairs for p in _recipes.pair_views(*pair, shift=self.shift)]

    @functools.cached_property
    def torch_weights(self) -> list[str]:
        return [torch.weight for _, torch in self.pairs]

    def conflicts_with(self, other: "Option") -> bool:
        return any(collide(a, b) for a in self.claims for b in other.claims)

    def scrambled(self) -> "Option":
        """The same but for wrong values in the first weight, to see whether anything notices."""
        (flax, torch), *others = self.pairs
        wrong = torch.flip(range(len(torch.shape)))
        shift = self.shift if wrong.size > 1 else self.shift + 1
        return replace(self, pairs=[(flax, wrong), *others], shift=shift)


NOTHING = Option()


def collide(a: Claim, b: Claim) -> bool:
    return a[0] == b[0] and (a[1] is None or b[1] is None or not a[1].isdisjoint(b[1]))


@dataclass(eq=False)
class Choice:
    """Flax weights that are decided together. `options()` ranks the ways, likeliest first."""

    targets: Sequence[View]
    options: Callable[[], Iterable[Option]]
    step: int
    sites: int = 0  # A bit set; empty for a weight that is not a site's kernel.
    in_order: Callable[[Indices | None], list[Option]] | None = None  # For reordered outputs.
    kind: tuple[Hashable, ...] = ()  # The same for this choice in each repeated block.
    leaves: list[Node] = field(default_factory=list)

    @property
    def key(self) -> Hashable:
        return self.targets[0].region


class Assignment:
    """Keeps `replay` in step with the options taken.

    `fallback(name)` is a Flax weight's value, or a number to fill it with, where none is taken.
    """

    def __init__(
        self, flax: Graph, read_torch: Reader, fallback: Callable[[str], Values | float]
    ) -> None:
        self._flax, self._read_torch, self._fallback = flax, read_torch, fallback
        self.replay = Replay(self._read)
        self.taken: dict[Choice, Option] = {}
        self._by_flax: dict[str, list[Choice]] = defaultdict(list)
        self._by_torch: dict[str, dict[Choice, Option]] = defaultdict(dict)

    def take(self, choice: Choice, option: Option) -> None:
        if choice not in self.taken:
            leaves = [(x, t) for t in choice.targets for x in self._flax.leaves[t.weight]]
            choice.leaves = [x for x, target in leaves if x.view and x.view.may_overlap(target)]
            for name in {target.weight for target in choice.targets}:
                self._by_flax[name].append(choice)
        elif self.taken[choice] is option:
            return
        for name, _ in self.taken.get(choice, NOTHING).claims:
            self._by_torch[name].pop(choice, None)
        self.taken[choice] = option
        for name, _ in option.claims:
            self._by_torch[name][choice] = option
        self.replay.invalidate(choice.leaves)

    def reset(self, taken: Mapping[Choice, Option]) -> None:
        for table in (self.taken, self._by_flax, self._by_torch):
            table.clear()
        self.replay = Replay(self._read)
        for choice, option in taken.items():
            self.take(choice, option)

    def choice_for(self, view: View) -> Choice | None:
        """The choice that decides this part of a Flax weight."""
        _, low, high, _ = view.region
        for choice in self._by_flax.get(view.weight, ()):
            for name, start, end, _ in (target.region for target in choice.targets):
                is_nested = (start <= low and high <= end) or (low <= start and end <= high)
                if name == view.weight and is_nested:
                    return choice
        return None

    def is_free(self, claims: Iterable[Claim], releasing: Collection[Choice] = ()) -> bool:
        return not any(
            holder not in releasing and any(collide(claim, held) for held in option.claims)
            for claim in claims
            for holder, option in self._by_torch.get(claim[0], {}).items()
        )

    def taken_size(self, torch_weight: str) -> int:
        options = self._by_torch.get(torch_weight, {}).values()
        return sum(t.size for o in options for _, t in o.pairs if t.weight == torch_weight)

    def pieces(self, choice: Choice) -> Iterator[Piece]:
        option = self.taken[choice]
        yield from option.pieces
        for flax, torch, claim in option.addends:
            if self.is_free([claim]):
                yield from _recipes.pair_views(flax, torch, added=True)

    def _read(self, view: View) -> Values:
        choices, shape = self._by_flax.get(view.weight, []), self._flax.shapes[view.weight]
        near = [choice for choice in choices if any(map(view.may_overlap, choice.targets))]
        pieces = [piece for choice in near for piece in self.pieces(choice)]
        return _recipes.read_view(view, pieces, shape, self._read_torch, self._fallback)
