"""What a comparison found."""

import math
import textwrap
from dataclasses import astuple, dataclass, field, replace

from dualutils._core.terminal import format_table
from dualutils.port._recipes import WeightMap

_WIDTH = 100
_GLUE = "\N{NO-BREAK SPACE}"  # Keeps a name and its shape on one line.


@dataclass(frozen=True)
class Finding:
    """One difference between the two sides.

    Attributes:
        torch_layer: The torch module. For a difference between two layers it is the later one,
            and after the last layer it is `"output"`.
        flax_layer: The Flax module, likewise, with "/" between the parts of its path.
        error: The relative size of the difference, or NaN where it has none.
        cause: A sentence with the fix, or else with what is known.
    """

    torch_layer: str
    flax_layer: str
    error: float
    cause: str

    def __str__(self) -> str:
        return f"{self.torch_layer} / {self.flax_layer}: {self.cause}"


@dataclass(frozen=True)
class Report:
    """The result of `match` or `Link.check_optimizer`. It is true if `ok`, and prints as a table.

    Attributes:
        error: The norm of the difference between the outputs over the norm of torch's, with the
            real weights. NaN if weights are unmatched. For optimisers, the same of the steps.
        findings: The differences: explained ones first, and then in order of execution.
        unmatched_torch: The names of torch weights without a partner.
        unmatched_flax: The names of Flax weights without a partner.
        hints: For what is unmatched, the arguments to `match` that would settle it.
        notes: What holds of even a faithful port, and so does not count against `ok`.
        shapes: The shapes of the unmatched weights by name, under "torch" and "Flax".
    """

    error: float
    findings: list[Finding] = field(default_factory=list)
    unmatched_torch: list[str] = field(default_factory=list)
    unmatched_flax: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shapes: dict[str, dict[str, tuple[int, ...]]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every weight has a partner, and no difference was found."""
        return not (self.findings or self.unmatched_torch or self.unmatched_flax)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        error = (
            "" if math.isnan(self.error) else f" Relative error on the example: {self.error:.1e}."
        )
        verdict = "torch and Flax agree." if self.ok else "torch and Flax differ."
        parts = [verdict + error]
        if self.findings:
            rows = [
                [theirs, ours, "" if math.isnan(size) else f"{size:.1e}", cause]
                for theirs, ours, size, cause in map(astuple, self.findings)
            ]
            parts.append(format_table(["torch", "Flax", "error", "cause"], rows))
        unmatched = {"torch": self.unmatched_torch, "Flax": self.unmatched_flax}
        lines = [
            f"Unmatched in {side}: {', '.join(self._with_shape(side, name) for name in names)}"
            for side, names in unmatched.items()
            if names
        ]
        lines += [f"Hint: {hint}" for hint in self.hints] + [f"Note: {note}" for note in self.notes]
        wrapped = [
            textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_long_words=False)
            for line in lines
        ]
        return "\n\n".join(filter(None, [*parts, "\n".join(wrapped).replace(_GLUE, " ")]))

    def _with_shape(self, side: str, name: str) -> str:
        shape = self.shapes.get(side, {}).get(name)
        return name if shape is None else f"{name} {shape}".replace(" ", _GLUE)


def with_shapes(report: Report, weights: WeightMap) -> Report:
    sides = {
        "torch": {name: tuple(weights.torch_shapes[name]) for name in report.unmatched_torch},
        "Flax": {name: tuple(weights.flax_shapes[name]) for name in report.unmatched_flax},
    }
    return replace(report, shapes={side: shapes for side, shapes in sides.items() if shapes})
