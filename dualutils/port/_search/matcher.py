"""Walking the Flax graph from site to site, and pairing each weight on the way.

Each step checks one value: the input of a site, and at last the outputs. It first gives every
weight before that value its likeliest partner, then revises those choices until the value is one
that torch has too. The torch layers that take that value are the options for the site's kernel.
"""

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dualutils.port._search import alignment, experts, kernels, rotary, softmax
from dualutils.port._search.assignment import NOTHING, Assignment, Choice, Claim, Option
from dualutils.port._search.bare_weights import BareWeights, Context, name_likeness
from dualutils.port._search.calls import Fit, TorchCalls
from dualutils.port._search.problem import Problem
from dualutils.port._search.revision import Revision
from dualutils.port._tracing.graph import Node, Site, Use, ancestors
from dualutils.port._views import Indices, Values, View

_MOST_FAILED_REORDERINGS = 3  # For layers of one shape: a fault tends to recur in every block.


@dataclass
class Step:
    """One check. `site` is None for the outputs; `calls` is empty if torch has no such layer."""

    site: Site | None
    error: float = 0.0
    calls: Sequence[Site] = ()
    region: Sequence[Node] = ()  # The Flax nodes that were first needed here.
    forced: Values | None = None
    closed: list[Choice] = field(default_factory=list)
    # Choices between branches that agree so far, and that only a later layer can tell apart.
    forks: dict[Choice, list[Option]] = field(default_factory=dict)


