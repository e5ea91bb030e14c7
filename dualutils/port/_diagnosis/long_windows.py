"""Attention windows that are too long to hide any token of the input, so no value shows them.

torch's are read from transformers' configs, and Flax's from how its masks are computed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dualutils.port._report import Finding, Report
from dualutils.port._tracing.graph import Graph, Node
from dualutils.port._views import Values

_COMPARISONS = ("lt", "le", "gt", "ge")


def add_findings(
    report: Report, module: Any, flax: Graph, inputs: Sequence[Values], value: Callable[[Node], Any]
) -> None:
    length = max((x.shape[1] for x in inputs if x.ndim > 1), default=0)
    layers = [x for x in module.modules() if "Attention" in type(x).__name__]
    configs = [x.config for x in layers if hasattr(getattr(x, "config", None), "to_json_string")]
    if not configs or length < 2:
        return
    windows = {pair for config in configs for pair in _windows(config)}
    unseen = sorted({size for size, most in windows if length <= size < most})
    # A mask that is computed from positions holds its window as a number, give or take one.
    constants = [x for x in flax.nodes if x.op == "constant" and x.scalar is not None]
    numbers = {abs(x.value.flat[0]) for x in constants if x.value.dtype.kind == "i"}
    causes = [
        f"torch's attention has a window of {size:,} tokens, and Flax's shows none of that size. "
        "Add it, and build its mask with jax.numpy. If no sequence will be longer, or NumPy "
        "builds the mask, accept this finding."
        for size in unseen
        if not numbers & {size - 1, size, size + 1}
    ]
    if not windows and any(_hides_nothing(x, length, value) for x in flax.nodes):
        causes.append(
            "Flax's attention has a window that is longer than the input, and torch's has none. "
            "Remove it. If no sequence will be longer, accept this finding."
        )
    report.findings.extend(Finding("output", "output", math.nan, cause) for cause in causes)
    if unseen:
        report.notes.append(
            "The input is shorter than attention's window. To compare its exact size and its "
            "layers, shrink it in both models."
        )


def _windows(config: Any) -> Iterator[tuple[int, float]]:
    """Each window that a layer uses, with the longest sequence that the model takes."""
    if set(getattr(config, "layer_types", None) or [None]) != {"full_attention"}:
        for name in ("sliding_window", "attention_chunk_size"):
            if isinstance(size := getattr(config, name, None), int) and size > 0:
                yield size, getattr(config, "max_position_embeddings", math.inf)


def _hides_nothing(node: Node, length: int, value: Callable[[Node], Any]) -> bool:
    """Whether this compares every pair of positions, keeps them all, and joins another mask."""
    is_of_positions = not (node.is_activation or node.uses_weights)
    is_mask = node.op in _COMPARISONS and node.shape[-2:] == (length, length) and is_of_positions
    return is_mask and any(user.op == "and" for user in node.users) and bool(value(node).all())
