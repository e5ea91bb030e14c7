"""The pass over the logits and its gradient, in array operations. Kernels are tested against it.

Along the classes there are only reductions and elementwise operations, so that sharded logits
need no gather. Comparisons give floats and powers are of 2, since torch's CPU kernels for
booleans and `exp` are several times slower.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dualutils._core import numerics
from dualutils._core.logits import blocks, head
from dualutils._core.logits.blocks import Scratch
from dualutils._core.logits.summary import FIELDS
from dualutils._core.protocol import Backend
from dualutils._core.types import Array

_LN2 = math.log(2)
_FLOOR = -2000.0  # 2 to this power is 0 in float64, and it keeps 0 * -inf out of the entropy.
_EXACT_IN_FLOAT32 = 2**24
_OF_RANKING = ("margin", "predicted", "rank", "rival", "label")


class Reference:
    """Computes the `wanted` ones of a summary's `FIELDS`, and leaves the others None.

    A batch is `(..., C)` logits with `(...)` labels, mask and temperature. The last two may be
    None. All that is in nats is of `logits / temperature`, which has no gradient of its own.
    """

    PATH = f"{__name__}:Reference"  # For a compiled operator, which can be given only strings.

    def __init__(self, backend: Backend, wanted: tuple[str, ...] = FIELDS) -> None:
        self.backend, self.wanted = backend, wanted

    def for_gradient(self) -> "Reference":
        """One that computes only what `backward` reads."""
        return Reference(self.backend, ("entropy",))

    def logits_of(self, layer: head.Linear) -> Array:
        return head.logits_of(self.backend, layer)

    def cap(self, logits: Array, softcap: Array) -> Array:
        return head.cap(self.backend, logits, softcap)

    def forward(self, *batch: Array) -> tuple[Array, ...]:
        """The `FIELDS`; then each row's top logit, and the sum of its odds, which are 1 there."""
        logits, labels, mask, temperature = batch
        backend, xp, classes = self.backend, self.backend.xp, logits.shape[-1]
        ids, known = numerics.clip_ids(backend, labels, classes)
        columns = [ids[..., None], None if temperature is None else _scale(temperature)[..., None]]
        size = backend.block_size(logits)
        scratch = Scratch(backend, size is not None)
        found = [
            self._reduce(scratch, *blocks.take([logits, *columns], index))
            for index in blocks.split(tuple(logits.shape), size)
        ]
        sums = found[0]
        if len(found) > 1:
            joined = {name: [xp.reshape(each[name], (-1,)) for each in found] for name in sums}
            sums = {name: xp.reshape(xp.concat(x), labels.shape) for name, x in joined.items()}
        formulas, fields = _formulas(backend, sums, ids, temperature, classes), {}
        for name in self.wanted:
            x = formulas[name]()
            if known is not None:
                x = xp.where(known, x, classes if backend.kind(x) == "int" else math.nan)
            fields[name] = numerics.where_valid(backend, mask, x, 0)
        return *[fields.get(name) for name in FIELDS], sums.get("top"), sums.get("total")

    def differentiable(self, *batch: Array) -> tuple[Array, ...]:
        logits, labels, mask, temperature = batch
        _, known = numerics.clip_ids(self.backend, labels, logits.shape[-1])
        live = numerics.combine_masks(known, mask)
        if live is None:
            return self.forward(*batch)
        cleared = self.backend.xp.where(live[..., None], logits, 0)
        *results, total = self.forward(cleared, labels, mask, temperature)
        # So `backward` knows that such a row may hold anything.
        return *results, None if total is None else self.backend.xp.where(live, total, math.nan)

    def _reduce(
        self, scratch: Scratch, logits: Array, ids: Array, scale: Array
    ) -> dict[str, Array]:
        backend, xp, wanted = self.backend, self.backend.xp, self.wanted
        # Integers rank as they are, since float32 would tie the large ones.
        keys = scratch.widen("logits", logits) if backend.kind(logits) == "float" else logits
        at_label, fixed = backend.pick(keys, ids), backend.stop_gradient(keys)
        sums = {"at_label": at_label[..., 0]}
        if "rank" in wanted or "predicted" in wanted:
            sums["rank"] = _count_ahead(
                backend, scratch, fixed, ids, backend.stop_gradient(at_label)
            )
        if "rival" in wanted or "predicted" in wanted or "margin" in wanted:
            sums["at_rival"], sums["rival"] = _best_other(backend, scratch, fixed, ids)
        if all([name in _OF_RANKING for name in wanted]):  # noqa: C419
            return sums

        x = scratch.widen("logits", keys)
        top = xp.max(backend.stop_gradient(x), axis=-1, keepdims=True)
        if "sum_of_logits" in wanted:
            sums["logits"] = x.sum(-1)
        # The top comes off before anything else, or logits near 1,000 lose their last digits.
        gaps = scratch.run("first", xp.subtract, x, top)
        if "mean_log_prob" in wanted:
            sums["gaps"] = gaps.sum(-1)
        bits = _to_bits(backend, scratch, gaps, scale)
        odds = scratch.run("second", xp.exp2, bits)
        sums.update(top=top[..., 0], total=odds.sum(-1))
        if "sum_of_squares" in wanted:
            sums["length"] = xp.linalg.vector_norm(odds, axis=-1)
        if "entropy" in wanted:
            bits = scratch.run("first", xp.maximum, bits, xp.full_like(top, _FLOOR))
            bits *= odds
            sums["weighted"] = bits.sum(-1)
        return sums

    def backward(
        self,
        batch: Sequence[Array],
        saved: Sequence[Array],
        upstream: Sequence[Array],
        out: Array = None,
    ) -> Array:
        """`(a * onehot + m / C + p * (b - a - m - c * (log p + entropy))) / temperature`.

        Where the work goes by blocks, it is written to `out`, which may be the logits.
        """
        logits, labels, mask, temperature = batch
        backend, xp, classes = self.backend, self.backend.xp, logits.shape[-1]
        ids, known = numerics.clip_ids(backend, labels, classes)
        live, (entropy, top, total) = numerics.combine_masks(known, mask), saved
        # A row that does not count has no upstream gradient, but 0 * NaN would still be NaN.
        finite = None
        if live is not None:
            finite = numerics.drop_if_all_true(backend, live | (total == total))
        top = numerics.where_valid(backend, finite, top, 0.0)
        total = numerics.where_valid(backend, finite, total, 1.0)
        a, b, c, m = [_per_logit(backend, x, live, temperature) for x in upstream]
        terms = [-x for x in (a, m) if x is not None] + ([] if b is None else [b])
        if c is not None:
            entropy = numerics.where_valid(backend, live, entropy, 0.0)
            terms.append(c * (xp.log(total) - entropy))
        columns = [
            *(ids, finite, top, None if temperature is None else _scale(temperature), a),
            sum(terms[1:], terms[0]) / total,
            None if c is None else c * (-_LN2 / total),
            None if m is None else m / classes,
        ]
        columns = [None if x is None else x[..., None] for x in columns]
        size = backend.block_size(logits, *upstream)
        scratch = Scratch(backend, size is not None)
        if size is None:
            return xp.astype(_gradient(backend, scratch, logits, *columns), logits.dtype)
        gradient = xp.empty_like(logits) if out is None else out
        for index in blocks.split(tuple(logits.shape), size):
            target, *arrays = blocks.take([gradient, logits, *columns], index)
            if target.dtype == total.dtype:
                scratch.lend("first", target)
            if (found := _gradient(backend, scratch, *arrays)) is not target:
                target[...] = found
        return gradient


