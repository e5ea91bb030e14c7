"""Per-sample tables; `dualutils._core.protocol.tables` has the hooks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualutils_torch.arrays import can_branch_on
from dualutils_torch.logits import uses_kernel
from dualutils_torch.rows import add_rows
from dualutils_torch.versions import write_back

__all__ = ["descend_rows", "host_views", "max_rows", "outlive", "review_epoch"]

_NUMPY_DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool, torch.float64)


def host_views(values: list[Any]) -> list[Any] | None:
    for x in values:
        if isinstance(x, Tensor) and not (can_branch_on(x) and x.dtype in _NUMPY_DTYPES):
            return None
    return [x.numpy(force=True) if isinstance(x, Tensor) else x for x in values]


def outlive(rows: Tensor) -> Tensor:
    # The compiler would read the table again in the backward pass, but cannot repeat this operator.
    return torch.ops.dualutils.outlive(rows) if torch.compiler.is_compiling() else _once(rows)


def _once(rows: Tensor) -> Tensor:
    if torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "activation checkpointing is repeating a step that changed the curriculum's state in "
            "place. Call the loss outside the checkpoint, or use CurriculumLoss uncompiled"
        )
    return rows


torch.library.define("dualutils::outlive", "(Tensor rows) -> Tensor")
torch.library.impl("dualutils::outlive", "default", lambda rows: _once(rows).clone())
torch.library.register_fake("dualutils::outlive", lambda rows: torch.empty_like(rows))


def review_epoch(tables: Sequence[Tensor], numbers: Sequence[float]) -> bool:
    # A compiler fuses the reference by itself.
    if torch.compiler.is_compiling() or not uses_kernel(tables[0]):
        return False
    if not all(x.is_contiguous() and x.dtype == torch.float32 for x in tables):
        return False
    torch.ops.dualutils.review_epoch(*tables, [float(x) for x in numbers])
    return True


def max_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return table.scatter_reduce_(0, ids.unsqueeze(1).expand_as(rows), rows, "amax")


def descend_rows(
    tables: tuple[Tensor, Tensor],
    ids: Tensor,
    current: Tensor,
    gradient: Tensor,
    lr: Any,
    momentum: float,
    bounds: tuple[float, float] | None,
) -> tuple[Tensor, Tensor]:
    values, velocity = tables
    gradient = gradient.to(velocity.dtype)
    finite = gradient.nan_to_num(0.0, 0.0, 0.0)
    old = velocity.index_select(0, ids)
    # No kernel skips rows, so each row asks whether any row with its id moves: 1 or 0.
    if torch._C._are_functorch_transforms_active():
        # vmap cannot write batched rows into tables that are not batched, so these make new ones.
        moves = (gradient == finite).to(velocity.dtype)
        velocity = velocity.scatter_reduce(0, ids, moves, "amax", include_self=False)
        values = values + 0 * moves[0]
    else:
        velocity.scatter_reduce_(0, ids, gradient.eq_(finite), "amax", include_self=False)
    moves = velocity.index_select(0, ids)
    write_back(velocity, ids, torch.addcmul(old, old, moves, value=momentum - 1))
    step = add_rows(velocity, ids, finite).index_select(0, ids)
    if isinstance(lr, Tensor) or torch.compiler.is_compiling():
        new = current - lr * step  # As `alpha`, each new rate would be compiled anew.
    else:
        new = torch.sub(current, step, alpha=lr)
    new = new if bounds is None else new.clamp(*bounds)
    new = current.lerp(new, moves.to(current.dtype))
    return write_back(values, ids, new.to(values.dtype)), velocity
