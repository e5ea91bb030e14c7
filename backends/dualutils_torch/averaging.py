"""Moving a whole model's averages at once; `dualutils._core.protocol.averaging` has the hooks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualutils_torch.arrays import adopt

__all__ = ["blend", "counter"]


def counter(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = adopt("step", value)
    counted: Tensor = value.to("cpu", torch.int32)
    return counted


@torch.no_grad()
def blend(
    averages: Sequence[Tensor], targets: Sequence[Tensor], weight: Any, due: Any, donate: bool
) -> list[Tensor]:
    results = list(averages) if donate else [average.clone() for average in averages]
    if torch.compiler.is_compiling():
        for average, target in zip(results, targets, strict=True):
            moved = target.to(average.device, average.dtype)
            if weight is not None and _is_averaged(average):
                moved = average + weight * (moved - average)
            average.copy_(moved if due is None else torch.where(due, moved, average))
    elif due is None or due:
        for group in group_pairs(results, targets):
            blend_group(*group, None if weight is None else float(weight))
    return results


def _is_averaged(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def group_pairs(
    averages: Sequence[Tensor], targets: Sequence[Tensor]
) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Split pairs into lists that one multi-tensor kernel accepts."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for average, target in zip(averages, targets, strict=True):
        sharded = getattr(average, "device_mesh", None)
        key = (sharded, average.device, average.dtype, target.device, target.dtype)
        group = groups.setdefault(key, ([], []))
        group[0].append(average)
        group[1].append(target)
    return list(groups.values())


def blend_group(averages: list[Tensor], targets: list[Tensor], weight: float | None) -> None:
    """Update one list from `group_pairs` in place, under `no_grad`. No weight means copy."""
    first = averages[0]
    if weight is None or not _is_averaged(first):
        torch._foreach_copy_(averages, targets)
    elif (first.dtype, first.device) == (targets[0].dtype, targets[0].device):
        torch._foreach_lerp_(averages, targets, weight)
    else:
        # One at a time, so that there is never a second, converted copy of the model.
        for average, target in zip(averages, targets, strict=True):
            average.lerp_(target.to(first.device, first.dtype), weight)