def _scale(temperature: Array) -> Array:
    """From a difference of logits to bits."""
    return (1 / _LN2) / temperature


def _to_bits(backend: Backend, scratch: Scratch, gaps: Array, scale: Array) -> Array:
    if scale is not None:
        return scratch.run("first", backend.xp.multiply, gaps, scale)
    gaps *= 1 / _LN2
    return gaps


def _counting_dtype(backend: Backend, x: Array, ids: Array) -> Any:
    is_exact = backend.kind(x) == "float" and x.shape[-1] <= _EXACT_IN_FLOAT32
    return x.dtype if is_exact else ids.dtype


def _count_ahead(
    backend: Backend, scratch: Scratch, x: Array, ids: Array, at_label: Array
) -> Array:
    """How many classes are above the label, or level with it and earlier."""
    xp, dtype = backend.xp, _counting_dtype(backend, x, ids)
    ahead = scratch.run("first", xp.equal, x, at_label, dtype=dtype)
    ties = None if backend.peek(ids) is None else backend.peek(ahead.sum(-1))
    if ties is not None and (ties <= 1).all():
        return scratch.run("first", xp.greater, x, at_label, dtype=dtype).sum(-1)
    positions = xp.broadcast_to(
        xp.arange(x.shape[-1], dtype=dtype, device=backend.device(x)), x.shape
    )
    ahead *= scratch.run("second", xp.less, positions, xp.astype(ids, dtype), dtype=dtype)
    ahead += scratch.run("second", xp.greater, x, at_label, dtype=dtype)
    return ahead.sum(-1)


