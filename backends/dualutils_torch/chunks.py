"""The loop over a linear head's rows: a product, the summary, its gradient, two more products."""

import math
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualutils_numpy.head import even_stretch, most_rows
from dualutils_torch import logits as row_pass
from dualutils_torch import versions

_FLOATS, _INTEGERS = 8, 4  # Of a summary's fields.
_ALIGNMENT = 64  # A GPU's fast products need aligned rows, which 50,257 classes would not give.
_CLASSES_AT_ONCE = 4096


def sweep(
    reference: Any,
    softcap: float | None,
    dtype: torch.dtype,
    layer: Sequence[Any],
    rows: Sequence[Any],
    slopes: Sequence[Any] | None,
    learning: list[bool],
    early: bool = False,
) -> tuple[list[Any], list[Any]]:
    """The fields, unless this is a backward pass; and the `learning` arrays' gradients, or None."""
    columns = [*rows, *([None] * 4 if slopes is None else slopes)]
    arguments = softcap, dtype, list(layer), columns, learning, early or slopes is None
    if torch.compiler.is_compiling():
        found = _opaque(reference.PATH, *arguments)
    else:
        found = _sweep(reference, *arguments)
    return _split(found, learning)


def _split(results: list[Tensor], learning: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    gradients = [results[sum(learning[:i])] if learning[i] else None for i in range(3)]
    return list(results[sum(learning) :]), gradients


def _new_results(
    dtype: torch.dtype, layer: Sequence[Any], labels: Tensor, learning: Sequence[bool], fields: bool
) -> list[Tensor]:
    wide = torch.promote_types(dtype, torch.float32)
    results = [
        x.new_empty(x.shape) if i == 0 else x.new_zeros(x.shape, dtype=wide)
        for i, x in enumerate(layer)
        if learning[i]
    ]
    dtypes = [wide] * _FLOATS + [torch.int64] * _INTEGERS if fields else []
    return results + [labels.new_empty(labels.shape, dtype=x) for x in dtypes]


def _sweep(
    reference: Any,
    softcap: float | None,
    dtype: torch.dtype,
    layer: Sequence[Any],
    columns: Sequence[Any],
    learning: Sequence[bool],
    with_fields: bool,
) -> list[Tensor]:
    results = _new_results(dtype, layer, columns[0], learning, with_fields)
    fields, (of_hidden, of_weight, of_bias) = _split(results, learning)
    reference = reference if with_fields else reference.for_gradient()
    weight, bias = [None if x is None else x.detach().to(dtype) for x in layer[1:]]
    assert weight is not None
    count, (classes, width) = columns[0].numel(), weight.shape
    hidden = layer[0].detach().reshape(count, width)
    columns = [None if x is None else x.reshape(count) for x in columns]

    # The gradient is written over the logits. Under a softcap it also needs their tanh.
    copies = 1 if softcap is None else 2
    step = even_stretch(count, most_rows(classes, copies * dtype.itemsize, hidden.is_cpu))
    padded = math.ceil(classes / _ALIGNMENT) * _ALIGNMENT
    buffers = weight.new_empty(copies, step, padded)[..., :classes]
    on_kernel = row_pass.uses_kernel(buffers)
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in (slice(start, start + step) for start in range(0, count, step)):
            labels, mask, temperature, a, b, c, m = [x if x is None else x[chunk] for x in columns]
            inputs = hidden[chunk].to(dtype)
            if mask is not None:  # Or a masked row's NaN would reach the weight's gradient.
                inputs = torch.where(mask[:, None], inputs, 0)
            tanh, logits = buffers[0, : len(inputs)], buffers[-1, : len(inputs)]
            _project(inputs, weight, bias, softcap, tanh, logits)
            batch = logits, labels, mask, temperature
            found = row_pass.forward(reference, on_kernel, batch)
            for field, x in zip(fields, found, strict=False):
                field.view(count)[chunk] = x
            if not any(learning):
                continue
            upstream = a, b * found[1] if with_fields and b is not None else b, c, m
            saved = found[2], *found[-2:]
            if on_kernel:
                torch.ops.dualutils.summary_gradient_(logits, [*batch[1:], *saved, *upstream])
            else:
                reference.backward(batch, saved, upstream, out=logits)
            if softcap is not None:
                torch.ops.aten.tanh_backward(logits, tanh, grad_input=logits)
            if of_hidden is not None:
                of_hidden.view(count, width)[chunk] = logits @ weight
            if of_weight is not None:
                _add_product(of_weight, logits.T, inputs, on_kernel)
            if of_bias is not None:
                _add_product(of_bias[:, None], logits.T, torch.ones_like(inputs[:, :1]), on_kernel)
    return results


def _project(
    inputs: Tensor, weight: Tensor, bias: Any, softcap: float | None, tanh: Tensor, logits: Tensor
) -> None:
    if bias is None:
        torch.mm(inputs, weight.T, out=tanh)
    else:
        torch.addmm(bias, inputs, weight.T, out=tanh)
    if softcap is not None:
        torch.mul(tanh.div_(softcap).tanh_(), softcap, out=logits)
        if bias is not None:
            logits += torch.where(bias == -math.inf, bias, 0)


def _add_product(total: Tensor, a: Tensor, b: Tensor, is_modern_gpu: bool) -> None:
    """`total += a @ b`, where the total may be wider than the factors."""
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    elif is_modern_gpu and versions.widens_products(total):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        # Another GPU would take ten times as long in float32, so it rounds each chunk's product.
        b = b.to(total.dtype) if total.is_cpu else b
        for start in range(0, len(total), _CLASSES_AT_ONCE):
            part = slice(start, start + _CLASSES_AT_ONCE)
            total[part].add_(a[part].to(b.dtype) @ b)


@torch.library.custom_op("dualutils::sweep_head", mutates_args=())
def _opaque(
    reference: str,
    softcap: float | None,
    dtype: torch.dtype,
    layer: list[Tensor | None],
    columns: list[Tensor | None],
    learning: list[bool],
    with_fields: bool,
) -> list[Tensor]:
    """A compiler that saw the loop would keep every chunk's logits for the backward pass."""
    made = pkgutil.resolve_name(reference)(sys.modules["dualutils_torch"])
    return _sweep(made, softcap, dtype, layer, columns, learning, with_fields)


@_opaque.register_fake
def _(_reference: str, _softcap: Any, dtype: Any, layer: Any, columns: Any, *flags: Any) -> Any:
    return _new_results(dtype, layer, columns[0], *flags)
