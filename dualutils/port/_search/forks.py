"""Running the matcher to the end, and going back where it took the wrong one of twin branches.

Two branches of one shape agree with either partner for their whole length. A swap shows only where
they join, when the choices that caused it have long been closed.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from dualutils.port._search.assignment import Choice, Claim, Option
from dualutils.port._search.matcher import Matcher, Step
from dualutils.port._search.problem import Problem
from dualutils.port._tracing.graph import ancestors

_MOST_FORKS = 8
_MOST_FAILURES = 6  # For one fork, or each fault after a symmetric one would cost a whole pass.


def solve(problem: Problem, advance: Callable[[], object]) -> Matcher:
    matcher, failures = Matcher(problem), Counter[Hashable]()
    for _ in range(len(problem.flax.sites) + 1):
        matcher.step()
        while problem.is_gross(matcher.steps[-1].error) and _swap_a_fork(matcher, failures):
            pass
        advance()
    matcher.check_dead_ends()
    return matcher


def _swap_a_fork(matcher: Matcher, failures: Counter[Hashable]) -> bool:
    """Try the forks before the last step, nearest first. True if a swap did better."""
    steps, taken, pins = list(matcher.steps), dict(matcher.assignment.taken), matcher.pins
    forks = [fork for step in steps[::-1] for fork in step.forks.items()]
    upstream = set(ancestors(steps[-1].region, set())) if forks else set()
    forks = [
        (choice, rivals)
        for choice, rivals in forks
        if failures[choice.key] < _MOST_FAILURES and not upstream.isdisjoint(choice.leaves)
    ]
    for choice, rivals in forks[:_MOST_FORKS]:
        for rival in rivals:
            matcher.pins = {**pins, **_swapped(taken, choice, rival, rivals)}
            matcher.rewind(steps[: choice.step], taken)
            if _does_better(matcher, steps):
                return True
            matcher.pins = pins
            matcher.rewind(steps, taken)
        failures[choice.key] += 1
    return False


def _swapped(
    taken: Mapping[Choice, Option], choice: Choice, rival: Option, rivals: Sequence[Option]
) -> dict[Hashable, Sequence[Claim]]:
    """Pins by which `choice` trades with whoever has `rival`, and the other branches stay."""
    pins = {
        other.key: taken[choice].claims if option.conflicts_with(rival) else option.claims
        for other, option in taken.items()
        if any(map(option.conflicts_with, rivals))
    }
    return pins | {choice.key: rival.claims}


def _does_better(matcher: Matcher, before: Sequence[Step]) -> bool:
    for then in before[len(matcher.steps) :]:
        matcher.step()
        now = matcher.steps[-1]
        is_lost = bool(then.calls) and not now.calls
        if is_lost or now.error > max(matcher.problem.tolerance, 2 * then.error):
            return False
    return matcher.steps[-1].error < 0.98 * before[-1].error
