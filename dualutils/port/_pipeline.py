"""The course of a match. This module needs both frameworks.

1. Trace. A copy of the torch model runs on seeded random weights, and its operations are recorded.
   The Flax model's jaxpr is flattened into the same kind of graph.
2. Pair. The Flax graph is replayed from layer to layer. The weights before a layer are paired so
   that its input is one that torch has too, and torch's value is then passed on.
3. Diagnose. The operations between two layers are compared.
4. Verify. Both frameworks run from end to end on the real weights.

No stage holds more than a few weights: each is drawn, or read, when an operation asks for it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dualutils._core.terminal import progress_bar
from dualutils.port import _recipes
from dualutils.port._diagnosis import leftovers, long_windows, training
from dualutils.port._diagnosis.findings import diagnose
from dualutils.port._hints import Hints, read_hints
from dualutils.port._recipes import WeightMap
from dualutils.port._report import Finding, Report, with_shapes
from dualutils.port._search import alignment
from dualutils.port._search.forks import solve
from dualutils.port._search.matcher import Matcher
from dualutils.port._search.outcome import Outcome, conclude
from dualutils.port._search.problem import Problem
from dualutils.port._search.replay import Replay
from dualutils.port._tracing.flax_model import FlaxModel, FlaxTrace
from dualutils.port._tracing.torch_model import TorchModel
from dualutils.port._views import Values, View

# For the outputs with the real weights, where errors add up.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 5e-2
_LARGE = 10**7  # The weights of a model that takes long enough to show progress.


class Attempt(NamedTuple):
    weights: WeightMap
    report: Report
    trace: FlaxTrace
    agreements: int


def pair_models(
    torch: TorchModel, flax: FlaxModel, inputs: Sequence[Values], pairs: Any, ignore: Any
) -> tuple[WeightMap, Report]:
    hints = read_hints(pairs, ignore, torch, flax)
    attempts, errors = [], []
    layouts = list(_layouts(inputs))
    if torch.has_convolutions and not flax.has_own_call:  # Flax's own take channels last.
        layouts.append(layouts.pop(0))
    for flax_inputs in layouts:
        try:
            trace = flax.trace(flax_inputs)
        except Exception as error:
            errors.append(error)
            continue
        attempts.append(_attempt(torch, flax, trace, inputs, hints))
        if attempts[-1].report.ok:
            break
    if not attempts:
        for other in errors[1:]:
            errors[0].add_note(f"With the channels elsewhere, the Flax model failed too: {other}")
        errors[0].add_note("flax_call(model, *inputs) sets how the Flax model is called.")
        raise errors[0]
    weights, report, trace, _ = max(attempts, key=lambda a: (a.report.ok, a.agreements))
    if _is_layout_in_doubt(trace, inputs):
        report.notes.append(
            "Flax got the images with their channels first. If it is to get them with channels "
            "last, transpose them in flax_call: the first layer's weights then move otherwise."
        )
    report = _verified(torch, flax, trace, inputs, weights, report)
    positions = Replay(lambda view: flax.own_value(view.weight))  # Masks read no weight.
    long_windows.add_findings(report, torch.module, trace.graph, inputs, positions.value)
    return weights, report


def _layouts(inputs: Sequence[Values]) -> Iterator[list[Values]]:
    """The inputs as they are, then with the channels of images last, then those of sequences."""
    yield list(inputs)
    ranks = {min(x.ndim, 4) for x in inputs if x.dtype.kind == "f" or x.dtype == np.uint8}
    for rank in sorted(ranks & {3, 4}, reverse=True):
        yield [
            np.moveaxis(x, 1, -1) if x.ndim >= rank and x.dtype.kind in "fu" else x for x in inputs
        ]


def _is_layout_in_doubt(trace: FlaxTrace, inputs: Sequence[Values]) -> bool:
    """A model that starts by flattening its images fits either layout."""
    if not inputs or not trace.graph.sites or trace.inputs[0].shape != inputs[0].shape:
        return False
    shape, features = inputs[0].shape, trace.graph.sites[0].shape[:-1]
    return len(shape) > 3 and shape[1] > 1 and features == (math.prod(shape[1:]),)


def _attempt(
    torch: TorchModel, flax: FlaxModel, trace: FlaxTrace, inputs: Sequence[Values], hints: Hints
) -> Attempt:
    custom = {name for pair in hints.custom.values() for name in pair.torch}

    def run(buffers: set[str], zero: set[str], constants: set[str]) -> tuple[Matcher, Outcome]:
        kept = hints.ignored_torch | constants | torch.optional - buffers
        graph = torch.trace(inputs, kept=kept, jittered=custom | buffers, without_b_hn=zero)
        problem = Problem(
            torch=graph,
            flax=trace.graph,
            read_torch=torch.probe_value,
            given=_given(torch, flax, hints),
            allowed=hints.allowed,
            excluded=hints.ignored_torch | custom | constants,
            buffers=torch.optional,
            optional={name: functools.partial(flax.own_value, name) for name in flax.optional},
            summed_biases=torch.summed_biases,
        )
        with _progress(torch, "Matching", len(trace.graph.sites) + 1) as bar:
            matcher = solve(problem, bar.update)
        return matcher, conclude(torch, flax, matcher, hints, constants)

    # The first run shows which torch weights need other values than random ones. Buffers that
    # found a partner may be all alike, and Flax may lack a GRU's b_hn or compute a frozen table.
    constants: set[str] = set()
    matcher, outcome = run(set(), set(), constants)
    buffers, zero = torch.optional & outcome.weights.by_torch.keys(), set(outcome.weights.zero)
    pairs = dict(leftovers.tied_only_in_flax(matcher, outcome)).items()
    tied = [a for a, b in pairs if torch.tie(a, outcome.weights.sources_of_flax(b)[0])]
    frozen = torch.frozen.intersection(outcome.unmatched_torch, matcher.problem.torch.leaves)
    if frozen:
        failures = _failures(matcher)
        matcher, outcome = run(buffers, zero, frozen)
        constants = frozen if _failures(matcher) < failures else constants
    if (frozen or buffers or zero or tied) and not constants:
        matcher, outcome = run(buffers, zero, constants)

    weights = outcome.weights
    notes = [
        f"{ours} is not used, and pairs with {theirs} by name."
        for ours, theirs in outcome.by_name.items()
    ]
    if tied:
        notes.append(f"Only Flax ties {', '.join(tied)}. Weights move while its copies are equal.")
    if constants:
        notes.append(f"Flax computes {', '.join(sorted(constants))} for itself.")
    if state := [name for name in weights.ignored_flax if name not in hints.ignored_flax]:
        notes.append(f"This state of the Flax model is not carried: {', '.join(state)}.")
    report = Report(
        math.nan,
        diagnose(torch, flax, trace, matcher, outcome),
        outcome.unmatched_torch,
        outcome.unmatched_flax,
        list(leftovers.hints(matcher, outcome)),
        [*notes, *training.notes(torch, trace, weights)],
    )
    agreements = sum(bool(step.calls) for step in matcher.steps) - _failures(matcher)
    return Attempt(weights, with_shapes(report, weights), trace, agreements)


def _progress(torch: TorchModel, description: str, total: int) -> Any:
    is_large = sum(map(math.prod, torch.shapes.values())) > _LARGE
    return progress_bar(description, total, unit="layer", shown=is_large)


def _failures(matcher: Matcher) -> int:
    return sum(step.error > matcher.problem.tolerance for step in matcher.steps)


def _given(torch: TorchModel, flax: FlaxModel, hints: Hints) -> dict[str, Callable[[], Values]]:
    def value(name: str) -> Values:
        if name in hints.custom:
            pair = hints.custom[name]
            return np.asarray(pair.forward(*map(torch.probe_value, pair.torch)))
        if name in hints.pieces:
            pieces, shape = hints.pieces[name], flax.shapes[name]
            return _recipes.to_flax(pieces, shape, torch.probe_value, np.float32)
        return flax.own_value(name)

    names = {*hints.custom, *hints.pieces, *hints.ignored_flax}
    return {name: functools.partial(value, name) for name in names}


def _verified(
    torch: TorchModel,
    flax: FlaxModel,
    trace: FlaxTrace,
    inputs: Sequence[Values],
    weights: WeightMap,
    report: Report,
) -> Report:
    """Run both frameworks themselves from end to end, on the real weights."""
    if report.unmatched_torch or report.unmatched_flax:
        return report

    real, theirs = torch.cached(torch.real_value), torch.run(inputs)

    def whole(name: str) -> Values:
        is_custom = name in weights.custom
        return weights.flax_weight(name, real, np.float32) if is_custom else flax.own_value(name)

    def weight(view: View) -> Values:
        pieces = weights.by_flax.get(view.weight, ())
        return _recipes.read_view(view, pieces, flax.shapes[view.weight], real, whole)

    def error_of(replay: Replay) -> float:
        ours, sites = trace.graph.outputs, trace.graph.sites
        with _progress(torch, "Verifying", len(sites)) as bar:
            for site in sites:
                replay.value(site.output)
                bar.update()
        names = alignment.pair_outputs(list(ours), list(theirs))
        return max(alignment.output_error(replay.value(ours[a]), theirs[b]) for a, b in names)

    error = error_of(Replay(weight, in_jax=True))
    tolerance = _HALF_TOLERANCE if trace.is_half_precision else _TOLERANCE
    if trace.is_half_precision and tolerance < error < math.inf:
        report.notes.append(f"Rounding to half precision moves the outputs by {error:.1e}.")
        error = error_of(Replay(weight))  # A router may choose otherwise for a rounding.
    if report.ok and error > tolerance:
        cause = (
            "Each layer agrees on random weights, but the outputs differ on the real ones. Look "
            "for weights that are not finite, and for clipping that only large values reach."
        )
        return replace(report, error=error, findings=[Finding("output", "output", error, cause)])
    return replace(report, error=error)
