"""A linear head's gradients; `dualutils._core.protocol.head` has the hooks."""

from typing import Any

import torch
from torch import Tensor

from dualutils_torch import chunks, logits

__all__ = ["product_dtype", "summarize_head", "whole_layer"]

_NOTHING = [False, False, False]


def product_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def whole_layer(*arrays: Any) -> tuple[Any, ...]:
    if hasattr(arrays[0], "device_mesh"):
        raise TypeError(
            "hidden is a DTensor. Pass hidden.to_local() with this process's own labels if its "
            "rows are sharded, and otherwise hidden.full_tensor()"
        )
    return tuple([_gathered(x) if hasattr(x, "device_mesh") else x for x in arrays])


def _gathered(x: Any) -> Any:
    """As FSDP does it, with the mean of the ranks' gradients. Ranks that share rows all agree."""
    from torch.distributed.tensor import Partial

    return x.full_tensor(grad_placements=[Partial("avg")] * x.device_mesh.ndim)


def summarize_head(reference: Any, head: Any, rows: Any, slopes: Any) -> tuple[Any, Any]:
    if logits.is_transformed():  # torch.func has no rule for work in place.
        return logits.summarize(reference, reference.logits_of(head), *rows)[:-2], None
    layer, dtype = (head.hidden, head.weight, head.bias), product_dtype(head.hidden)
    plan = reference, head.softcap, dtype
    learns = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in layer])  # noqa: C419
    # In float16 the gradient needs the loss's scale, which only the backward pass knows.
    if learns and slopes is not None and dtype != torch.float16:
        carrier, *fields = _EarlyGradient.apply(*plan, *layer, *rows, *slopes)  # type: ignore[no-untyped-call]
    else:
        with torch.no_grad():
            carrier, fields = None, chunks.sweep(*plan, layer, rows, None, _NOTHING)[0]
    if learns:
        learned = _LateGradient.apply(*plan, *layer, *rows, *fields[:4])  # type: ignore[no-untyped-call]
        fields = [*learned, *fields[4:]]
    return fields, carrier


def _refuse_a_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a Linear head has no second derivative under create_graph=True. Pass its logits"
        )


class _EarlyGradient(torch.autograd.Function):
    """Takes the gradients in the forward pass, and later only scales them."""

    @staticmethod
    def forward(ctx: Any, reference: Any, softcap: Any, dtype: Any, *arrays: Any) -> Any:
        layer, rows, slopes = arrays[:3], arrays[3:6], arrays[6:]
        learning = [x is not None and x.requires_grad for x in layer]
        fields, gradients = chunks.sweep(
            reference, softcap, dtype, layer, rows, slopes, learning, early=True
        )
        ctx.dtypes = [None if x is None else x.dtype for x in layer]
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(*fields)
        ctx.set_materialize_grads(False)
        return fields[0].new_zeros(()), *fields

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None, *_: Any) -> Any:
        _refuse_a_second_derivative()
        gradients = [
            None if x is None or factor is None else _scaled(x, factor, dtype)
            for x, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *[None] * 3, *gradients, *[None] * 7


def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In place, unless a second pass needs `x`. A 0-d factor would be rounded to `x`'s dtype."""
    if torch.compiler.is_compiling():
        return (x * factor.view(1)).to(dtype)
    is_spare = x.dtype == dtype and not torch._C._autograd._get_current_graph_task_keep_graph()
    return torch.mul(x, factor.view(1), out=x if is_spare else torch.empty_like(x, dtype=dtype))


class _LateGradient(torch.autograd.Function):
    """Gives four fields their gradients. It costs nothing unless the loss depends on them."""

    @staticmethod
    def forward(ctx: Any, reference: Any, softcap: Any, dtype: Any, *arrays: Any) -> Any:
        ctx.reference, ctx.softcap, ctx.dtype = reference, softcap, dtype
        ctx.learning = [x is not None and x.requires_grad for x in arrays[:3]]
        ctx.save_for_backward(*arrays[:6])
        ctx.set_materialize_grads(False)
        return tuple([x.clone() for x in arrays[6:]])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> Any:
        _refuse_a_second_derivative()
        if all([x is None for x in slopes]):  # noqa: C419
            return (None,) * 13
        saved, plan = ctx.saved_tensors, (ctx.reference, ctx.softcap, ctx.dtype)
        sums = chunks.sweep(*plan, saved[:3], saved[3:], slopes, ctx.learning)[1]
        gradients = [None if x is None else x.to(saved[i].dtype) for i, x in enumerate(sums)]
        return *[None] * 3, *gradients, *[None] * 7
