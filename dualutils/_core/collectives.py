"""The `across=` argument: sums and gathers over the replicas of a step."""

from collections.abc import Sequence

from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas


def find(backend: Backend, across: Across, *arrays: Array) -> Replicas:
    """Resolve `across` for a call on `arrays`. Pass the result to a formula as a setting."""
    if across is None or across is False:
        return None
    return backend.find_replicas(across, [x for x in arrays if x is not None])


def total(backend: Backend, arrays: Sequence[Array], replicas: Replicas) -> list[Array]:
    """Each array summed over the replicas."""
    return list(arrays) if replicas is None else backend.all_sum(arrays, replicas)


def join(backend: Backend, arrays: Sequence[Array], replicas: Replicas) -> list[Array]:
    """Each array's rows from every replica, in replica order."""
    if replicas is None:
        return list(arrays)
    return [
        backend.xp.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
        for x in backend.all_stack(arrays, replicas)
    ]
