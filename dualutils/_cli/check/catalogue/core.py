"""The cases for conversion and gradient scaling."""

from collections.abc import Iterator

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step
from dualutils._core.types import Array, Tree


def cases(data: Inputs) -> Iterator[Case]:
    def round_trip(x: Array) -> Tree:
        halved = du.asarray(du.to_numpy(x), like=x, dtype="bfloat16")
        return du.convert(du.convert([x, halved], "numpy"), du.get_backend())

    x = data.normal(4, 5)
    yield Case("asarray, convert", round_trip, (data.tied(4, 5),))
    yield Step(
        "scale_gradient",
        du.scale_gradient,
        (x, -0.5),
        grad=True,
        reference=lambda moved, rate: x + rate * (moved - x),
    )
