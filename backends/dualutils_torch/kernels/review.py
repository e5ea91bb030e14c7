"""The curriculum's review in one launch. `dualutils.curriculum._review` defines it.

The host cannot know when an epoch has ended without waiting, so every step runs the review. In
torch's own operations that is a hundred launches on single numbers.
"""

import triton
import triton.language as tl

from dualutils_torch.kernels.summary import Value


@triton.jit
def _lowest_mean(holding: Value, lowest: Value, now: Value, last: Value) -> Value:
    return tl.where(holding, tl.minimum(lowest, (now + last) / 2), lowest)


@triton.jit
def review(
    histograms: Value, status: Value, history: Value,
    size: Value, held_out: Value, release: Value, stretch: Value,
    lead_needed: Value, errors: Value, pace: Value, clear_gap: Value, settled: Value,
    most_if_late: Value, mostly_wrong: Value, still_contradicted: Value, most_wrong: Value,
    extra: Value, many_held: Value, top_log_margin: Value, bins_per_log_margin: Value,
    nobody: Value, BINS: tl.constexpr, HISTORY: tl.constexpr,
) -> None:  # fmt: skip
    """One program, which writes over the three tables once it has read them."""
    bins = tl.arange(0, BINS)
    held, trained = histograms + 4 * bins, histograms + 4 * (BINS + bins)
    held_counts, trained_counts = tl.load(held), tl.load(trained)
    held_count, trained_count = tl.sum(held_counts), tl.sum(trained_counts)
    if held_count + trained_count >= size:
        old_epoch = tl.load(status)
        epoch = old_epoch + tl.div_rn(held_count + trained_count, size + 0 * held_count)
        holding, count = held_count > 0, tl.maximum(held_count, 1.0)
        trained_count, wrong = tl.maximum(trained_count, 1.0), tl.load(held + 1)
        error, held_miss = tl.sum(wrong) / count, tl.sum(tl.load(held + 2)) / count
        noise = tl.sum(tl.load(held + 3)) / count
        trained_miss = tl.sum(tl.load(trained + 2)) / trained_count

        room = tl.maximum(count / 2 - tl.cumsum(held_counts, 0) + held_counts, 0.0)
        sure_wrong = tl.minimum(room, held_counts) * wrong / tl.maximum(held_counts, 1.0)
        sure_error = tl.sum(sure_wrong) / (count / 2)
        share = _lowest_mean(holding, tl.load(status + 5), sure_error, tl.load(status + 8))
        least = _lowest_mean(holding, tl.load(status + 7), error, tl.load(status + 9))
        early_share = tl.where(epoch <= release / 2, share, tl.load(status + 6))

        lead, least_lead = pace * held_miss - trained_miss, tl.load(status + 10)
        leads = lead - least_lead > lead_needed + errors * tl.sqrt(noise / count)
        is_sure = (count >= many_held) | ((held_miss - trained_miss) * tl.sqrt(count) > clear_gap)
        is_late = (epoch >= release) & is_sure & (share > settled * early_share)
        is_late &= share < most_if_late
        memorises = tl.where(holding & (leads | is_late), 1.0, tl.load(status + 3))

        negative = bins < BINS - 1
        below = tl.where(negative, tl.cumsum(trained_counts, 0) / trained_count, 0.0)
        is_noise = (least <= mostly_wrong) | (tl.max(below) >= still_contradicted * share)
        acts = (memorises > 0) & is_noise & (share > 0) & (share < most_wrong)
        dropped = tl.where(negative & (below <= tl.where(acts, extra * share, -1.0)), 1.0, 0.0)
        edge, left_out = tl.sum(dropped) / bins_per_log_margin, tl.max(below * dropped)
        began = tl.load(status + 4)

        tl.debug_barrier()  # Every thread has read the old values.
        tl.store(status, epoch)
        tl.store(status + 1, tl.where(acts, -tl.exp(top_log_margin - edge), nobody))
        tl.store(status + 2, 1 / ((1 - left_out) * tl.where(epoch < release, 1 - held_out, 1.0)))
        tl.store(status + 3, memorises)
        tl.store(status + 4, tl.where((began == 0) & (left_out > 0), epoch, began))
        tl.store(status + 5, share)
        tl.store(status + 6, early_share)
        tl.store(status + 7, least)
        tl.store(status + 8, sure_error)
        tl.store(status + 9, error)
        tl.store(status + 10, tl.minimum(least_lead, lead))
        place = tl.div_rn(old_epoch, stretch + 0 * old_epoch).to(tl.int32)
        row = history + 5 * tl.minimum(place, HISTORY - 1)
        tl.store(row, epoch)
        tl.store(row + 1, 1 - trained_miss)
        tl.store(row + 2, tl.where(holding, 1 - held_miss, 0.0))
        tl.store(row + 3, share)
        tl.store(row + 4, left_out)
        tl.store(histograms + tl.arange(0, 8 * BINS), 0.0)
