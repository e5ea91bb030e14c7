"""Mixtures of experts. Their weights are paired a bank at a time, and checked after the mixture.

Each implementation gives an expert other rows: all tokens, its own, sorted ones or padded ones. So
nothing inside a mixture is compared. Experts keep their order, as the router's outputs do.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dualutils.port._search.assignment import Claim, Option, collide
from dualutils.port._tracing.graph import Graph, Node, Site, ancestors
from dualutils.port._views import View

Bank = list[View]  # The same weight of each expert.

_ROUTING_OPS = {"topk", "top_k", "argmax", "sort"}


class Part(NamedTuple):
    views: Bank
    claims: list[Claim]


def find_banks(graph: Graph) -> dict[Site, list[Bank]]:
    """For each router, the weights between its input and the values that its scores weigh."""
    choices: dict[Site, Node] = {}
    for node in graph.nodes:
        is_choice = node.op in _ROUTING_OPS or (node.op == "max" and "dim" in node.params)
        if is_choice and node.sources.bit_count() == 1:
            choices.setdefault(graph.sites[node.sources.bit_length() - 1], node)
    found, before = {}, set[Node]()
    ends = [*(node.index for node in choices.values()), len(graph.nodes)]
    for (router, choice), end in zip(choices.items(), ends[1:], strict=True):
        before.update(ancestors([choice], before))
        scores, weighed = {router.output}, []
        for node in graph.nodes[router.output.index + 1 : end]:
            if not scores.isdisjoint(node.inputs):
                data = [x for x in node.inputs if not re.match(r"new_|.*_like", x.op)]
                if scores.issuperset(x for x in data if x.is_activation):
                    scores.add(node)
                else:
                    weighed.append(node)
        inside = set(ancestors(weighed, before))
        leaves = sorted((x for x in inside if x in graph.uses), key=lambda x: x.users[0].index)
        names = dict.fromkeys(x.view.weight for x in leaves if x.view)
        banks = (_bank(graph, name, inside, router.shape[-1]) for name in names)
        if distinct := {bank[0].region: bank for bank in banks if bank}:
            found[router] = list(distinct.values())
    return found


def _bank(graph: Graph, name: str, inside: set[Node], count: int) -> Bank:
    """Weights whose names count the experts, or the slices of one along an axis that does."""
    shape = graph.shapes[name]
    view = View.whole(name, shape)
    if not inside.issuperset(graph.leaves[name]):  # It also stacks the blocks of a scan.
        ends = [x.view.region[1:3] for x in graph.leaves[name] if x.view and x in inside]
        for axis, positions in enumerate(np.unravel_index(np.ravel(ends), shape)):
            view = view.take(axis, positions[:1]) if np.ptp(positions) == 0 else view
    view = view.squeeze()
    for number in list(re.finditer(r"\d+", name))[::-1]:
        start, end = name[: number.start()], name[number.end() :]
        *names, extra = (f"{start}{i}{end}" for i in range(count + 1))
        is_family = extra not in graph.shapes and all(graph.shapes.get(n) == shape for n in names)
        if is_family and all(not inside.isdisjoint(graph.leaves.get(n, inside)) for n in names):
            return [View(n, view.axes, view.offset) for n in names]
    if count not in view.shape or len(view.shape) < 2:
        return []
    return [view.take(view.shape.index(count), [i]).squeeze() for i in range(count)]


def bank_options(ours: Bank, theirs: Sequence[Bank], features: int) -> list[Option]:
    """The ways to fill a bank, where either side may have fused the gate with the projection."""
    width = min((bank[0].size // features for bank in theirs if bank[0].shape[1:]), default=0)
    parts = [part for bank in theirs for cut in _cuts(bank, features, width) for part in cut]
    options: list[Option] = []
    for cut in _cuts(ours, features, width):
        targets = [view for part in cut for view in part.views]
        fitting = [part for part in parts if part.views[0].shape == targets[0].shape]
        for group in itertools.permutations(fitting, len(cut)):
            views = [view for part in group for view in part.views]
            if len(group) == 1 or not collide(group[0].claims[0], group[1].claims[0]):
                claims = [claim for part in group for claim in part.claims]
                options.append(Option(list(zip(targets, views, strict=True)), claims, len(options)))
        if len(cut) == 1:  # Turning torch's square matrices is enough.
            break
    return options


def _cuts(bank: Bank, features: int, width: int) -> Iterator[list[Part]]:
    """A bank as `(features, outputs)`: whole, or as two halves that may be interleaved."""
    shape, names = bank[0].shape, dict.fromkeys(view.weight for view in bank)
    fronts = [[axis] for axis, size in enumerate(shape) if size == features and len(shape) > 1]
    for turn, front in enumerate(fronts or [[]]):
        turned = [v.merge(front, [i for i in range(len(shape)) if i not in front]) for v in bank]
        if turned[0].shape[1] != 2 * width:
            yield [Part(turned, [(name, None) for name in names])]
            continue
        ways = [slice(width), slice(width, None)], [slice(0, None, 2), slice(1, None, 2)]
        for bit, halves in enumerate(ways, 2 * turn):
            # Only the two halves of one cut have claims that do not collide.
            shares = [frozenset(n for n in range(16) if n >> bit & 1 == i) for i in range(2)]
            yield [
                Part([view.take(1, half) for view in turned], [(name, share) for name in names])
                for half, share in zip(halves, shares, strict=True)
            ]
