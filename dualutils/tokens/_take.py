"""Gathering each sample's own tokens."""

import math
from typing import cast

from dualutils._core import numerics, validation
from dualutils._core.dispatch import dispatch, formula
from dualutils._core.protocol import Backend
from dualutils._core.types import Array, ArrayT, HostData


def take(tokens: ArrayT | HostData, indices: Array, *, prefix: int = 0) -> ArrayT:
    """Gather each sample's own tokens, differentiably.

    Args:
        tokens: `(B, prefix + N, ...)`.
        indices: `(B, K)`, in [0, N).
        prefix: How many class and register tokens to skip.

    Returns:
        `(B, K, ...)`, in the tokens' dtype.

    Raises:
        IndexError: If an index on the host is out of range. Traced or on an accelerator it gives a
            token of NaN (of 0, for integer tokens).

    >>> take([[99, 10, 11, 12], [99, 20, 21, 22]], [[2, 0], [1, 1]], prefix=1).tolist()
    [[12, 10], [21, 21]]
    """
    backend, (tokens, ids) = dispatch(tokens=tokens, indices=indices)
    validation.require_kind(backend, "tokens", tokens, "float", "int", "bool", "complex")
    validation.require_kind(backend, "indices", ids, "int")
    prefix = validation.integer("prefix", prefix, minimum=0)
    if tokens.ndim < 2:
        raise ValueError(f"tokens must have shape (batch, tokens, ...), got {tuple(tokens.shape)}")
    if ids.ndim != 2 or ids.shape[0] != tokens.shape[0]:
        raise ValueError(
            f"indices must have shape ({tokens.shape[0]}, K), a row for each sample of tokens, "
            f"got {tuple(ids.shape)}"
        )
    if prefix > tokens.shape[1]:
        raise ValueError(f"prefix must be at most the {tokens.shape[1]} tokens, got {prefix}")
    if prefix == tokens.shape[1] and 0 not in ids.shape:
        raise IndexError(f"indices must be empty, as tokens has nothing after prefix={prefix}")
    validation.require_in_range(backend, "indices", indices, tokens.shape[1] - prefix)
    checked = backend.peek(indices) is not None
    return cast(
        ArrayT, _take(backend, tokens, backend.as_index(ids), prefix=prefix, checked=checked)
    )


@formula(per_sample=True)
def _take(backend: Backend, tokens: Array, ids: Array, *, prefix: int, checked: bool) -> Array:
    if checked:  # Marking bad indices would cost eager code a second pass over the result.
        return backend.take_per_sample(tokens, ids + prefix)
    xp = backend.xp
    ids, valid = numerics.safe_ids(ids, tokens.shape[1] - prefix)
    taken = backend.take_per_sample(tokens, ids + prefix)
    blank = math.nan if backend.kind(tokens) in ("float", "complex") else 0
    return xp.where(
        xp.reshape(valid, (*valid.shape, *[1] * (tokens.ndim - 2))),
        taken,
        xp.full((), blank, dtype=tokens.dtype, device=backend.device(tokens)),
    )
