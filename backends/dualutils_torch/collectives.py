"""Differentiable collectives inside a step.

Each backward pass sums the replicas' gradients, as JAX's `psum` does under `pmap`. DDP's mean of
the parameters' gradients then gives what one device would compute.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dualutils_torch import versions
from dualutils_torch.arrays import can_branch_on

# Up to this size, a collective costs its latency and not its bytes.
_SMALL_BYTES = 4096
_DIGEST_BYTES = 8


def find_replicas(across: Any, arrays: Sequence[Tensor]) -> Any:
    named = isinstance(across, str) or (
        isinstance(across, tuple) and all(isinstance(name, str) for name in across)
    )
    running = dist.is_available() and dist.is_initialized()
    if not named and not (running and isinstance(across, dist.ProcessGroup)):
        raise TypeError(f"across must be a string or a torch process group, got {across!r}")
    if not running:
        return None
    group = dist.group.WORLD if named else across
    return group if dist.get_world_size(group) > 1 else None


def count_replicas(replicas: Any) -> int:
    return dist.get_world_size(replicas)


def _sum(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _stack(x: Tensor, group: Any) -> Tensor:
    size = dist.get_world_size(group)
    joined = x.new_empty(size * x.shape[0])
    versions.all_gather_single(joined, x.contiguous(), group)
    return joined.view(size, x.shape[0])


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _sum(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, ctx.group), None


class _Stacked(torch.autograd.Function):
    """Ties `stacked`, which holds every replica's `x`, to this replica's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stacked: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return stacked.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum(gradient, ctx.group)[dist.get_rank(ctx.group)], None, None


def all_sum(arrays: Sequence[Tensor], replicas: Any) -> list[Tensor]:
    checked, mixed = _can_check(arrays), any(x.dtype != arrays[0].dtype for x in arrays)
    if (checked or mixed) and _is_small(arrays):
        # One gather carries every dtype, and the check too.
        return [x.sum(0, dtype=x.dtype) for x in all_stack(arrays, replicas)]
    if checked:
        _stack_checked(None, arrays, replicas)
    totals = [_AllSum.apply(flat, replicas) for flat in _join_by_dtype(arrays)]  # type: ignore[no-untyped-call]
    return _split_by_dtype(totals, arrays)


def all_stack(arrays: Sequence[Tensor], replicas: Any) -> list[Tensor]:
    if not arrays:
        return []
    flats, checked = _join_by_dtype(arrays), _can_check(arrays)
    if checked and _is_small(arrays):
        stacks = _from_bytes(_stack_checked(_to_bytes(flats), arrays, replicas), flats)
    else:
        if checked:
            _stack_checked(None, arrays, replicas)
        if len(flats) == 1:
            stacks = [_stack(flats[0].detach(), replicas)]
        else:
            stacks = _from_bytes(_stack(_to_bytes(flats), replicas), flats)
    stacks = [
        _Stacked.apply(flat, stacked, replicas) if flat.requires_grad else stacked  # type: ignore[no-untyped-call]
        for flat, stacked in zip(flats, stacks, strict=True)
    ]
    return _split_by_dtype(stacks, arrays)


def _can_check(arrays: Sequence[Tensor]) -> bool:
    # On a GPU, looking at the other ranks' shapes would stall the step.
    return len(arrays) > 0 and arrays[0].is_cpu and can_branch_on(arrays[0].detach())


def _is_small(arrays: Sequence[Tensor]) -> bool:
    return sum([x.numel() * x.element_size() for x in arrays]) <= _SMALL_BYTES


def _stack_checked(data: Tensor | None, arrays: Sequence[Tensor], group: Any) -> Tensor:
    """Gather a few bytes, if any, and raise on every rank if the ranks' `arrays` differ in layout.

    The message has a fixed size, because gloo aborts on uneven ones.
    """
    layout = ", ".join(f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}" for x in arrays)
    message = bytearray(_DIGEST_BYTES + _SMALL_BYTES)
    message[:_DIGEST_BYTES] = hashlib.blake2b(layout.encode(), digest_size=_DIGEST_BYTES).digest()
    sent = torch.frombuffer(message, dtype=torch.uint8)
    if data is not None:
        sent[_DIGEST_BYTES : _DIGEST_BYTES + len(data)] = data
    rows = _stack(sent, group)
    digests = [row.tobytes() for row in rows.numpy()[:, :_DIGEST_BYTES]]
    if len(set(digests)) > 1:
        layouts = [""] * len(digests)
        dist.all_gather_object(layouts, layout, group)
        other = next(rank for rank, found in enumerate(layouts) if found != layouts[0])
        raise ValueError(
            f"across needs equal shapes on every rank, and equal dtypes, got {layouts[0]} on rank "
            f"0 but {layouts[other]} on rank {other}. Pad the batch and pass mask=, or outside a "
            "step use dualutils.distributed.gather"
        )
    return rows[:, _DIGEST_BYTES:]


def _to_bytes(flats: Sequence[Tensor]) -> Tensor:
    # Booleans are cast, as compiled kernels need not hold them as bytes.
    parts = [x.byte() if x.dtype == torch.bool else x.detach().view(torch.uint8) for x in flats]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _from_bytes(rows: Tensor, flats: Sequence[Tensor]) -> list[Tensor]:
    stacks, start = [], 0
    for flat in flats:
        stop = start + flat.numel() * flat.element_size()
        # The copy aligns the bytes for their dtype.
        part = rows[:, start:stop].clone(memory_format=torch.contiguous_format)
        values = part.bool() if flat.dtype == torch.bool else part.reshape(-1).view(flat.dtype)
        stacks.append(values.view(rows.shape[0], flat.numel()))
        start = stop
    return stacks


def _members_by_dtype(arrays: Sequence[Tensor]) -> list[list[int]]:
    dtypes = dict.fromkeys([x.dtype for x in arrays])
    return [[i for i, x in enumerate(arrays) if x.dtype == dtype] for dtype in dtypes]


def _join_by_dtype(arrays: Sequence[Tensor]) -> list[Tensor]:
    """For each dtype, its arrays end to end."""
    return [
        torch.cat([arrays[i].reshape(-1) for i in members]) for members in _members_by_dtype(arrays)
    ]


def _split_by_dtype(flats: Sequence[Tensor], arrays: Sequence[Tensor]) -> list[Tensor]:
    """Undo `_join_by_dtype` along the last axis."""
    results = list(arrays)
    for flat, members in zip(flats, _members_by_dtype(arrays), strict=True):
        start = 0
        for i in members:
            stop = start + arrays[i].numel()
            part = flat[..., start:stop].reshape((*flat.shape[:-1], *arrays[i].shape))
            results[i] = part.clone() if len(members) > 1 else part
            start = stop
    return results
