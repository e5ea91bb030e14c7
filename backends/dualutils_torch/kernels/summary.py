"""The summary in one read of the logits, and its gradient in one read and one write.

`dualutils._core.logits.reference` defines both. Offsets are 64-bit, all arithmetic is float32,
and the logits of a row that is masked, or whose label is no class, are never read.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Value: TypeAlias = tl.tensor
"""A pointer, a number or a block of them. An optional array is None where it is absent."""

_LN2 = tl.constexpr(0.6931471805599453)
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # It stands for -inf where 0 * -inf would be NaN.


@triton.jit
def _read_rows(
    block: Value,
    rows: Value,
    classes: Value,
    labels: Value,
    mask: Value,
    temperature: Value,
    ROWS: tl.constexpr,
) -> tuple[Value, ...]:
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    counted = row < rows
    if mask is not None:
        counted &= tl.load(mask + row, counted, other=0) != 0
    label = tl.load(labels + row, counted, other=0)
    live = counted & (label >= 0) & (label < classes)
    inverse = tl.full([ROWS], 1.0, tl.float32)
    if temperature is not None:
        inverse /= tl.load(temperature + row, live, other=1.0).to(tl.float32)
    return row, counted, live, tl.where(live, label, 0).to(tl.int32), inverse


@triton.jit
def _load_tile(start: Value, column: Value, class_stride: Value, wanted: Value) -> Value:
    x = tl.load(start[:, None] + column.to(tl.int64) * class_stride, wanted, other=float("-inf"))
    return x.to(tl.float32)


@triton.jit
def _store(
    field: Value, row: Value, rows: Value, counted: Value, live: Value, value: Value, blank: Value
) -> None:
    tl.store(field + row, tl.where(live, value, tl.where(counted, blank, 0)), row < rows)


@triton.jit
def _reduce_tile(
    start: Value, first: Value, classes: Value, class_stride: Value, live: Value,
    label: Value, at_label: Value, top: Value, scale: Value,
    COLUMNS: tl.constexpr, PLAIN: tl.constexpr,
) -> tuple[Value, ...]:  # fmt: skip
    """A `PLAIN` tile is whole and lacks the label, which saves a third of the instructions."""
    column = first + tl.arange(0, COLUMNS)[None, :]
    if PLAIN:
        inside, position = tl.zeros([1, 1], tl.int32) == 0, first
    else:
        inside, position = column < classes, column
    x = _load_tile(start, column, class_stride, live[:, None] & inside)

    # After the label, only the next float up or more is ahead of it.
    pattern = tl.where(at_label == 0, 0.0, at_label).to(tl.int32, bitcast=True)
    next_up = (pattern + tl.where(pattern < 0, -1, 1)).to(tl.float32, bitcast=True)
    is_ahead = x >= tl.where(position < label[:, None], at_label[:, None], next_up[:, None])
    highest = tl.max(x if PLAIN else tl.where(column == label[:, None], float("nan"), x), 1)
    top = tl.where(highest > top, highest, top)
    gaps = x - top[:, None]
    odds = tl.exp2(gaps * scale[:, None])
    return (
        tl.sum(is_ahead.to(tl.float32), 1).to(tl.int32), highest, top,
        tl.sum(odds, 1), tl.sum(odds * tl.maximum(gaps, _LOWEST), 1), tl.sum(odds * odds, 1),
        tl.sum(tl.where(inside, gaps, 0.0), 1), tl.sum(tl.where(inside, x, 0.0), 1),
    )  # fmt: skip


@triton.jit
def summarize_rows(
    logits: Value, rows: Value, inner: Value, classes: Value, outer_stride: Value,
    inner_stride: Value, class_stride: Value,
    labels: Value, mask: Value, temperature: Value,
    log_prob: Value, logsumexp: Value, entropy: Value, mean_log_prob: Value, confidence: Value,
    sum_of_squares: Value, sum_of_logits: Value, margin: Value,
    predicted: Value, rank: Value, rival: Value, label_out: Value, top_out: Value, total_out: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, counted, live, label, inverse = _read_rows(
        tl.program_id(0), rows, classes, labels, mask, temperature, ROWS
    )
    start = logits + row // inner * outer_stride + row % inner * inner_stride
    at_label = tl.load(start + label.to(tl.int64) * class_stride, live, other=0.0).to(tl.float32)
    scale, lanes = inverse / _LN2, tl.arange(0, COLUMNS)[None, :]

    # A finite start, so that a first tile of -inf alone does not give -inf - -inf.
    top = tl.maximum(at_label, _LOWEST)
    total = tl.zeros([ROWS], tl.float32)
    weighted, squares, all_gaps, all_logits = total, total, total, total
    ahead = tl.zeros([ROWS], tl.int32)
    best, best_tile = total + float("nan"), ahead  # A maximum skips NaN, so it stands for none.
    first = 0
    own, end = tl.max(label), tl.max(tl.where(live, classes, 0))
    plain_end = end if ROWS == 1 else 0 * end
    while first < end:
        if (plain_end >= first + COLUMNS) & ((own < first) | (own >= first + COLUMNS)):
            tile = _reduce_tile(
                start,
                first,
                classes,
                class_stride,
                live,
                label,
                at_label,
                top,
                scale,
                COLUMNS,
                True,
            )
        else:
            tile = _reduce_tile(
                start,
                first,
                classes,
                class_stride,
                live,
                label,
                at_label,
                top,
                scale,
                COLUMNS,
                False,
            )
        more_ahead, highest, new_top, odds, odds_by_gaps, odds_squared, gaps, values = tile
        better = (highest > best) | (best != best)
        best, best_tile = tl.where(better, highest, best), tl.where(better, first, best_tile)

        # The sums so far move from the old top to the new one.
        drop, top = tl.maximum(top - new_top, _LOWEST), new_top
        shrink = tl.exp2(drop * scale)
        weighted = weighted * shrink + drop * shrink * total + odds_by_gaps
        total = total * shrink + odds
        squares = squares * shrink * shrink + odds_squared
        all_gaps += drop * first + gaps
        all_logits += values
        ahead += more_ahead
        first += COLUMNS

    # To read the rival's tile again costs less than to carry an index beside every maximum.
    column = best_tile[:, None] + lanes
    wanted = live[:, None] & (column < classes)
    matches = _load_tile(start, column, class_stride, wanted) == best[:, None]
    other = tl.min(tl.where(matches & wanted & (column != label[:, None]), column, classes), 1)
    ahead = tl.where(at_label == at_label, ahead, classes)
    best = tl.where(best == best, best, float("-inf"))

    total = tl.where(total > 0, total, float("nan"))  # Every class is ruled out.
    log_total, share = tl.log(total), tl.div_rn(tl.full([ROWS], 1.0, tl.float32), total)
    nan = tl.full([ROWS], float("nan"), tl.float32)
    _store(log_prob, row, rows, counted, live, (at_label - top) * inverse - log_total, nan)
    _store(logsumexp, row, rows, counted, live, top * inverse + log_total, nan)
    _store(entropy, row, rows, counted, live, log_total - weighted * share * inverse, nan)
    _store(mean_log_prob, row, rows, counted, live, all_gaps * inverse / classes - log_total, nan)
    _store(confidence, row, rows, counted, live, share, nan)
    _store(sum_of_squares, row, rows, counted, live, squares * share * share, nan)
    _store(sum_of_logits, row, rows, counted, live, all_logits, nan)
    _store(margin, row, rows, counted, live, (at_label - best) * inverse, nan)
    _store(predicted, row, rows, counted, live, tl.where(ahead == 0, label, other), classes)
    _store(rank, row, rows, counted, live, ahead, classes)
    _store(rival, row, rows, counted, live, other, classes)
    _store(label_out, row, rows, counted, live, label, classes)
    _store(top_out, row, rows, counted, live, top, nan)
    _store(total_out, row, rows, counted, live, total, nan)


@triton.jit
def _upstream(gradient: Value, row: Value, live: Value, inverse: Value) -> Value:
    if gradient is not None:
        value = tl.load(gradient + row, live, other=0.0).to(tl.float32) * inverse
    else:
        value = tl.zeros_like(inverse)
    return value[:, None]


@triton.jit
def write_gradient(
    logits: Value, rows: Value, inner: Value, classes: Value, outer_stride: Value,
    inner_stride: Value, class_stride: Value,
    labels: Value, mask: Value, temperature: Value, entropy: Value, top: Value, total: Value,
    of_log_prob: Value, of_logsumexp: Value, of_entropy: Value, of_mean_log_prob: Value,
    gradient: Value, new_outer_stride: Value, new_inner_stride: Value, new_class_stride: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(classes, COLUMNS)
    row, _, live, label, inverse = _read_rows(
        tl.program_id(0) // tiles, rows, classes, labels, mask, temperature, ROWS
    )
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = logits + row // inner * outer_stride + row % inner * inner_stride
    x = _load_tile(start, column, class_stride, live[:, None] & (column < classes))

    a = _upstream(of_log_prob, row, live, inverse)
    m = _upstream(of_mean_log_prob, row, live, inverse)
    factor = _upstream(of_logsumexp, row, live, inverse) - a - m
    row_total = tl.load(total + row, live, other=1.0)[:, None]
    bits = (x - tl.load(top + row, live, other=0.0)[:, None]) * (inverse / _LN2)[:, None]
    if of_entropy is not None:
        offset = tl.load(entropy + row, live, other=0.0)[:, None] - tl.log(row_total)
        # Far below the smallest float32, this floor only keeps out 0 * -inf.
        surprise = tl.maximum(bits, -2000.0) * _LN2 + offset
        factor -= _upstream(of_entropy, row, live, inverse) * surprise
    result = tl.exp2(bits) * (1.0 / row_total) * factor + m / classes
    result += tl.where(column == label[:, None], a, 0.0)

    start = gradient + row // inner * new_outer_stride + row % inner * new_inner_stride
    target = start[:, None] + column.to(tl.int64) * new_class_stride
    tl.store(target, result, (row < rows)[:, None] & (column < classes))
