"""A linear layer that stands for its logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dualutils._core import validation
from dualutils._core.backends import framework_of
from dualutils._core.protocol import Backend
from dualutils._core.types import Array


class Linear(NamedTuple):
    """The logits `hidden @ weight.T + bias`, which are then computed a chunk of rows at a time.

    It goes wherever logits go, and gradients reach its three arrays. They must have one dtype,
    unless torch's autocast gives them one.

    Attributes:
        hidden: The `(..., width)` inputs of the layer.
        weight: `(classes, width)`, as in torch and in an embedding. Of a Flax layer, `kernel.T`.
        bias: `(classes,)`, or None. -inf rules a class out.
        softcap: If given, the logits are `softcap * tanh(logits / softcap)`. It is a constant.

    >>> import dualutils as du
    >>> head = Linear([[1.0, 0.0], [0.0, 1.0]], [[2.0, 0.0], [0.0, 3.0], [1.0, 1.0]])
    >>> du.logits.summarize(head, [0, 2]).predicted.tolist()
    [0, 1]
    """

    hidden: Array
    weight: Array
    bias: Array = None
    softcap: float | None = None


def read(backend: Backend, arrays: Sequence[Array], softcap: Array) -> Linear:
    """Check a head, of which the three `arrays` have been dispatched."""
    hidden, weight, bias = arrays
    named = {"hidden": hidden, "weight": weight, **({} if bias is None else {"bias": bias})}
    for name, x in named.items():
        validation.require_kind(backend, name, x, "float")
    classes, width = weight.shape if weight.ndim == 2 else (0, 0)
    problem = ""
    if hidden.ndim == 0 or classes == 0 or hidden.shape[-1] != width:
        problem = "hidden must be (..., width), and weight (classes, width)"
        if hidden.ndim > 0 and hidden.shape[-1] == classes:
            problem += ". This weight looks transposed, so pass weight.T"
    elif bias is not None and tuple(bias.shape) != (classes,):
        problem = "bias must be (classes,), where weight is (classes, width)"
    elif any([backend.product_dtype(x) != backend.product_dtype(hidden) for x in named.values()]):  # noqa: C419
        problem = "They must have one dtype, so cast the others to that of hidden"
    if problem:
        found = ", ".join([f"{name} {tuple(x.shape)} in {x.dtype}" for name, x in named.items()])
        raise ValueError(f"Linear got {found}. {problem}")
    if framework_of(softcap) == "jax" and softcap.ndim == 0:  # A head was an argument of jit.
        softcap = backend.stop_gradient(softcap)
    elif softcap is not None:
        softcap = validation.number("softcap", softcap, 0, above=True)
    hidden, weight, bias = backend.whole_layer(hidden, weight, bias)
    return Linear(hidden, weight, bias, softcap)


def cap(backend: Backend, logits: Array, softcap: Array) -> Array:
    if softcap is None:
        return logits
    xp = backend.xp
    capped = xp.astype(xp.tanh(logits / softcap) * softcap, logits.dtype)
    return xp.where(logits == -math.inf, logits, capped)


def logits_of(backend: Backend, head: Linear) -> Array:
    """All of them at once, for a call that needs more of a row than its summary."""
    logits = head.hidden @ head.weight.T
    if head.bias is not None:
        logits = logits + backend.xp.astype(head.bias, logits.dtype)
    return cap(backend, logits, head.softcap)
