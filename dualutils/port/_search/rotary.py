"""Rotary embeddings, which pair a head's two halves in some models and neighbours in others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dualutils.port._search.assignment import Assignment, Choice, Option
from dualutils.port._tracing.graph import Node
from dualutils.port._views import Indices, Values


def rotations(nodes: Iterable[Node], value: Callable[[Node], Any]) -> Iterator[tuple[Node, Values]]:
    """Each activation that is multiplied by a table of sines, and the sines at position 1."""
    products = (node.inputs[::way] for node in nodes if node.op == "mul" for way in (1, -1))
    tables = [(x, value(t)) for x, t in products if x.sources and _is_table(t)]
    for x, table in tables:
        sines = table.imag if np.iscomplexobj(table) else table
        for axis in (axis for axis, size in enumerate(np.shape(sines)[:-1]) if size > 1):
            row = np.abs(sines.take(1, axis).reshape(-1, sines.shape[-1])[0] * 1.0)
            if not sines.take(0, axis).any() and row.all() and np.ptp(row) > 0:
                # YaRN also stretches the tables, which the cosines show at position 0.
                firsts = (t.take(0, axis) for _, t in tables if np.shape(t) == table.shape)
                yield x, row / (max(float(np.abs(first).max()) for first in firsts) or 1)


def _is_table(node: Node) -> bool:
    """Whether no layer feeds this, except through a sine.

    Older transformers make the angles by a matrix product with a buffer, which looks like a layer.
    """
    while node.sources and node.op not in ("sin", "cos", "polar"):
        if not (earlier := [x for x in node.inputs if x.sources == node.sources]):
            return False
        node = earlier[0]
    return node.view is None


def turnings(
    region: Sequence[Node], choices: Sequence[Choice], assignment: Assignment
) -> Iterator[dict[Choice, Indices | None]]:
    """Orders of the kernels' outputs that trade halves for neighbours in all that is rotated."""
    value, kernels = assignment.replay.value, [choice for choice in choices if choice.in_order]
    plain: dict[Choice, Indices | None] = dict.fromkeys(kernels)
    if any(assignment.taken[choice].column_order is not None for choice in kernels):
        yield plain  # An earlier block's order may not fit here.
    if not (found := list(rotations(region, value))):
        return
    size = 2 * len(np.unique(found[0][1]))

    def is_rotated(choice: Choice, column: int) -> bool:
        """Whether a NaN in this column of the kernel reaches a rotation."""
        own = assignment.taken[choice]
        pair = choice.targets[0].take(-1, [column]), own.pairs[0][1].take(-1, [0])
        assignment.take(choice, Option([pair], own.claims, shift=np.nan))
        is_reached = any(np.isnan(value(x)).any() for x, _ in found)
        assignment.take(choice, own)
        return is_reached

    heads = {
        c: np.array([[is_rotated(c, start)] for start in range(0, c.targets[0].shape[-1], size)])
        for c in kernels
        if assignment.taken[c].pairs and c.targets[0].shape[-1] % size == 0
    }
    halves = np.arange(size).reshape(-1, 2).T.ravel()
    for order in (halves, np.argsort(halves)):
        yield plain | {
            choice: (np.where(turns, order, range(size)) + size * np.c_[: len(turns)]).ravel()
            for choice, turns in heads.items()
            if turns.any()
        }
