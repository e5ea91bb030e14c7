"""Reading and writing by index; `dualutils._core.protocol.rows` has the hooks."""

from typing import Any

import torch
from torch import Tensor

__all__ = [
    "add_product",
    "add_rows",
    "constant",
    "find_bins",
    "last_positions",
    "sum_rows",
    "take_along",
    "take_per_sample",
    "take_rows",
]


def take_along(x: Tensor, ids: Tensor) -> Tensor:
    return x.gather(-1, ids)


def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids)


def add_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    # Each is the one that adds repeats in a fixed order on its device, so replicas stay equal.
    if table.is_cuda and table.is_floating_point():
        return table.index_put_((ids,), rows.to(table.dtype), accumulate=True)
    return table.index_add_(0, ids, rows.to(table.dtype))


def sum_rows(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    return add_rows(rows.new_zeros(size + 1, *rows.shape[1:]), ids, rows)[:size]


def take_per_sample(x: Tensor, ids: Tensor) -> Tensor:
    if x.ndim == 2:
        return x.gather(1, ids)
    samples = torch.arange(x.shape[0], device=x.device)[:, None]
    if torch.compiler.is_compiling() or not x.is_contiguous():
        return x[samples, ids]
    # index_select copies whole rows, where gather and indexing go element by element.
    rows = x.flatten(0, 1).index_select(0, (ids + samples * x.shape[1]).flatten())
    return rows.view(*ids.shape, *x.shape[2:])


def constant(values: tuple[float, ...], like: Tensor, copies: dict[Any, Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.float32, device=like.device)
    key = like.device, type(like)  # A tracer's fake tensor must not serve a later, real call.
    if key not in copies:
        copies[key] = torch.tensor(values, dtype=torch.float32, device=like.device)
    return copies[key]


def find_bins(edges: Tensor, x: Tensor) -> Tensor:
    return torch.bucketize(x.contiguous(), edges, right=True)


def last_positions(ids: Tensor, size: int) -> Tensor:
    positions = torch.arange(ids.shape[0], device=ids.device)
    return ids.new_zeros(size).scatter_reduce(0, ids, positions, "amax")


def add_product(total: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # vmap cannot write a batched product into a tensor that is not batched.
    if torch._C._are_functorch_transforms_active():
        return torch.addcmul(total, x, y)
    return total.addcmul_(x, y)