class Matcher:
    """Each call of `step` adds to `assignment` and `steps`.

    `pins` says, by a choice's key, which torch weights it is to take when it is opened.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.assignment = Assignment(problem.flax, problem.read_torch, problem.fallback)
        self.steps: list[Step] = []
        self.pins: Mapping[Hashable, Sequence[Claim]] = {}
        self._calls = TorchCalls(problem, self.assignment)
        self._bare = BareWeights(problem.torch, problem.excluded, problem.buffers)
        self._split_biases = functools.cache(kernels.split_biases)  # Options compare by identity.
        self._open: list[Choice] = []
        self._known: set[Node] = set()
        self._failed_reorderings: Counter[Hashable] = Counter()
        # By a choice's kind, the place of the option that the last block took, and its order.
        self._habits: dict[Hashable, tuple[int, Indices | None]] = {}

    def step(self) -> None:
        if len(self.steps) < len(sites := self.problem.flax.sites):
            self._record(self._check_site(sites[len(self.steps)]))
        else:
            ours = [node for node, _ in self.problem.outputs]
            theirs = [node for _, node in self.problem.outputs]
            self._record(self._check(None, ours, self._output_error, theirs))

    def rewind(self, steps: Sequence[Step], taken: Mapping[Choice, Option]) -> None:
        """Return to where the matcher was after `steps`, with the options in `taken`."""
        kept = {choice: option for choice, option in taken.items() if choice.step < len(steps)}
        self.assignment.reset(kept)
        self._calls.visited.clear()
        self.steps, self._open, self._known = [], list(kept), set()
        for step in steps:
            self._record(step)

    def check_dead_ends(self) -> None:
        """Pair the weights behind values that both models compute and the calls do not return."""
        problem = self.problem
        live = set(ancestors([theirs for _, theirs in problem.outputs], set()))
        spare = [x.value for x in problem.torch.nodes if x.is_activation and x not in live]
        for end in (x for x in problem.flax.nodes if x.is_activation and not x.users):
            region = ancestors([end], self._known)
            if not any(x.view and self._is_undecided(x.view) for x in region):
                continue

            def error(end: Node = end) -> float:
                ours = self.assignment.replay.value(end)
                return min((alignment.output_error(ours, x) for x in spare), default=math.inf)

            step = self._check(None, [end], error)
            for choice in step.closed:
                if step.error > problem.tolerance and not choice.sites:
                    self.assignment.take(choice, NOTHING)
            # No later value could tell the branches of a fork apart, so those stay open.
            self._open = [c for c in self._open if c not in step.closed or c in step.forks]

    def undetermined(self) -> list[Choice]:
        """Choices that had rivals, and on which nothing that was checked depends."""
        revision = Revision(self.assignment, self._open, [], lambda: 0.0, 0.0)
        return [choice for choice in self._open if revision.rivals(choice)]

    def partner_of(self, step: Step) -> Site | None:
        """Of the calls with a site's input, the one that gave it its kernel."""
        own = [call for call in step.calls if call.weight in self._option_at(step).torch_weights]
        return next(iter(own or step.calls), None)

    def _option_at(self, step: Step) -> Option:
        choice = step.site and step.site.kernel and self.assignment.choice_for(step.site.kernel)
        return self.assignment.taken[choice] if choice else NOTHING

    def _check_site(self, site: Site) -> Step:
        if site in self.problem.expert_sites:
            return Step(site)
        layouts = alignment.layouts(site)

        def fit() -> Fit:
            return self._calls.fit(site, self.assignment.replay.value(site.input), layouts)

        self._open_bare_weights(ancestors([site.input], self._known))
        if not (found := fit()).calls:
            return Step(site)  # Its kernel will be tried as a bare weight.
        inputs = [call.input for call in found.calls]
        step = self._check(site, [site.input], lambda: fit().error, inputs)
        found = fit() if step.closed or found.error > self.problem.tolerance else found
        step.calls = found.calls
        theirs = self._calls.input_of(found.calls[0]) if found.calls else np.empty(0)
        if theirs.size == found.layout.addresses.size and site.input.view is None:
            step.forced = np.array(self.assignment.replay.value(site.input), order="C")
            step.forced.reshape(-1)[found.layout.addresses.reshape(-1)] = theirs.reshape(-1)
        self._open_kernel(site, found)
        return step

    def _check(
        self,
        site: Site | None,
        roots: Sequence[Node],
        error: Callable[[], float],
        theirs: Sequence[Node] = (),
    ) -> Step:
        """Revise the choices before some values, and close those that the values settle.

        `theirs` are the torch values that they are likely to stand for.
        """
        region, problem = ancestors(roots, self._known), self.problem
        self._open_bare_weights(region)
        nodes = set(region)
        sources = functools.reduce(operator.or_, (node.sources for node in region), 0)
        active = [c for c in self._open if c.sites & sources or not nodes.isdisjoint(c.leaves)]
        revision = Revision(self.assignment, self._open, active, error, problem.tolerance)
        step = Step(site, revision.error, region=region)
        if step.error > problem.tolerance:
            shapes = tuple(choice.targets[0].shape for choice in active)
            is_worthwhile = self._failed_reorderings[shapes] < _MOST_FAILED_REORDERINGS
            step.error = revision.improve(reorder=is_worthwhile and problem.is_gross(step.error))
            test = self._logit_test(region, theirs) if step.error > problem.tolerance else None
            if is_worthwhile and problem.is_gross(step.error):
                revision = revision.turn(rotary.turnings(region, active, self.assignment), test)
                step.error = revision.error
            if step.error > problem.tolerance and test:
                step.error = revision.insist(test)
            self._failed_reorderings[shapes] += problem.is_gross(step.error)
        for choice in active:
            rivals = revision.equally_good(choice) if step.error <= problem.tolerance else []
            if not rivals or revision.matters(choice):
                step.closed.append(choice)
                step.forks |= {choice: rivals} if rivals else {}
            if choice.sites and step.error <= problem.tolerance:
                option, options = self.assignment.taken[choice], list(choice.options())
                if option in options:
                    self._habits[choice.kind] = options.index(option), option.column_order
        return step

    def _logit_test(
        self, region: Sequence[Node], theirs: Sequence[Node]
    ) -> Callable[[], bool] | None:
        """Whether attention has torch's logits, up to a scale and a mask. None without attention.

        With a wrong scale or mask, swapped queries and keys may give the closer output by chance.
        """
        problem, value = self.problem, self.assignment.replay.value
        if (ours := softmax.find(region[::-1], value)) is None:
            return None
        nodes = ancestors(theirs, {call.output for call in problem.torch.sites})
        alike = (
            node
            for node in nodes[::-1]
            if node.shape[-2:] == ours.shape[-2:] and math.prod(node.shape) == math.prod(ours.shape)
        )
        if (partner := softmax.find(alike, problem.torch_value)) is None:
            return None
        return lambda: softmax.logit_ratio(problem.torch_value(partner), value(ours)) is not None

    def _output_error(self) -> float:
        ours, theirs = self.assignment.replay.value, self.problem.torch_value
        pairs = self.problem.outputs
        return math.hypot(*[alignment.output_error(ours(a), theirs(b)) for a, b in pairs])

    def _open_kernel(self, site: Site, fit: Fit) -> None:
        problem = self.problem
        if site.kernel is None or site.weight in problem.given:
            return
        if known := self.assignment.choice_for(site.kernel):  # The layer is called again.
            known.sites |= bool(known.sites) << site.index
            return
        usable = [call for call in fit.calls if call.weight not in problem.excluded]
        if len(site.input.users) == 1:  # With no siblings, it is no odd share of a fused layer.
            width = site.shape[-1]
            usable = [c for c in usable if c.shape[-1] < width or c.shape[-1] % width == 0]
        calls = sorted(
            {call.kernel.region: call for call in usable if call.kernel}.values(),
            key=lambda call: (
                call.input.arguments != site.input.arguments,
                -name_likeness(site.weight, call.weight),
            ),
        )
        kernel = site.kernel.take(-2, fit.layout.features[: site.shape[-2]])
        bias = self._bias_to_decide(site, calls)
        kind = self._kind(kernel, [call.weight for call in calls])
        is_padded = site.shape[-1] in problem.vocabularies
        if is_padded and not kernels.kernel_options(kernel, None, calls, {}):
            kernel, bias = problem.unpadded(kernel, -1), bias and problem.unpadded(bias, 0)

        def in_order(order: Indices | None) -> list[Option]:
            columns = slice(None) if order is None else order
            ours = kernel.take(-1, columns), bias and bias.take(0, columns)
            found = kernels.kernel_options(*ours, calls, problem.summed_biases)
            return [replace(option, column_order=order) for option in found]

        order = self._habits.get(kind, (0, None))[1]
        options = in_order(order)
        if bias and not any(map(self._is_free, options)):
            bias = None
            options = in_order(order)
        if fit.error <= problem.tolerance and not any(map(self._is_free, options)):
            # torch uses one weight twice, and Flax has a copy for each use.
            options = [replace(option, claims=()) for option in options[:1]]
        if options:
            targets, step = [site.kernel, bias] if bias else [site.kernel], len(self.steps)
            self._open_choice(Choice(targets, options.copy, step, 1 << site.index, in_order, kind))

    def _kind(self, view: View, partners: Sequence[str]) -> tuple[Hashable, ...]:
        """Siblings of one shape have the same partners, so they are counted."""
        kind = view.shape, re.sub(r"\d+", "", " ".join(sorted(partners)))
        return *kind, sum(choice.kind[:2] == kind for choice in self._open)

    def _open_banks(self, router: Site) -> None:
        problem, partner = self.problem, self.partner_of(self.steps[router.index])
        theirs = problem.banks.get(partner, []) if partner and partner.shape == router.shape else []
        theirs = [bank for bank in theirs if bank[0].weight not in problem.excluded]
        for bank in (bank for bank in problem.banks[router] if self._is_undecided(bank[0])):
            options = experts.bank_options(bank, theirs, router.shape[-2])
            sites = (len(bank[0].shape) > 1) << router.index  # Biases follow the kernels.
            kind = self._kind(bank[0], ["experts"])
            self._open_choice(Choice(bank, options.copy, len(self.steps), sites, kind=kind))

    def _bias_to_decide(self, site: Site, calls: Sequence[Site]) -> View | None:
        """The site's bias, if it is to go wherever the kernel goes."""
        if site.bias is None or not self._is_undecided(site.bias):
            return None
        theirs = {call.bias.weight for call in calls if call.bias} - set(self.problem.excluded)
        allowed = self.problem.allowed.get(site.bias.weight, theirs)
        return site.bias if theirs.intersection(allowed) else None

    def _open_bare_weights(self, region: Sequence[Node]) -> None:
        problem, flax, nodes = self.problem, self.problem.flax, set(region)
        uses = [flax.uses[node] for node in region if node in flax.uses]
        for router in (r for r in problem.banks if r.output in nodes):
            self._open_banks(router)
        for use in sorted(uses, key=lambda use: use.applied_to.index):
            if not self._is_undecided(use.view):
                continue
            name = use.view.weight
            whole = View.whole(name, flax.shapes[name])
            parts = (flax.uses[leaf].view for leaf in flax.leaves[name])
            if self._bare.has_size_of(whole) and not all(map(self._bare.has_size_of, parts)):
                use = use._replace(view=whole)  # Only Flax cuts this weight up.
            if use.role == "table":
                use = use._replace(view=problem.unpadded(use.view, 0))
            rank = self._bare.ranking(use, problem.allowed.get(name), name in problem.optional)
            earlier = [c for c in self._open if _layer(c.targets[0].weight) == _layer(name)]
            options = functools.partial(self._bare_options, rank, use, earlier)
            self._open_choice(Choice([use.view], options, len(self.steps)))

    def _bare_options(
        self, rank: Callable[[Context], Iterator[Option]], use: Use, earlier: Sequence[Choice]
    ) -> Iterator[Option]:
        last = use.applied_to.sources.bit_length() - 1
        before = self.steps[last] if 0 <= last < len(self.steps) else Step(None)
        partner = self.partner_of(before)
        siblings = [name for c in earlier for name in self.assignment.taken[c].torch_weights]
        site, node, excluded = before.site, use.applied_to, self.problem.excluded
        while node.op not in ("matmul", "mul") and sum(bool(x.sources) for x in node.inputs) == 1:
            node = next(x for x in node.inputs if x.sources)  # A norm's shift is no layer's bias.
        is_shift = use.role == "shift" and use.view.weight not in self.problem.allowed
        if is_shift and site and site.kernel and not site.bias and node is site.output:
            calls = tuple(c for c in before.calls if c.bias and c.bias.weight not in excluded)
            yield from self._split_biases(use.view, site.kernel, calls, self._option_at(before))
        yield from rank(
            Context(
                is_free=functools.partial(self.assignment.is_free, releasing=self._open),
                is_reached=self._calls.is_reached,
                follows=1 << partner.index if partner else 0,
                layers={name.rpartition(".")[0] for name in siblings},
                column_order=self._option_at(before).column_order,
            )
        )

    def _open_choice(self, choice: Choice) -> None:
        pinned = (o for o in choice.options() if o.claims == self.pins[choice.key])
        place = self._habits.get(choice.kind, (0,))[0]
        usual = itertools.islice(choice.options(), place, None) if place else ()
        options = itertools.chain(pinned if choice.key in self.pins else usual, choice.options())
        self.assignment.take(choice, next(filter(self._is_free, options), NOTHING))
        self._open.append(choice)

    def _record(self, step: Step) -> None:
        self.steps.append(step)
        self._known.update(step.region)
        self._calls.visited.update(step.calls)
        self._open = [choice for choice in self._open if choice not in step.closed]
        if step.site and step.forced is not None:
            self.assignment.replay.force(step.site.input, step.forced)

    def _is_free(self, option: Option) -> bool:
        return self.assignment.is_free(option.claims)

    def _is_undecided(self, view: View) -> bool:
        return view.weight not in self.problem.given and not self.assignment.choice_for(view)


def _layer(flax_weight: str) -> str:
    """Without Linen's collection, so that a norm's statistics count as its own."""
    return flax_weight.removeprefix("params/").removeprefix("batch_stats/").rpartition("/")[0]
