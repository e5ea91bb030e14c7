"""One pass over the logits, for the loss and for everything that is measured beside it."""

from dualutils._core.logits.head import Linear
from dualutils._core.logits.summary import Summary
from dualutils.logits._calls import cross_entropy, summarize, uses_kernel

__all__ = ["Linear", "Summary", "cross_entropy", "summarize", "uses_kernel"]
