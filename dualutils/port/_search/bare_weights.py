"""The ways to fill a Flax weight that is no kernel: a norm's, a table, a bare parameter."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dualutils.port._search.assignment import NOTHING, Claim, Option
from dualutils.port._search.kernels import claim_columns
from dualutils.port._tracing.graph import Graph, Node, Use
from dualutils.port._views import Indices, View, group

_ELEMENTWISE_ROLES = {"scale", "shift", "mean", "variance"}
_MOST_LONG_SHOTS = 4

# One torch weight, or several that Flax holds stacked along a first axis.
Candidate = tuple[Use, ...]


@dataclass(frozen=True)
class Context:
    """What the pairing so far says about where a weight's partner is."""

    is_free: Callable[[Sequence[Claim]], bool]
    is_reached: Callable[[Node], bool]
    follows: int  # The torch sites paired with the site just before the weight.
    layers: Collection[str]  # The torch layers that gave the Flax layer its other weights.
    column_order: Indices | None  # Set if the site just before has its outputs reordered.


class BareWeights:
    """Ranks torch's weights as partners. The `unusual` ones, buffers, come last."""

    def __init__(self, torch: Graph, excluded: Collection[str], unusual: Collection[str]) -> None:
        self._shapes, self._unusual = torch.shapes, unusual
        uses = {use.view.region: use for use in torch.uses.values()}
        for use in list(uses.values()):  # Flax may use whole what torch cuts up.
            whole = View.whole(use.view.weight, torch.shapes[use.view.weight])
            uses.setdefault(whole.region, use._replace(view=whole))
        self._uses = [use for use in uses.values() if use.view.weight not in excluded]
        candidates = [*((use,) for use in self._uses), *_numbered_families(self._uses)]
        self._by_size = group(candidates, lambda uses: len(uses) * uses[0].view.size)
        self._claim_of = {use.view: self._claim(use.view) for use in self._uses}

    def has_size_of(self, view: View) -> bool:
        return view.size in self._by_size

    def ranking(
        self, use: Use, allowed: Sequence[str] | None, is_optional: bool
    ) -> Callable[[Context], Iterator[Option]]:
        """`allowed` is a user's hint. An optional weight pairs with a buffer, or stays as it is."""
        candidates = self._by_size.get(size := use.view.size, [])
        if allowed is not None:
            named = tuple(u for name in allowed for u in self._uses if u.view.weight == name)
            is_stack = len(named) > 1 and all(u.view.size * len(named) == size for u in named)
            candidates = [named] if is_stack else [c for c in candidates if c[0] in named]
        made: dict[tuple[int, bytes], list[Option]] = {}

        def options_of(some: Sequence[Candidate], order: Indices | None) -> Iterator[Option]:
            for candidate in some:
                if (key := (id(candidate), b"" if order is None else order.tobytes())) not in made:
                    made[key] = list(self._options(use, candidate, order))
                    if len(use.view.shape) > 2:  # A transposed convolution may reverse its window.
                        flipped = use._replace(view=use.view.flip(range(len(use.view.shape) - 2)))
                        options = self._options(flipped, candidate, order)
                        made[key] += [replace(option, family="flipped") for option in options]
                yield from made[key]

        def rank(context: Context) -> Iterator[Option]:
            likely, long_shots, taken = [], [], []
            for candidate in candidates:
                first = candidate[0]
                fits = first.role == use.role or not {first.role, use.role} <= _ELEMENTWISE_ROLES
                fits &= not is_optional or first.view.weight in self._unusual
                if not context.is_free(self._claims(candidate)):
                    taken.append(candidate)
                elif allowed is not None or (fits and context.is_reached(first.applied_to)):
                    likely.append(candidate)
                else:
                    long_shots.append(candidate)
            likely.sort(key=lambda candidate: self._distance(use, candidate, context))
            yield from options_of(likely, context.column_order)
            yield NOTHING
            for option in options_of(long_shots[:_MOST_LONG_SHOTS], context.column_order):
                yield replace(option, needs_agreement=True)
            # If one of these fits, torch has tied what Flax has not.
            for option in options_of(taken[-_MOST_LONG_SHOTS:], context.column_order):
                yield replace(option, claims=(), family="tied", needs_agreement=True)

        return rank

    def _distance(self, use: Use, candidate: Candidate, context: Context) -> tuple[int, ...]:
        first = candidate[0]
        return (
            first.view.weight in self._unusual,
            first.role != use.role,
            len(candidate) > 1,
            first.view.weight.rpartition(".")[0] not in context.layers,
            not first.applied_to.sources & context.follows,
            first.applied_to.arguments != use.applied_to.arguments,
            -name_likeness(use.view.weight, first.view.weight),
        )

    def _claims(self, candidate: Candidate) -> list[Claim]:
        return [self._claim_of[use.view] for use in candidate]

    def _claim(self, view: View) -> Claim:
        is_whole = view.size == math.prod(self._shapes[view.weight])
        return (view.weight, None) if is_whole else claim_columns(view)

    def _options(self, use: Use, candidate: Candidate, order: Indices | None) -> Iterator[Option]:
        target, first = use.view.squeeze(), candidate[0]
        if order is not None and target.shape == (order[: target.size].max() + 1,):
            target = target.take(0, order[: target.size])  # A head's norm follows the first head.
        targets = [target]
        if len(candidate) > 1:
            if target.shape[0] != len(candidate):
                return
            targets = [target.take(0, [i]).squeeze() for i in range(len(candidate))]
        family = first.role, first.applied_to.sources
        ways = [arrangements(u.view, targets[0].shape) for u in candidate]
        for views in zip(*ways, strict=False):
            pairs = list(zip(targets, views, strict=True))
            yield Option(pairs, self._claims(candidate), family, first.shift - use.shift)


def arrangements(view: View, shape: Sequence[int]) -> list[View]:
    """The view in `shape`, for each order of its axes that at most merges or splits them."""
    view = view.squeeze()
    orders = itertools.islice(itertools.permutations(range(len(view.shape))), 120)
    turned = [view.transpose(order) for order in orders]
    exact = [v for v in turned if v.shape == tuple(shape)]
    nested = (v.reshape(shape) for v in turned if _is_regrouping(v.shape, shape))
    return exact or [v for v in nested if v is not None]


def _is_regrouping(a: Sequence[int], b: Sequence[int]) -> bool:
    cuts_a, cuts_b = ({math.prod(s[: i + 1]) for i in range(len(s))} for s in (a, b))
    return cuts_a <= cuts_b or cuts_b <= cuts_a


def _numbered_families(uses: Sequence[Use]) -> list[Candidate]:
    """Weights whose names differ in one index, as the members of an ensemble do."""
    families: Mapping[object, list[Use]] = defaultdict(list)
    for use in uses:
        name = use.view.weight
        for index in re.finditer(r"\d+", name):
            families[name[: index.start()], name[index.end() :], use.view.shape].append(use)
    return [tuple(family) for family in families.values() if len(family) > 1]


def name_likeness(flax: str, torch: str) -> int:
    """How many of the last two parts of two names are equal. It only breaks ties."""
    parts = zip(flax.split("/")[:-3:-1], torch.split(".")[:-3:-1], strict=False)
    return sum(a == b and not a.isdigit() for a, b in parts)
