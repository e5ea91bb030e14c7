"""The pass over the logits; `dualutils._core.protocol.logits` has the hooks."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dualutils_torch.rows import take_along as pick

__all__ = [
    "add_at",
    "block_size",
    "log_softmax",
    "pick",
    "put",
    "summarize",
    "uses_kernel",
]

SWITCH = "DUALUTILS_TRITON"

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CACHED_LOGITS = 2**20
# On an accelerator each block costs its launches, so there are few. Their scratch is under half
# the size of bfloat16 logits.
_MOST_BLOCKS, _SMALLEST_DEVICE_BLOCK = 64, 2**23


def summarize(reference: Any, *batch: Any) -> tuple[Any, ...]:
    logits = batch[0]
    if hasattr(logits, "device_mesh"):
        raise TypeError(
            "logits is a DTensor. Pass logits.to_local() with this process's own labels if its "
            "rows are sharded, or logits.full_tensor() if its classes are"
        )
    on_kernel = uses_kernel(logits)
    results: tuple[Any, ...]
    if is_transformed():
        results = reference.differentiable(*batch)
    elif logits.requires_grad and torch.is_grad_enabled():
        results = _Summarize.apply(reference, on_kernel, *batch)  # type: ignore[no-untyped-call]
    else:
        results = forward(reference, on_kernel, batch)
    return results


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def uses_kernel(logits: Tensor) -> bool:
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0, 1 or unset, got {switch!r}")
    if switch == "0" or (switch == "" and logits.device.type != "cuda"):
        return False
    from dualutils_torch import kernels

    if logits.dtype not in _KERNEL_DTYPES:
        obstacle = f"they take float32, bfloat16 or float16, and logits is {logits.dtype}"
    elif is_transformed():
        obstacle = "they have no rules for torch.func or forward-mode differentiation"
    else:
        obstacle = kernels.find_obstacle(logits.device.type, logits.device.index)
    if obstacle and switch == "1":
        raise RuntimeError(f"{SWITCH}=1 forces the kernels, but {obstacle}")
    return not obstacle


def forward(reference: Any, on_kernel: bool, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    results = torch.ops.dualutils.summarize(*batch) if on_kernel else reference.forward(*batch)
    return tuple(results)


class _Summarize(torch.autograd.Function):
    """Keeps the logits as they are, and nothing else of their size."""

    @staticmethod
    def forward(
        ctx: Any,
        reference: Any,
        on_kernel: bool,
        logits: Tensor,
        labels: Tensor,
        mask: Tensor | None,
        temperature: Tensor | None,
    ) -> tuple[Any, ...]:
        results = forward(reference, on_kernel, (logits, labels, mask, temperature))
        ctx.reference, ctx.on_kernel = reference, on_kernel
        ctx.save_for_backward(logits, labels, mask, temperature, results[2], *results[-2:])
        ctx.mark_non_differentiable(*[x for x in results[4:] if x is not None])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = upstream[:4]
        try:
            *batch, entropy, top, total = ctx.saved_tensors
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            raise RuntimeError(
                "the logits, or their labels, mask or entropy, were changed in place after the "
                "loss was computed, and its gradient reads them again. Change a copy, or wait "
                "until after backward()"
            ) from error
        if all([x is None for x in upstream]):  # noqa: C419
            gradient = None
        elif torch.is_grad_enabled():
            if os.environ.get(SWITCH) == "1":
                raise RuntimeError(
                    f"{SWITCH}=1 forces the kernels, which have no second derivative"
                )
            # A second derivative needs the saved results as functions of the logits.
            results = ctx.reference.differentiable(*batch)
            gradient = ctx.reference.backward(batch, (results[2], *results[-2:]), upstream)
        elif ctx.on_kernel:
            gradient = torch.ops.dualutils.summary_gradient(*batch, entropy, top, total, *upstream)
        else:
            gradient = ctx.reference.backward(batch, (entropy, top, total), upstream)
        return None, None, gradient, None, None, None


def block_size(logits: Tensor, *others: Tensor | None) -> int | None:
    if torch.compiler.is_compiling() or any(map(_is_recorded, (logits, *others))):
        return None
    if logits.is_cpu:
        return _CACHED_LOGITS
    return max(logits.numel() // _MOST_BLOCKS, _SMALLEST_DEVICE_BLOCK)


def _is_recorded(x: Tensor | None) -> bool:
    """Whether autograd or a vmap follows what is done with `x`. Neither allows `out=`."""
    if x is None:
        return False
    is_batched = torch._C._functorch.is_legacy_batchedtensor(x)  # As for a vectorised Jacobian.
    return is_batched or is_transformed() or (x.requires_grad and torch.is_grad_enabled())


def put(x: Tensor, ids: Tensor, value: float) -> Tensor:
    # vmap has no rule for the form that works in place.
    return x.scatter(-1, ids, value) if is_transformed() else x.scatter_(-1, ids, value)


def add_at(x: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    return x.scatter_add_(-1, ids, values)


def log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)
