"""The strides and padding of convolutions and pools."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dualutils.port._diagnosis.stretch import Cause, Side, Stretch
from dualutils.port._tracing.graph import Node, weight_behind, without_zero_padding

Pairs = tuple[tuple[int, int], ...]


class Window(NamedTuple):
    """Each field has one entry for each spatial axis, as XLA counts them."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs
    spread: tuple[int, ...] = ()  # The strides of a transposed convolution.
    is_same: bool = False

    def padding_when_strides_divide(self) -> Pairs:
        """SAME pads by the input's size, so an odd size can hide what an even one shows."""
        if not self.is_same or self.spread:
            return self.padding
        spans = zip(self.size, self.dilation, self.strides, strict=True)
        totals = [max((size - 1) * dilation + 1 - stride, 0) for size, dilation, stride in spans]
        return tuple((total // 2, total - total // 2) for total in totals)


def convolution(stretch: Stretch) -> Iterator[Cause]:
    for node in stretch.flax.nodes:
        partner = stretch.partners.get(node)
        if node.op != "conv" or partner is None or partner.op != "conv":
            continue
        layers = stretch.layers_of(weight_behind(partner.inputs[1]), weight_behind(node.inputs[1]))
        is_same = stretch.settings.get(layers[1], {}).get("padding") == "SAME"
        torch, flax = _torch_conv(partner), _flax_conv(node)._replace(is_same=is_same)
        if math.prod(node.shape) != math.prod(partner.shape):
            torch = _after_cut(torch, partner, range(2, len(partner.shape)))
            flax = _after_cut(flax, node, node.params["dimension_numbers"][2][2:])
        if torch.spread and flax.spread == torch.spread and flax.padding != torch.padding:
            yield Cause(
                f"Flax's ConvTranspose pads the dilated input by {_spell(flax.padding)}, torch's "
                f"by {_spell(torch.padding)}. Use padding={torch.padding}, and "
                "transpose_kernel=True for torch's kernel convention.",
                layers,
            )
        else:
            # A model that pads before the convolution may do so by the input's size, as SAME does.
            is_adaptive = any(map(any, without_zero_padding(partner.inputs[0])[1]))
            for cause in _compare(torch, flax._replace(is_same=is_same and not is_adaptive), ""):
                yield cause._replace(layers=layers)


def _after_cut(window: Window, conv: Node, axes: Sequence[int]) -> Window:
    """Outputs that are cut off at once are as good as less padding, as in a causal convolution."""
    node = conv
    while len(node.users) == 1 and node.users[0].shape == conv.shape:
        node = node.users[0]
    if len(node.users) != 1 or "limit_indices" not in (cut := node.users[0].params):
        return window
    cuts = np.c_[cut["start_indices"], np.subtract(conv.shape, cut["limit_indices"])][list(axes)]
    padding = window.padding - cuts * np.c_[list(window.strides)]
    return window._replace(padding=tuple(map(tuple, padding.tolist())))


def pool(stretch: Stretch) -> Iterator[Cause]:
    pools = list(_torch_pools(stretch.torch)), list(_flax_pools(stretch.flax))
    if len(pools[0]) != len(pools[1]):
        return
    for (kind, torch, counts), (our_kind, flax, we_count) in zip(*pools, strict=True):
        if kind != our_kind:
            yield Cause(
                f"Before this, Flax has {our_kind}_pool, torch {kind}_pool. Use {kind}_pool."
            )
            continue
        causes = list(_compare(torch, flax, f" of the {kind}_pool before this"))
        # Explicit padding on one side can make up for a pool's on the other.
        yield from (cause for cause in causes if stretch.differs or cause.explains == 0)
        is_padded = any(map(any, torch.padding))
        if kind == "avg" and counts != we_count and is_padded and stretch.differs:
            who = "torch's average counts" if counts else "Flax's average counts"
            yield Cause(
                f"In the avg_pool before this, only {who} the padding. "
                f"Use count_include_pad={counts}."
            )


def _compare(torch: Window, flax: Window, place: str) -> Iterator[Cause]:
    arguments = {"size": "window_shape", "spread": "strides", "dilation": "kernel_dilation"}
    for field in ("size", "strides", "spread", "dilation"):
        theirs, ours = getattr(torch, field), getattr(flax, field)
        argument = arguments.get(field, field)
        if theirs != ours:
            theirs, ours = (x or (1,) * len(torch.size) for x in (theirs, ours))
            yield Cause(
                f"Flax's {argument}{place} is {ours}, torch's {theirs}. Use {argument}={theirs}."
            )
            return
    is_uniform = len({amount for pair in torch.padding for amount in pair}) == 1
    fix = f"Use padding={torch.padding[0][0] if is_uniform and not place else torch.padding}."
    start = f"Flax's {'SAME' if flax.is_same else 'padding'}{place} pads"
    end = f"torch pads {_spell(torch.padding)}. {fix}"
    if flax.padding != torch.padding:
        yield Cause(f"{start} {_spell(flax.padding)}, {end}")
    elif (hidden := flax.padding_when_strides_divide()) != torch.padding:
        sentence = f"{start} {_spell(hidden)} at sizes that the stride divides, {end}"
        yield Cause(sentence, error=np.nan, explains=0)


def _spell(padding: Pairs) -> str:
    return str(padding[0] if len(set(padding)) == 1 else padding)


def _each(values: Any, rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(values, rank).tolist())


def _padded(padding: Sequence[Sequence[int]], x: Node, axes: Sequence[int]) -> Pairs:
    before = without_zero_padding(x)[1]
    pairs = zip(padding, axes, strict=True)
    return tuple((int(low + before[i][0]), int(high + before[i][1])) for (low, high), i in pairs)


def _torch_conv(node: Node) -> Window:
    size = node.inputs[1].shape[2:]
    keys = ("stride", "dilation", "padding", "output_padding")
    strides, dilation, padding, extra = (_each(node.params[key], len(size)) for key in keys)
    if not node.params["transposed"]:
        pairs = _padded([(p, p) for p in padding], node.inputs[0], range(2, 2 + len(size)))
        return Window(size, strides, dilation, pairs)
    lows = [d * (k - 1) - p for k, d, p in zip(size, dilation, padding, strict=True)]
    pairs = tuple((low, low + more) for low, more in zip(lows, extra, strict=True))
    return Window(size, (1,) * len(size), dilation, pairs, strides if max(strides) > 1 else ())


def _flax_conv(node: Node) -> Window:
    params, (x, kernel) = node.params, node.inputs
    (_, _, *space), (_, _, *window), _ = params["dimension_numbers"]
    return Window(
        tuple(kernel.shape[axis] for axis in window),
        tuple(params["window_strides"]),
        tuple(params["rhs_dilation"]),
        _padded(params["padding"], x, space),
        tuple(params["lhs_dilation"]) if max(params["lhs_dilation"]) > 1 else (),
    )


_Pool = tuple[str, Window, bool]  # "max" or "avg", and whether an average counts the padding.


def _torch_pools(side: Side) -> Iterator[_Pool]:
    for node in side.nodes:
        if node.op.startswith(("max_pool", "avg_pool")):
            params, rank = node.params, int(node.op[len("max_pool")])
            size = _each(params["kernel_size"], rank)
            strides = _each(params["stride"] or size, rank)
            # With ceil_mode, the last window may reach further than the padding says.
            lows = np.array(_each(params["padding"], rank))
            reach = (np.array(node.shape[-rank:]) - 1) * strides + size
            highs = np.maximum(lows, reach - node.inputs[0].shape[-rank:] - lows)
            window = _pool_window(size, strides, np.stack([lows, highs], 1).tolist())
            yield node.op[:3], window, params.get("count_include_pad", False)


def _flax_pools(side: Side) -> Iterator[_Pool]:
    for node in side.nodes:
        if node.op in ("reduce_window_max", "reduce_window_sum") and node.is_activation:
            keys = ("window_dimensions", "window_strides", "padding")
            window = _pool_window(*(node.params[key] for key in keys))
            divisors = [x for user in node.users for x in user.inputs[1:] if user.op == "div"]
            kind = "max" if node.op.endswith("max") else "avg"
            counts = any(not x.shape for x in divisors)
            yield kind, window._replace(is_same=node.params["same"]), counts


def _pool_window(size: Sequence[int], strides: Sequence[int], padding: Any) -> Window:
    axes = [axis for axis in range(len(size)) if size[axis] > 1 or strides[axis] > 1] or [0]
    return Window(
        tuple(size[axis] for axis in axes),
        tuple(strides[axis] for axis in axes),
        (1,) * len(axes),
        tuple((int(padding[axis][0]), int(padding[axis][1])) for axis in axes),
    )
