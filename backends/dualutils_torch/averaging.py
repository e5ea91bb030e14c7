"""Moving a whole model's averages at once; `dualutils._core.protocol.averaging` has the hooks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dualutils_torch.arrays import adopt

__all__ = ["blend", "counter", "read_counter"]

_WIDENED_AT_ONCE = 2**26  # 256 MB, which takes far longer to move than to launch.
_LERPS = "_dualutils_lerps"  # Noted on an average: whether `lerp` suits it.


def counter(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = adopt("step", value)
    counted: Tensor = value.to("cpu", torch.int32)
    return counted


def read_counter(counter: Tensor, like: Tensor | None) -> int | None:
    if torch.compiler.is_compiling():
        return None
    if like is not None and like.is_cuda and _is_capturing():
        raise RuntimeError(
            "this average changes with the step, which a CUDA graph would freeze; update it "
            "outside the captured region, or use one constant decay, such as EMA(0.9999)"
        )
    return int(counter)


def _is_capturing() -> bool:
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # A build without CUDA.
        return False


@torch.no_grad()
def blend(
    averages: Sequence[Tensor], targets: Sequence[Tensor], weight: Any, due: Any, donate: bool
) -> list[Tensor]:
    results = list(averages) if donate else [average.clone() for average in averages]
    if torch.compiler.is_compiling():
        for average, target in zip(results, targets, strict=True):
            moved = target.to(average.device, average.dtype)
            if _is_averaged(average):
                moved = _lerp(average, moved, weight)
            average.copy_(moved if due is True else torch.where(due, moved, average))
        return results
    if not donate:
        for result, average, target in zip(results, averages, targets, strict=True):
            setattr(result, _LERPS, _lerps(average, target))
    if due:
        for group in group_pairs(results, targets):
            blend_group(*group, float(weight))
    return results


def _lerp(average: Tensor, target: Tensor, weight: float | Tensor) -> Tensor:
    if not isinstance(weight, Tensor) and weight == 1:
        return target
    if isinstance(weight, Tensor):
        weight = weight.to(average.dtype)
    moved = average + weight * (target - average)
    if average.is_sparse:
        return moved.coalesce()
    moved = torch.where(average.isinf(), average, moved)
    return torch.where(weight == 1, target, moved) if isinstance(weight, Tensor) else moved


def _lerps(average: Tensor, target: Tensor) -> bool:
    """torch's `lerp` refuses sparse tensors, and makes NaN of a mask's -inf. This looks once."""
    known: bool | None = getattr(average, _LERPS, None)
    if known is None:
        if torch._C._are_functorch_transforms_active() or (average.is_cuda and _is_capturing()):
            return False
        shards = [x.to_local() if hasattr(x, "to_local") else x for x in (average, target)]
        known = all(
            x.is_meta or (x.layout == torch.strided and not x.isinf().any()) for x in shards
        )
        setattr(average, _LERPS, known)
    return known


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
        group = groups.setdefault((*key, _lerps(average, target)), ([], []))
        group[0].append(average)
        group[1].append(target)
    return list(groups.values())


def blend_group(averages: list[Tensor], targets: list[Tensor], weight: float) -> None:
    """Update one list from `group_pairs` in place, under `no_grad`. A weight of 1 copies."""
    first = averages[0]
    is_copy = weight == 1 or not _is_averaged(first)
    if is_copy and hasattr(first, "device_mesh"):  # DTensor has no multi-tensor copy.
        for average, target in zip(averages, targets, strict=True):
            average.copy_(target)
    elif is_copy:
        torch._foreach_copy_(averages, targets)
    elif not getattr(first, _LERPS, False):
        for average, target in zip(averages, targets, strict=True):
            average.copy_(_lerp(average, target.to(first.device, first.dtype), weight))
    elif (first.dtype, first.device) == (targets[0].dtype, targets[0].device):
        torch._foreach_lerp_(averages, targets, weight)
    elif first.device == targets[0].device and not first.is_cpu:
        # A multi-tensor kernel takes one dtype. Only the copy converts, so it goes first.
        for ours, theirs in _stretches(averages, targets):
            widened = [torch.empty_like(average) for average in ours]
            torch._foreach_copy_(widened, theirs)
            torch._foreach_lerp_(ours, widened, weight)
            del widened
    else:
        # One at a time, so that there is never a second, converted copy of the model.
        for average, target in zip(averages, targets, strict=True):
            average.lerp_(target.to(first.device, first.dtype), weight)


def _stretches(
    averages: list[Tensor], targets: list[Tensor]
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """This process's shards, in lists of at most `_WIDENED_AT_ONCE` numbers or of one tensor."""
    ours: list[Tensor] = []
    theirs: list[Tensor] = []
    size = 0
    for pair in zip(averages, targets, strict=True):
        average, target = [x.to_local() if hasattr(x, "to_local") else x for x in pair]
        if ours and size + average.numel() > _WIDENED_AT_ONCE:
            yield ours, theirs
            ours, theirs, size = [], [], 0
        ours.append(average)
        theirs.append(target)
        size += average.numel()
    yield ours, theirs
