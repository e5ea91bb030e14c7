"""Differentiable collectives for use inside a training step."""

from typing import Literal

from dualutils._core import collectives, trees, validation
from dualutils._core.dispatch import dispatch
from dualutils._core.protocol import Backend
from dualutils._core.types import Across, Array, Replicas, Tree


def all_reduce(
    tree: Tree, op: Literal["sum", "mean", "min", "max"] = "sum", *, across: Across
) -> Tree:
    """The elementwise "sum", "mean", "min" or "max" of each array over the replicas.

    If every replica's loss uses the result, averaging the replicas' gradients (DDP, `pmean`) gives
    the gradient of their mean loss.

    Args:
        tree: An array or a tree of them, with the same shapes and dtypes on every replica.
        op: How to combine the replicas' values.
        across: A JAX axis name or a tuple of them, or a torch process group. On torch any string
            means the default group. With None, this replica is the only one.

    Returns:
        A tree of the same shapes. Sums and means of half precision are float32, and sums of
        integers and booleans have the framework's index integer.

    Raises:
        ValueError: On every rank, if CPU tensors differ in shape or dtype between the ranks.

    >>> import numpy as np
    >>> all_reduce({"loss": np.float32(2.0)}, "mean", across="data")["loss"].item()
    2.0
    """
    validation.choice("op", op, ("sum", "mean", "min", "max"))
    backend, arrays, replicas, rebuild = _read(tree, across)
    xp = backend.xp
    if op in ("min", "max"):
        if replicas is not None:
            # Through a gather, since `pmin` and `pmax` have no gradient. Ties share theirs.
            reduce = xp.min if op == "min" else xp.max
            arrays = [reduce(x, axis=0) for x in backend.all_stack(arrays, replicas)]
        return rebuild(arrays)
    exact = [op == "sum" and backend.kind(x) in ("int", "bool") for x in arrays]
    arrays = [
        backend.as_index(x) if is_exact else backend.widen(x)
        for x, is_exact in zip(arrays, exact, strict=True)
    ]
    arrays = collectives.total(backend, arrays, replicas)
    if op == "mean" and replicas is not None:
        arrays = [x / backend.count_replicas(replicas) for x in arrays]
    return rebuild(arrays)


def all_gather(tree: Tree, *, across: Across) -> Tree:
    """Join the replicas' arrays, which have equal shapes, along axis 0. A scalar is one row.

    Gradients flow back to every replica's rows, by the same rule as in `all_reduce`.

    Args:
        tree: An array of shape `(rows, ...)`, or a tree of them, alike on every replica.
        across: The replicas, as for `all_reduce`.

    Returns:
        A tree of arrays of shape `(replicas * rows, ...)`, in replica order.

    Raises:
        ValueError: On every rank, if CPU tensors differ in shape or dtype between the ranks.
    """
    backend, arrays, replicas, rebuild = _read(tree, across)
    rows = [x[None] if x.ndim == 0 else x for x in arrays]
    return rebuild(collectives.join(backend, rows, replicas))


def _read(tree: Tree, across: Across) -> tuple[Backend, list[Array], Replicas, trees.Rebuild]:
    leaves = {trees.describe("tree", path): x for path, x in trees.flatten(tree).items()}
    # By name, since the ranks may have filled a dict in different orders.
    names = sorted(leaves)
    backend, arrays = dispatch(**{name: leaves[name] for name in names})

    def rebuild(results: list[Array]) -> Tree:
        by_name = dict(zip(names, results, strict=True))
        return trees.refill(tree, [by_name[name] for name in leaves])

    return backend, arrays, collectives.find(backend, across, *arrays) if arrays else None, rebuild
