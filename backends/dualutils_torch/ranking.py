"""Ordering the entries of a row; `dualutils._core.protocol.ranking` has the hooks."""

import math

import torch
from torch import Tensor

from dualutils_torch.arrays import can_branch_on
from dualutils_torch.versions import can_view_bits

__all__ = ["top_indices"]


def top_indices(x: Tensor, k: int) -> Tensor:
    x = x.detach()
    if k >= x.shape[-1]:
        return _sorted_indices(x)
    if k > 0 and can_branch_on(x):
        return _top_on_host(x, k)
    if k == 1 and x.is_cuda and x.is_floating_point() and x.itemsize <= 4:
        # -inf becomes the lowest float64, so NaN can go below it. argmax takes the first of equals.
        return x.double().nan_to_num(nan=-math.inf).argmax(-1, keepdim=True)
    if not can_view_bits():
        return _sorted_indices(x)[..., :k].clone()
    keys = _integer_keys(x)
    if x.itemsize <= 4:
        return _top_of_small_keys(keys, k)
    # 64 bits leave no room for the index, so find the k members first, and then their order.
    last = keys.topk(k).values[..., -1:] if k else keys[..., :1]
    members = _top_of_small_keys((keys > last).int() + (keys >= last), k)
    return members.gather(
        -1, keys.gather(-1, members).argsort(dim=-1, descending=True, stable=True)
    )


def _top_on_host(x: Tensor, k: int) -> Tensor:
    if x.is_floating_point() and k == 1:
        values, indices = x.max(-1, keepdim=True)
        if not math.isnan(values.sum()):  # The usual case, in the fewest operations.
            return indices
        unsettled = values.isnan()[..., 0]
    elif x.is_floating_point() and 4 * k < x.shape[-1]:
        # torch.topk is right wherever the leaders are distinct numbers; sort only the other rows.
        values, indices = torch.topk(x, k + 1)
        indices = indices[..., :k].contiguous()
        unsettled = ~(values[..., :-1] > values[..., 1:]).all(-1)
    else:
        return _sorted_indices(x)[..., :k].clone()
    if unsettled.any():
        indices[unsettled] = _sorted_indices(x[unsettled])[..., :k]
    return indices


def _sorted_indices(x: Tensor) -> Tensor:
    if x.is_floating_point():
        # An ascending sort puts NaN last. CUDA's radix sort needs one NaN and one zero for that.
        reversed_order = (0.0 - x).nan_to_num(nan=math.nan, posinf=math.inf, neginf=-math.inf)
    else:
        reversed_order = ~x.long()
    return torch.argsort(reversed_order, dim=-1, stable=True)


def _integer_keys(x: Tensor) -> Tensor:
    """Integers in the order of `x`, with one zero, and one NaN below all else."""
    if not x.is_floating_point():
        return x.long()
    bits = x.view(torch.int64) if x.itemsize == 8 else x.float().view(torch.int32)
    limits = torch.iinfo(bits.dtype)
    return ((bits & limits.max) * bits.sign()).masked_fill(x.isnan(), limits.min)


def _top_of_small_keys(keys: Tensor, k: int) -> Tensor:
    """With the index packed below a key of 32 bits, torch.topk meets no ties."""
    size = keys.shape[-1]
    falling = torch.arange(0, -size, -1, device=keys.device)
    return torch.add(falling, keys, alpha=size).topk(k).indices
