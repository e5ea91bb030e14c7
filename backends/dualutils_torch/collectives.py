"""Differentiable collectives inside a step.

Each backward pass sums the replicas' gradients, as JAX's `psum` does under `pmap`. DDP's mean of
the parameters' gradients then gives what one device would compute.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dualutils_torch.arrays import can_branch_on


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
    dist.all_gather_single(joined, x.contiguous(), group=group)
    return joined.view(size, x.shape[0])


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _sum(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, ctx.group), None


class _AllStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _stack(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, ctx.group)[dist.get_rank(ctx.group)], None


def all_sum(arrays: Sequence[Tensor], replicas: Any) -> list[Tensor]:
    return _by_dtype(arrays, lambda flat: _AllSum.apply(flat, replicas))  # type: ignore[no-untyped-call]


def all_stack(arrays: Sequence[Tensor], replicas: Any) -> list[Tensor]:
    if arrays and can_branch_on(arrays[0].detach()):
        _require_even(arrays, replicas)
    return _by_dtype(arrays, lambda flat: _AllStack.apply(flat, replicas))  # type: ignore[no-untyped-call]


def _require_even(arrays: Sequence[Tensor], group: Any) -> None:
    # gloo aborts on uneven sizes. On a GPU, looking first would stall the step.
    sizes = _stack(torch.tensor([sum(x.numel() for x in arrays)], device="cpu"), group)[:, 0]
    if (sizes != sizes[0]).any():
        raise ValueError(
            f"across needs equal shapes on every rank, got {sizes.tolist()} elements. Pad the "
            "batch and pass mask=, or outside a step use dualutils.distributed.gather"
        )


def _by_dtype(arrays: Sequence[Tensor], collective: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Run one collective for each dtype, on that dtype's arrays joined end to end."""
    results = list(arrays)
    for dtype in dict.fromkeys([x.dtype for x in arrays]):
        members = [i for i, x in enumerate(arrays) if x.dtype == dtype]
        flat = collective(torch.cat([arrays[i].reshape(-1) for i in members]))
        start = 0
        for i in members:
            stop = start + arrays[i].numel()
            part = flat[..., start:stop].reshape((*flat.shape[:-1], *arrays[i].shape))
            results[i] = part.clone() if len(members) > 1 else part
            start = stop
    return results
