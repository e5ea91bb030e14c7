"""What a comparison found."""

import math
import textwrap
from dataclasses import dataclass, field

from dualutils._core.terminal import format_table

_WIDTH = 100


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
    """The result of `match` or `Link.check_optimizer`. Print it.

    Attributes:
        error: The norm of the difference between the outputs over the norm of torch's, with the
            real weights. NaN if weights are unmatched. For optimisers, the same of the steps.
        findings: The differences: explained ones first, and then in order of execution.
        unmatched_torch: The names of torch weights without a partner.
        unmatched_flax: The names of Flax weights without a partner.
        hints: For what is unmatched, the arguments to `match` that would settle it.
        notes: What holds of even a faithful port, and so does not count against `ok`.
    """

    error: float
    findings: list[Finding] = field(default_factory=list)
    unmatched_torch: list[str] = field(default_factory=list)
    unmatched_flax: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether every weight has a partner, and no difference was found."""
        return not (self.findings or self.unmatched_torch or self.unmatched_flax)

    def __str__(self) -> str:
        error = "" if math.isnan(self.error) else f" Relative error: {self.error:.1e}."
        verdict = "torch and Flax agree." if self.ok else "torch and Flax differ."
        parts = [verdict + error]
        if self.findings:
            rows = [
                [
                    f.torch_layer,
                    f.flax_layer,
                    "" if math.isnan(f.error) else f"{f.error:.1e}",
                    f.cause,
                ]
                for f in self.findings
            ]
            parts.append(format_table(["torch", "Flax", "error", "cause"], rows))
        unmatched = {"torch": self.unmatched_torch, "Flax": self.unmatched_flax}
        lines = [f"Unmatched in {side}: {', '.join(x)}" for side, x in unmatched.items() if x]
        lines += [f"Hint: {hint}" for hint in self.hints] + [f"Note: {note}" for note in self.notes]
        wrapped = [
            textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_long_words=False)
            for line in lines
        ]
        return "\n\n".join(filter(None, [*parts, "\n".join(wrapped)]))
