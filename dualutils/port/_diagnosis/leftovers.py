"""What to say of the weights that found no partner."""

import math
from collections.abc import Iterator

from dualutils.port._search.matcher import Matcher
from dualutils.port._search.outcome import Outcome

_MOST_HINTS = 6


def hints(matcher: Matcher, outcome: Outcome) -> Iterator[str]:
    """The arguments that would settle the weights that are left over."""
    problem, weights = matcher.problem, outcome.weights
    tied = dict(tied_only_in_flax(matcher, outcome))
    for theirs, ours in tied.items():
        yield f"Flax uses {ours} again where torch has {theirs}. Tie both, or neither."

    left = [name for name in outcome.unmatched_torch if name not in tied]
    names = outcome.unmatched_flax
    for position, name in enumerate(names):
        size = math.prod(weights.flax_shapes[name])
        alike = [n for n in left if math.prod(weights.torch_shapes[n]) == size]
        partner = alike[0] if len(alike) == 1 else None  # Among several, it would be a guess.
        if partner:
            left.remove(partner)
        if position < _MOST_HINTS:
            yield _hint(name, partner, name in problem.flax.leaves, name in outcome.undetermined)
    if len(names) > _MOST_HINTS:
        yield f"Likewise for the other {len(names) - _MOST_HINTS} Flax weights."

    if unused := [name for name in left if name not in problem.torch.leaves]:
        yield f"This call does not use some torch weights. Pass ignore={unused}."
    if used := [name for name in left if name in problem.torch.leaves]:
        yield f"Flax lacks all or part of some torch weights. Add them, or pass ignore={used}."


def _hint(name: str, partner: str | None, is_used: bool, is_undetermined: bool) -> str:
    other, ignore = repr(partner) if partner else "torch_name", f"ignore=[{name!r}]"
    if is_undetermined:
        return (
            f"{name} has no effect on the outputs, so its partner cannot be told from another. Use "
            f"longer or more varied inputs, return more, or pass pairs={{{name!r}: torch_name}}."
        )
    if not is_used:
        pairs = f"pairs={{{name!r}: {other}}} or " if partner else ""
        return f"This call does not use {name}. Pass {pairs}{ignore}."
    return (
        f"If {name} is a function of torch weights, pass pairs={{{name!r}: ({other}, forward, "
        f"inverse)}}. If torch has no such weight, pass {ignore}."
    )


def tied_only_in_flax(matcher: Matcher, outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Pairs of a torch weight, and the Flax weight that is used again in its place."""
    weights = outcome.weights
    for step in matcher.steps:
        call, site = matcher.partner_of(step), step.site
        if site and call and step.error <= matcher.problem.tolerance and site.shape == call.shape:
            is_spare = call.weight in outcome.unmatched_torch
            if is_spare and call.weight not in weights.by_torch and site.weight in weights.by_flax:
                yield call.weight, site.weight
