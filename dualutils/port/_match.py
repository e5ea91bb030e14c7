"""The public call that pairs two models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dualutils._core.backends import is_array, missing_extra
from dualutils._core.types import Array
from dualutils.port._link import Link
from dualutils.port._views import Values
from dualutils.port._weights import dtype_of, read

Names = str | Sequence[str]


def match(
    torch_model: Any,
    flax_model: Any,
    *inputs: Array,
    variables: Mapping[str, Any] | None = None,
    torch_call: Callable[..., Any] | None = None,
    flax_call: Callable[..., Any] | None = None,
    pairs: Mapping[str, Names | tuple[Names, Callable[..., Any], Callable[..., Any]]] | None = None,
    ignore: Iterable[str] = (),
) -> Link:
    """Pair the weights of two models by what they compute, and report where the models differ.

    Neither model is changed. The torch model is run on the CPU, in evaluation mode and at least
    float32. Only a few weights are held at a time, but every activation is, so keep inputs small.

    Args:
        torch_model: A `torch.nn.Module`, which may be wrapped in DDP or `torch.compile`.
        flax_model: An NNX or Linen module that `jax.jit` can trace. It may be abstract.
        *inputs: Small, varied arrays of any backend, as the torch model takes them. Flax gets the
            same ones, or with their channels last if that is what fits.
        variables: A Linen module's variables, which may be abstract.
        torch_call: `torch_call(model, *inputs)` returns the tensors to compare.
        flax_call: The same for Flax. For Linen, `model` is `partial(module.apply, variables)`.
        pairs: Partners that cannot be found, by Flax name. A value names a torch weight or layer,
            or lists weights that Flax stacks, or is `(names, forward, inverse)` with functions of
            NumPy arrays from torch's weights to Flax's and back.
        ignore: Names of weights or layers, of either model, that have no partner.

    Returns:
        The link, even if the models differ: see its `report`.

    Raises:
        ValueError: If `pairs` or `ignore` names something that the models lack, or the two calls
            return different numbers of arrays.
    """
    try:
        from dualutils.port._pipeline import pair_models
        from dualutils.port._tracing.flax_model import FlaxModel
        from dualutils.port._tracing.pretrained import with_storage
        from dualutils.port._tracing.torch_model import TorchModel
    except ModuleNotFoundError as error:
        extra = "torch" if str(error.name).startswith("torch") else "flax"
        raise missing_extra("port.match", extra, error) from error

    torch, flax = TorchModel(torch_model, torch_call), FlaxModel(flax_model, variables, flax_call)
    arrays = [_example(position, x) for position, x in enumerate(inputs)]
    if not arrays and (torch_call is None or flax_call is None):
        raise TypeError("match needs example inputs for the models")
    weights, report = pair_models(torch, flax, arrays, pairs, ignore)
    return Link(with_storage(weights, torch.module), report)


def _example(position: int, x: Array) -> Values:
    if not is_array(x):
        raise TypeError(
            f"inputs[{position}] must be an array, got {type(x).__name__}; "
            "pass other arguments in torch_call and flax_call"
        )
    values = read(x)
    if not values.size:
        raise ValueError(f"inputs[{position}] is empty")
    if dtype_of(values) is None:
        return values
    if position == 0 and values.size > 1 and (values == values.flat[0]).all():
        # Zeros or ones, the usual stand-ins, look the same in every order of their axes.
        values = np.random.default_rng(0).random(values.shape)
    return values.astype(np.float32)
