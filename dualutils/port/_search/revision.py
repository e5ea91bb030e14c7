"""Revising the open choices until the next layer gets the input that it gets in torch."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dualutils.port._search import kernels
from dualutils.port._search.assignment import NOTHING, Assignment, Choice, Option
from dualutils.port._views import Indices

Pins = dict[Choice, Option]
Orders = dict[Choice, Indices | None]

_MOST_COMBINATIONS = 256
_MOST_MOVES = 64
_MOST_RIVALS = 7


@dataclass
class Revision:
    """Varies the `_active` choices. Other `_open` ones give way if their option is wanted.

    `_measure()` compares the value under test with torch's, for the options now taken.
    """

    _assignment: Assignment
    _open: Sequence[Choice]
    _active: Sequence[Choice]
    _measure: Callable[[], float]
    _tolerance: float

    def __post_init__(self) -> None:
        self._start = self._snapshot()
        self.error, self._pins = self._measure(), Pins()

    def improve(self, *, reorder: bool) -> float:
        """Take the best options, and return their error. `reorder` also permutes outputs."""
        self._keep_best(itertools.islice(self._combinations({}), _MOST_COMBINATIONS), 0.8)
        if reorder:
            self._keep_best(self._reorderings(), 0.25)
        error, pins = self.error, self._pins
        while sum(self._keep_best(self._moves(choice), 0.98) for choice in self._active):
            pass
        is_unlikely = any(option.needs_agreement for option in self._pins.values())
        if self.error > max(self._tolerance, 0 if is_unlikely else 0.5 * error):  # It fitted noise.
            self.error, self._pins = error, pins
        self._restore(self._start)
        if self._pins:
            self._apply(self._pins)
        return self.error

    def insist(self, holds: Callable[[], bool]) -> float:
        """Take the best kernels for which `holds()`, if any, even at a larger error."""
        if holds():
            return self.error
        current, fitting = self._snapshot(), []
        for pins in itertools.islice(self._combinations({}), _MOST_COMBINATIONS):
            self._apply(pins)
            if holds() and not self._has_dropped_a_weight():
                fitting.append((self._measure(), pins))
        self._restore(current)
        if fitting:
            self.error, self._pins = min(fitting, key=lambda item: item[0])
            self._apply(self._pins)
        return self.error

    def turn(self, turnings: Iterable[Orders], holds: Callable[[], bool] | None) -> "Revision":
        """Search again with the kernels' outputs in other orders. Returns the better revision."""
        current, holds = self._snapshot(), None if holds and holds() else holds
        for orders in turnings:
            before = {choice: choice.options for choice in orders}
            for choice, order in orders.items():
                assert choice.in_order is not None
                choice.options = functools.cache(functools.partial(choice.in_order, order))
                alike = (o for o in choice.options() if o.claims == current[choice].claims)
                self._assignment.take(choice, next(alike, NOTHING))
            other = replace(self)  # It starts from the options just taken.
            if other.improve(reorder=True) < 0.25 * self.error or (holds and holds()):
                return other
            for choice, options in before.items():
                choice.options = options
            self._restore(current)
        return self

    def rivals(self, choice: Choice) -> list[Option]:
        """Options that only values can tell from the one taken."""
        own = self._assignment.taken[choice]
        if not own.pairs or own.column_order is not None:
            return []
        others = (
            option
            for option in self._available(choice)
            if option.family == own.family and option.pairs is not own.pairs
        )
        return list(itertools.islice(others, _MOST_RIVALS))

    def equally_good(self, choice: Choice) -> list[Option]:
        """The rivals that agree with torch too."""
        current = self._start = self._snapshot()
        others = {c: o for c, o in self._pins.items() if c is not choice}
        errors = {o: self._error_with(_with(others, {choice: o})) for o in self.rivals(choice)}
        self._restore(current)
        return [option for option, error in errors.items() if error <= self._tolerance]

    def matters(self, choice: Choice) -> bool:
        """Whether the value under test depends on a choice at all."""
        own = self._assignment.taken[choice]
        self._assignment.take(choice, own.scrambled())
        error = self._measure()
        self._assignment.take(choice, own)
        return error > self._tolerance

    def _error_with(self, pins: Pins) -> float:
        self._apply(pins)
        return self._measure()

    def _keep_best(self, proposals: Iterable[Pins], factor: float) -> bool:
        """Short of agreement, a proposal must cut the error by `factor`, and drop no weight."""
        if self.error <= self._tolerance:
            return False
        bar, improved = factor * self.error, False
        for pins in proposals:
            error = self._error_with(pins)
            if error <= self._tolerance or (error < bar and not self._has_dropped_a_weight()):
                bar, self.error, self._pins, improved = error, error, pins, True
                if error <= self._tolerance:
                    break
        return improved

    def _has_dropped_a_weight(self) -> bool:
        now, before = (list(x.values()).count(NOTHING) for x in (self._snapshot(), self._start))
        return now > before

    def _available(self, choice: Choice) -> Iterator[Option]:
        return (o for o in choice.options() if self._assignment.is_free(o.claims, self._open))

    def _combinations(self, pins: Pins) -> Iterator[Pins]:
        """Every way to share out the kernels: q, k and v are right or wrong together."""
        choice = next((c for c in self._active if c.sites and c not in pins), None)
        if choice is None:
            yield pins
            return
        for option in self._available(choice):
            if _is_apart(option, pins.values()):
                yield from self._combinations({**pins, choice: option})

    def _moves(self, choice: Choice) -> Iterator[Pins]:
        pins = self._pins
        self._apply(pins)
        own = self._assignment.taken[choice]
        for option in list(itertools.islice(self._available(choice), _MOST_MOVES)):
            if option is not own:
                yield _with(pins, {choice: option})

    def _reorderings(self) -> Iterator[Pins]:
        pins = self._pins
        for choice in (choice for choice in self._active if choice.sites):
            self._apply(pins)
            for option in kernels.reorderings(self._assignment.taken[choice]):
                yield _with(pins, {choice: option})

    def _apply(self, pins: Pins) -> None:
        """Take the pinned options. Other kernels stay if they can; the rest follow from them."""
        kept = {c: self._start[c] for c in self._open if c.sites or c not in self._active}
        fixed = _with(kept, pins)
        taken = list(fixed.values())
        for choice in self._open:
            if choice not in fixed:
                fitting = (o for o in self._available(choice) if _is_apart(o, taken))
                taken.append(fixed.setdefault(choice, next(fitting, NOTHING)))
            self._assignment.take(choice, fixed[choice])

    def _snapshot(self) -> Pins:
        return {choice: self._assignment.taken[choice] for choice in self._open}

    def _restore(self, snapshot: Pins) -> None:
        for choice, option in snapshot.items():
            self._assignment.take(choice, option)


def _is_apart(option: Option, others: Iterable[Option]) -> bool:
    return not any(option.conflicts_with(other) for other in others)


def _with(pins: Pins, new: Pins) -> Pins:
    """Add pins, and drop those that want the same torch weights."""
    return {c: o for c, o in pins.items() if c not in new and _is_apart(o, new.values())} | new
