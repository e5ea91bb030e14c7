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
    both = np.stack([x.reshape(-1, *x.shape[-2:]) for x in (torch, flax)]).astype(np.float64)
    # The logarithms of the weights are the logits, up to a constant in each row.
    seen = (both > 1e-30).all(axis=(0, 1))
    logits, count = np.log(np.where(seen, both, 1)), seen.sum(-1, keepdims=True).clip(1)
    theirs, ours = (logits - logits.sum(-1, keepdims=True) / count)[..., seen]
    # The two may hold their heads in different orders.
    theirs = theirs[(ours @ theirs.T / np.linalg.norm(theirs, axis=1).clip(1e-30)).argmax(1)]
    ratio = float((ours * theirs).sum() / max(np.square(theirs).sum(), 1e-30))
    return ratio if ratio > 0 and relative_error(ours, ratio * theirs) < 1e-2 else None
