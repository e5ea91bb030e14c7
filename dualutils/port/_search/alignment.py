"""Comparing a Flax activation with torch's, whose axes may be in another order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dualutils.port._tracing.graph import Node, Site
from dualutils.port._views import Indices, Shape, Values

_MOST_ORDERS = 24


class Layout(NamedTuple):
    """`addresses` picks the Flax values in torch's order: `rows` of these `features`."""

    addresses: Indices
    features: Indices
    rows: Shape


def relative_error(actual: Values, expected: Values) -> float:
    """The norm of the difference over that of `expected`. Infinite if they cannot be compared."""
    if actual.size != expected.size:
        return math.inf
    actual, expected = (np.asarray(x, np.float64).reshape(-1) for x in (actual, expected))
    with np.errstate(all="ignore"):
        difference = float(np.linalg.norm(actual - expected))
        error = difference / max(float(np.linalg.norm(expected)), 1e-30)
    return error if math.isfinite(error) else math.inf


def signature(x: Values) -> Values:
    """Numbers that do not depend on the order of the elements."""
    magnitudes = np.abs(np.asarray(x, np.float64))
    return np.array([x.size, magnitudes.sum(), np.square(magnitudes).sum()])


def layouts(site: Site) -> list[Layout]:
    """The ways in which torch may hold a site's input, the plainest first."""
    addresses = site.operand.squeeze().addresses().reshape(-1, site.operand.shape[-1])
    rows = [size for size in site.operand.shape[:-1] if size > 1]
    is_spatial = len(site.shape) > 2  # A convolution fixes which axis is which.
    row_orders = list(zip(_axis_orders(rows), itertools.permutations(rows), strict=False))
    return [
        Layout(addresses[order][:, features], features, shape)
        for features in _feature_orders(site)
        for order, shape in (row_orders[:1] if is_spatial else row_orders)
    ]


def _axis_orders(sizes: Sequence[int]) -> Iterator[Indices]:
    grid = np.arange(math.prod(sizes)).reshape([size for size in sizes if size > 1])
    for order in itertools.islice(itertools.permutations(range(grid.ndim)), _MOST_ORDERS):
        yield grid.transpose(order).reshape(-1)


def _feature_orders(site: Site) -> list[Indices]:
    count = site.operand.shape[-1]
    if count != site.shape[-2]:  # The groups of a convolution fix the order.
        return [np.arange(count)]
    if len(site.factors) > 1 or site.input.shape[-1:] != (count,):
        return list(_axis_orders(site.factors or (count,)))
    return _orders_of_last_axis(site.input)


def _orders_of_last_axis(node: Node) -> list[Indices]:
    """Where the features came from flattening, such as (H, W, C), each order of those axes."""
    count, after = node.shape[-1], node.sources
    while node.op not in ("concatenate", "conv", "matmul"):
        before = [x for x in node.inputs if x.is_activation and x.sources == after]
        if node.op == "reshape" and before and before[0].shape[-1:] != (count,):
            tails = (before[0].shape[start:] for start in range(len(before[0].shape)))
            return list(_axis_orders(next((t for t in tails if math.prod(t) == count), (count,))))
        same = [x for x in before if x.shape[-1:] == (count,)]
        if not same:
            break
        node = same[0]
    if node.op == "concatenate" and node.params["dimension"] == len(node.shape) - 1:
        starts = np.cumsum([0] + [part.shape[-1] for part in node.inputs])
        parts = [_orders_of_last_axis(part) for part in node.inputs]
        combinations = itertools.islice(itertools.product(*parts), 2 * _MOST_ORDERS)
        return [np.concatenate(list(map(np.add, orders, starts))) for orders in combinations]
    return [np.arange(count)]


def output_error(flax: Values, torch: Values) -> float:
    """With Flax's channels moved to where torch has them, if that fits better."""
    if flax.ndim == torch.ndim > 0 and (flax[..., torch.shape[-1] :] < -1e3).all():
        flax = flax[..., : torch.shape[-1]]  # The masked logits of a padded vocabulary.
    errors = [math.inf]
    for x in [flax, np.moveaxis(flax, -1, 1)] if flax.ndim > 2 else [flax]:
        if x.squeeze().shape == torch.squeeze().shape:
            keep = (x.reshape(torch.shape) != torch) | np.isfinite(torch)  # Both may mask by -inf.
            errors.append(relative_error(x.reshape(torch.shape)[keep], torch[keep]))
    return min(errors)


def pair_outputs(flax: Sequence[str], torch: Sequence[str]) -> list[tuple[str, str]]:
    """Pair outputs by their keys, or else by position."""
    shared = [name for name in torch if name in flax]
    if len(flax) == len(torch) > len(shared):
        return list(zip(flax, torch, strict=True))
    if not shared or len(shared) < min(len(flax), len(torch)):
        raise ValueError(
            f"the torch model returns {len(torch)} arrays ({', '.join(torch)}) and the Flax model "
            f"{len(flax)} ({', '.join(flax)}); pass a torch_call and a flax_call that return the "
            "same ones"
        )
    return [(name, name) for name in shared]