def _best_other(backend: Backend, scratch: Scratch, x: Array, ids: Array) -> tuple[Array, Array]:
    """The highest number of each row but for the label's, and the first class that has it."""
    xp, dtype, classes = backend.xp, _counting_dtype(backend, x, ids), x.shape[-1]
    lowest = -math.inf if backend.kind(x) == "float" else xp.iinfo(x.dtype).min
    others = backend.put(scratch.copy("first", x, x.dtype), ids, lowest)
    if (seen := backend.peek(others)) is not None:
        # NumPy's argmax takes a quarter of the time of what follows. It stops at a NaN.
        rival = backend.adopt("rival", np.asarray(seen.argmax(-1)), ids)
        best = backend.pick(others, rival[..., None])[..., 0]
        if numerics.drop_if_all_true(backend, best > lowest) is None:
            return best, rival
    best = xp.max(xp.where(others == others, others, lowest), axis=-1, keepdims=True)
    matches = backend.put(scratch.run("first", xp.equal, x, best, dtype=dtype), ids, 0)
    falling = xp.arange(classes, 0, -1, dtype=dtype, device=backend.device(x))
    matches *= xp.broadcast_to(falling, x.shape)
    return best[..., 0], classes - xp.max(matches, axis=-1)


def _formulas(
    backend: Backend, sums: dict[str, Array], ids: Array, temperature: Array, classes: int
) -> dict[str, Callable[[], Array]]:
    """Each field, from the `sums` that it needs."""
    xp, at_label, total = backend.xp, backend.widen(sums["at_label"]), sums.get("total")
    log_total = None if total is None else xp.log(total)
    rank, rival = [backend.as_index(sums[x]) if x in sums else None for x in ("rank", "rival")]
    if rank is not None:
        is_number = numerics.drop_if_all_true(backend, at_label == at_label)
        rank = numerics.where_valid(backend, is_number, rank, classes)

    def in_nats(x: Array) -> Array:
        return x if temperature is None else x / temperature

    return {
        "log_prob": lambda: in_nats(at_label - sums["top"]) - log_total,
        "logsumexp": lambda: in_nats(sums["top"]) + log_total,
        "entropy": lambda: log_total - sums["weighted"] / total * _LN2,
        "mean_log_prob": lambda: in_nats(sums["gaps"] / classes) - log_total,
        "confidence": lambda: xp.reciprocal(total),
        "sum_of_squares": lambda: xp.square(sums["length"] / total),
        "sum_of_logits": lambda: sums["logits"],
        "margin": lambda: in_nats(at_label - backend.widen(sums["at_rival"])),
        "predicted": lambda: xp.where(rank == 0, ids, rival),
        "rank": lambda: rank,
        "rival": lambda: rival,
        "label": lambda: backend.copy(ids),
    }


def _per_logit(backend: Backend, upstream: Array, live: Array, temperature: Array) -> Array:
    if upstream is None:
        return None
    upstream = upstream if temperature is None else upstream / temperature
    return numerics.where_valid(backend, live, upstream, 0.0)


def _gradient(backend: Backend, scratch: Scratch, logits: Array, *columns: Array) -> Array:
    xp, (ids, finite, top, scale, at_label, per_odds, per_bit, everywhere) = backend.xp, columns
    x = numerics.where_valid(backend, finite, scratch.widen("first", logits), 0.0)
    bits = _to_bits(backend, scratch, scratch.run("first", xp.subtract, x, top), scale)
    if per_bit is not None:
        factor = scratch.run("second", xp.maximum, bits, xp.full_like(top, _FLOOR))
        factor = scratch.run("second", xp.multiply, factor, per_bit)
        per_odds = scratch.run("second", xp.add, factor, per_odds)
    gradient = scratch.run("first", xp.multiply, scratch.run("first", xp.exp2, bits), per_odds)
    if everywhere is not None:
        gradient = scratch.run("first", xp.add, gradient, everywhere)
    return gradient if at_label is None else backend.add_at(gradient, ids, at_label)
