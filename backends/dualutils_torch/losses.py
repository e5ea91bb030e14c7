"""Kernels on a batch of logits; `dualutils._core.protocol.losses` has the hooks.

On the CPU, work on one value for each row goes through NumPy views, at a fraction of torch's cost.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from dualutils_numpy import losses as host
from dualutils_torch.arrays import can_branch_on
from dualutils_torch.rows import add_rows
from dualutils_torch.versions import write_back

__all__ = [
    "cross_entropy",
    "descend_rows",
    "host_views",
    "label_and_rival",
    "log_softmax",
    "max_rows",
]

# Below this many logits, the second exponential costs less than a Python autograd function.
_FUSE_FROM = 2**15
_NUMPY_DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool, torch.float64)


def log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


def cross_entropy(logits: Tensor, temperature: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if can_branch_on(logits) and logits.numel() >= _FUSE_FROM and forward_ad._current_level < 0:
        fused: tuple[Tensor, Tensor] = _OneExponential.apply(logits, temperature, labels)  # type: ignore[no-untyped-call]
        return fused
    log_p = torch.log_softmax(logits / temperature[:, None], -1)
    fixed = log_p.detach()
    return functional.nll_loss(log_p, labels, reduction="none"), fixed.exp().mul_(fixed).nansum(-1)


class _OneExponential(torch.autograd.Function):
    """`cross_entropy` for the CPU, where exponentials dominate the time. Autograd has three."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, temperature: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        temperature = temperature.unsqueeze(1)
        scaled = logits / temperature
        p = scaled.softmax(-1)
        at_label = np.arange(len(labels)), labels.numpy()
        scaled_label, p_label = scaled.numpy()[at_label], p.numpy()[at_label]
        with np.errstate(all="ignore"):
            losses = -np.log(p_label)
            if not (exact := p_label > 1e-30).all():  # `p` has underflowed.
                log_total = scaled[torch.from_numpy(~exact)].logsumexp(-1).numpy()
                losses[~exact] = log_total - scaled_label[~exact]
            negentropy = scaled.mul_(p).nansum(-1).numpy() - scaled_label - losses
        results = torch.from_numpy(losses), torch.from_numpy(negentropy)
        ctx.save_for_backward(logits, temperature, labels, p)
        ctx.mark_non_differentiable(results[1])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, None, None]:
        if gradient is None:
            return None, None, None
        logits, temperature, labels, p = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs `p` as a function of the logits.
            p = (logits / temperature).softmax(-1)
        weight = gradient.unsqueeze(1) / temperature
        return (p * weight).scatter_add_(-1, labels.unsqueeze(1), -weight), None, None


def label_and_rival(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_p = torch.log_softmax(logits.detach(), -1)
    if can_branch_on(log_p):
        values, ids = host.take_label_and_rival(log_p.numpy(), labels.numpy())
        return torch.from_numpy(values), torch.from_numpy(ids)
    labels = labels[:, None]
    at_label = log_p.gather(-1, labels)
    best, rivals = log_p.scatter_(-1, labels, -torch.inf).max(-1, keepdim=True)
    return torch.cat([at_label, best], -1), torch.cat([labels, rivals], -1)


def host_views(values: list[Any]) -> list[Any] | None:
    for x in values:
        if isinstance(x, Tensor) and not (can_branch_on(x) and x.dtype in _NUMPY_DTYPES):
            return None
    return [x.numpy(force=True) if isinstance(x, Tensor) else x for x in values]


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
