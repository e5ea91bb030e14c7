"""Ordering the entries of a row; `dualutils._core.protocol.ranking` has the hooks."""

import torch
from torch import Tensor

from dualutils_torch.arrays import can_branch_on

__all__ = ["count_ahead", "top_indices"]


_EXACT_IN_FLOAT32 = 2**24


def top_indices(x: Tensor, k: int) -> Tensor:
    x = x.detach()
    if not (can_branch_on(x) and x.is_floating_point() and 0 < 4 * k < x.shape[-1]):
        return _sorted_indices(x, k)
    # torch.topk is right wherever the leaders are distinct numbers; sort only the other rows.
    values, indices = torch.topk(x, k + 1)
    indices = indices[..., :k].contiguous()
    unsettled = ~(values[..., :-1] > values[..., 1:]).all(-1)
    if unsettled.any():
        indices[unsettled] = _sorted_indices(x[unsettled], k)
    return indices


def _sorted_indices(x: Tensor, k: int) -> Tensor:
    if x.is_floating_point():
        # An ascending sort puts NaN last. CUDA's radix sort needs one NaN and one zero for that.
        reversed_order = torch.where(x.isnan(), torch.nan, 0.0 - x)
    else:
        reversed_order = ~x.long()
    return torch.argsort(reversed_order, dim=-1, stable=True)[..., :k]


def count_ahead(x: Tensor, index: Tensor, value: Tensor) -> Tensor:
    if not (can_branch_on(x) and x.is_floating_point() and x.shape[-1] < _EXACT_IN_FLOAT32):
        return _count_with_ties(x, index, value)
    # On the CPU, comparing into floats and summing those is several times faster than booleans.
    if x.itemsize < 4:
        x, value = x.float(), value.float()
    flags = torch.empty_like(x)
    ahead = torch.gt(x, value, out=flags).sum(-1).long()
    tied = torch.eq(x, value, out=flags).sum(-1) > 1
    if tied.any():
        ahead[tied] = _count_with_ties(x[tied], index[tied], value[tied])
    return ahead


def _count_with_ties(x: Tensor, index: Tensor, value: Tensor) -> Tensor:
    earlier = torch.arange(x.shape[-1], device=x.device) < index
    return ((x > value) | ((x == value) & earlier)).sum(-1)
