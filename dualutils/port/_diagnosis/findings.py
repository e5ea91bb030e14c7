"""Going through the matcher's checks, and giving each difference its cause."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from dualutils.port._diagnosis import activations, attention, norms, training, windows
from dualutils.port._diagnosis.stretch import Cause, Side, Stretch
from dualutils.port._recipes import WeightMap
from dualutils.port._report import Finding
from dualutils.port._search import alignment
from dualutils.port._search.matcher import Matcher, Step
from dualutils.port._search.outcome import Outcome
from dualutils.port._search.problem import tolerance_after
from dualutils.port._tracing.flax_model import FlaxModel, FlaxTrace
from dualutils.port._tracing.graph import LAYOUT_OPS, Node, ancestors
from dualutils.port._tracing.torch_model import TorchModel
from dualutils.port._views import group

# To name a new cause, add a function here. It sees every stretch, whether it differs or not.
CAUSES: list[Callable[[Stretch], Iterable[Cause]]] = [
    windows.convolution,
    windows.pool,
    norms.epsilon,
    norms.groups,
    activations.activation,
    attention.attention,
    training.randomness,
]
# These judge by values, which mean nothing after a weight that has no partner.
_BY_VALUES = (activations.activation, attention.attention)


def diagnose(
    torch: TorchModel, flax: FlaxModel, trace: FlaxTrace, matcher: Matcher, outcome: Outcome
) -> list[Finding]:
    """Explained findings first, and then in order of execution."""
    weights = outcome.weights
    explained = list(training.layer_findings(torch, flax, trace, weights))
    unexplained = []
    wrong: set[Node] = set()  # Flax values that a difference has spoiled.
    for step, partner, stretch in _stretches(torch, flax, trace, matcher, weights):
        layers = ("output", "output")
        if step.site and partner:
            layers = stretch.layers_of(partner, step.site.weight)
        is_blind = _uses(stretch.torch, outcome.unmatched_torch)
        is_blind |= _uses(stretch.flax, outcome.unmatched_flax)
        finders = [find for find in CAUSES if not (is_blind and find in _BY_VALUES)]
        causes = [cause for find in finders for cause in find(stretch)]
        for cause in causes:
            error = stretch.error if cause.error is None else cause.error
            finding = Finding(*cause.layers or layers, error, cause.sentence)
            explained.append((_position(stretch, cause), finding))
        if stretch.differs:
            is_echo = any(x in wrong for node in step.region for x in node.inputs)
            is_explained = any(cause.explains >= stretch.error for cause in causes)
            if not (is_echo or is_blind or is_explained):
                known = _what_is_known(stretch, matcher.problem.vocabularies)
                unexplained.append(Finding(*layers, stretch.error, known))
            wrong.update(_spoiled(stretch))
            if step.site and step.forced is not None:
                wrong.discard(step.site.input)
    ordered = [finding for _, finding in sorted(explained, key=lambda item: item[0])]
    ordered += [*training.missing_biases(torch, flax, weights), *unexplained]
    # A scanned or recurrent layer has the same fault on every pass.
    return [first for first, *_ in group(ordered, str).values()]


def _stretches(
    torch: TorchModel, flax: FlaxModel, trace: FlaxTrace, matcher: Matcher, weights: WeightMap
) -> Iterator[tuple[Step, str | None, Stretch]]:
    """Each check, the torch weight of the layer that ends it, and what leads up to it."""
    known: set[Node] = set()
    partners: dict[Node, Node] = {}

    def sources(name: str) -> Sequence[str]:
        return weights.sources_of_flax(name) if name in weights.by_flax else ()

    for step in matcher.steps:
        call = matcher.partner_of(step)
        if step.site and call is None:
            continue
        roots = [call.input] if call else [theirs for _, theirs in matcher.problem.outputs]
        nodes = ancestors(roots, known)
        known.update(nodes)
        stretch = Stretch(
            Side(nodes, matcher.problem.torch_value, torch.layer_of),
            Side(step.region, matcher.assignment.replay.unforced_value, flax.layer_of),
            step.error,
            tolerance_after(step.region),
            partners,
            sources,
            trace.settings,
            any(router.output in step.region for router in matcher.problem.banks),
        )
        yield step, call.weight if call else None, stretch
        if step.site and call:
            partners[step.site.output] = call.output


def _uses(side: Side, weights: Collection[str]) -> bool:
    nodes = (x for node in side.nodes for x in (node, *node.inputs))
    return any(x.view and x.view.weight in weights for x in nodes)


def _position(stretch: Stretch, cause: Cause) -> int:
    nodes = stretch.flax.nodes
    for node in nodes:
        layers = [stretch.flax.layer_of(x.view.weight) for x in node.inputs if x.view]
        if cause.layers and cause.layers[1] in layers:
            return node.index
    return nodes[-1].index if nodes else 0


def _spoiled(stretch: Stretch) -> Iterator[Node]:
    """The values in a stretch that torch has nowhere."""
    signatures = [alignment.signature(x) for x in stretch.torch.activations.values()]
    theirs, own = np.reshape(signatures, (-1, 3)), set(stretch.flax.nodes)
    for node, x in stretch.flax.activations.items():
        ours = alignment.signature(x)
        if node in own and not (np.abs(theirs - ours) <= 1e-6 * ours).all(axis=1).any():
            yield node


def _what_is_known(stretch: Stretch, vocabularies: Mapping[int, int]) -> str:
    sides = stretch.flax, stretch.torch
    if not all(side.nodes for side in sides):
        return "The values that arrive here differ."
    flax, torch = (np.asarray(side.value(side.nodes[-1]), np.float64) for side in sides)
    if math.isinf(stretch.error):
        if flax.size == torch.size and not (np.isfinite(flax).all() and np.isfinite(torch).all()):
            return "The values that arrive here are not all finite, so they cannot be compared."
        shapes = f"What arrives here has shape {flax.shape} in Flax, and {torch.shape} in torch."
        if flax.ndim and torch.shape[-1:] == (vocabularies.get(flax.shape[-1]),):
            return f"{shapes} Cut the padded logits with [..., :{torch.shape[-1]}], or mask them."
        return shapes
    if flax.size == torch.size and torch.any():
        flax, torch = np.sort(flax, None), np.sort(torch, None)
        ratio = float(np.linalg.norm(flax) / np.linalg.norm(torch))
        if ratio and alignment.relative_error(flax, ratio * torch) <= stretch.tolerance:
            if math.isclose(ratio, 1, rel_tol=stretch.tolerance):
                return (
                    "The same values arrive here in another order. Compare the reshapes and joins."
                )
            return (
                f"What arrives here is {ratio:.4g} times torch's. Multiply it by {1 / ratio:.4g}."
            )
    ours, theirs = (_operations(side) for side in sides)
    return f"The values differ here, and the cause was not found. Flax runs {ours}; torch {theirs}."


def _operations(side: Side) -> str:
    quiet = {*LAYOUT_OPS, "item", "input"}
    ops = list(dict.fromkeys(n.op for n in side.nodes if n.is_activation and n.op not in quiet))
    return ", ".join(ops[:10]) + (" and more" if len(ops) > 10 else "") or "nothing"
