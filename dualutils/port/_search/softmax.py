"""Attention weights, which show whether queries and keys are paired rightly despite a fault."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dualutils.port._search.alignment import relative_error
from dualutils.port._tracing.graph import Node
from dualutils.port._views import Values


def find(nodes: Iterable[Node], value: Callable[[Node], Any]) -> Node | None:
    """The first of the nodes that holds a softmax, however it is spelled."""
    for node in nodes:
        is_normalised = node.op == "div" or "softmax" in node.op
        if is_normalised and node.is_activation and len(node.shape) > 1:
            x = value(node)
            if (x >= 0).all() and np.allclose(x.sum(-1), 1, 0, 1e-4):
                return node
    return None


def logit_ratio(torch: Values, flax: Values) -> float | None:
    """Flax's logits over torch's, if that is one number wherever neither side masks them."""
    torch, flax = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (torch, flax))
    # The logarithms of the weights are the logits, up to a constant in each row.
    seen = (torch > 1e-30) & (flax > 1e-30)
    theirs, ours = (np.log(np.where(seen, x, 1)) for x in (torch, flax))
    count = np.maximum(seen.sum(-1, keepdims=True), 1)
    theirs, ours = (seen * (x - x.sum(-1, keepdims=True) / count) for x in (theirs, ours))
    ratio = float((ours * theirs).sum() / max(np.square(theirs).sum(), 1e-30))
    return ratio if ratio > 0 and relative_error(ours, ratio * theirs) < 1e-2 else None
