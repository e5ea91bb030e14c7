"""The epsilons and groups of norms, read from the graphs, so that a user's own norm counts too."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dualutils.port._diagnosis.stretch import Cause, Side, Stretch
from dualutils.port._tracing.graph import LAYOUT_OPS, Node

_SMALL_VARIANCE = 1e-6  # That of an input at a thousandth of the usual scale.


class Norm(NamedTuple):
    node: Node
    epsilon: float
    weights: list[str]


def epsilon(stretch: Stretch) -> Iterator[Cause]:
    for torch, flax, layers in _pairs(stretch):
        if not math.isclose(torch.epsilon, flax.epsilon, rel_tol=0.01):
            ratio = (_SMALL_VARIANCE + torch.epsilon) / (_SMALL_VARIANCE + flax.epsilon)
            yield Cause(
                f"Flax's norm has epsilon {flax.epsilon:.3g}, torch's has {torch.epsilon:.3g}, "
                f"which shows on small inputs. Use epsilon={torch.epsilon:.3g}.",
                layers,
                error=abs(math.sqrt(ratio) - 1),
                explains=100 * abs(torch.epsilon - flax.epsilon),
            )


def groups(stretch: Stretch) -> Iterator[Cause]:
    for torch, _, layers in _pairs(stretch):
        theirs = torch.node.params.get("group")
        ours = stretch.settings.get(layers[1], {}).get("num_groups") if layers else None
        if theirs and ours and theirs != ours:
            sentence = (
                f"Flax's norm has {ours} groups, torch's has {theirs}. Use num_groups={theirs}."
            )
            yield Cause(sentence, layers)


def _pairs(stretch: Stretch) -> Iterator[tuple[Norm, Norm, tuple[str, str] | None]]:
    """Norms pair by their weights, or in order if they have none."""
    torch, flax = list(_norms(stretch.torch)), list(_norms(stretch.flax))
    for ours in flax:
        sources = {source for weight in ours.weights for source in stretch.sources(weight)}
        if theirs := next((norm for norm in torch if sources.intersection(norm.weights)), None):
            yield theirs, ours, stretch.layers_of(theirs.weights[0], ours.weights[0])
    bare = [[norm for norm in norms if not norm.weights] for norms in (torch, flax)]
    if len(bare[0]) == len(bare[1]):
        yield from ((theirs, ours, None) for theirs, ours in zip(*bare, strict=True))


def _norms(side: Side) -> Iterator[Norm]:
    for node in side.nodes:
        if "norm" in node.op and node.params.get("eps") is not None:
            yield Norm(node, node.params["eps"], [x.view.weight for x in node.inputs if x.view])
        elif node.op in ("rsqrt", "sqrt") and (node.is_activation or node.uses_weights):
            added = node.inputs[0].added_scalar()
            if added is not None and 0 < added < 0.5:
                yield Norm(node, added, _weights_around(node))


def _weights_around(root: Node) -> list[str]:
    """The variance under a square root, or else the scale by which its result is multiplied."""
    nearby, node = list(root.inputs[0].inputs), root
    while node.users and node.users[0].op in {"mul", "div", "reciprocal", *LAYOUT_OPS}:
        node = node.users[0]
        nearby += node.inputs
    weights = []
    for node in nearby:
        while node.inputs and node.is_computed_weight:
            node = next(x for x in node.inputs if x.uses_weights)
        if node.view:
            weights.append(node.view.weight)
    return weights[:1]
