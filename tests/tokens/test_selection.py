import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualutils as du
from dualutils.tokens import fine_indices, regions, select_region, select_top
from support.reference import reference_cases

AWKWARD = [0.0, -0.0, 0.1, 0.2, 0.3, 1.0, -1.0, math.inf, -math.inf, math.nan, -math.nan]


def ranked(values, among):
    return sorted(among, key=lambda i: (1, 0, i) if np.isnan(values[i]) else (0, -values[i], i))


def brute_force_region(row, grid, region, count):
    height, width = grid
    cells, side = np.float32(row).reshape(grid), range(region)
    corners = [(r, c) for r in range(height - region + 1) for c in range(width - region + 1)]
    with np.errstate(all="ignore"):
        sums = [sum(sum(cells[r + a, c + b] for a in side) for b in side) for r, c in corners]
    top, left = corners[ranked(sums, range(len(sums)))[0]]
    inside = [(top + a) * width + left + b for a in side for b in side]
    beside = [i for i in range(top * width, (top + region) * width) if i not in inside]
    other_rows = [i for i in range(height * width) if i not in inside + beside]
    order = ranked(row, inside)
    return order[:count], beside + other_rows + order[count:]


def check_region(run, selection, attention, grid, region, count):
    expected = [brute_force_region(row, grid, region, count) for row in attention]
    run.check(selection.kept, [kept for kept, _ in expected], "index")
    run.check(selection.rest, [rest for _, rest in expected], "index")


@reference_cases("tokens", "select_region")
def test_reference(run, inputs, expected):
    def select(attention):
        kept, rest = select_region(attention, inputs["region"], inputs["keep"])
        return fine_indices(kept, inputs["grid"]), rest

    fine, rest = run(select, run.array(inputs["attention"]))
    run.check(fine, expected["fine_indices"], "index")
    run.check(rest, expected["rest"], "index")


@settings(max_examples=10)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 100), st.data())
@pytest.mark.slow
def test_kept_and_rest_partition_any_grid(eager, height, width, percent, data):
    region, patches = data.draw(st.integers(1, min(height, width))), height * width
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32 - 1)))
    rows = [rng.random(patches), rng.choice(AWKWARD[:6], patches), rng.choice(AWKWARD, patches)]
    attention, keep = np.float32(rows), percent / 100

    by_region = select_region(eager.array(attention), region, keep, grid=(height, width))
    by_rank = select_top(eager.array(attention), keep)
    for selection in (by_region, by_rank):
        joined = np.concatenate([du.to_numpy(part) for part in selection], axis=1)
        np.testing.assert_array_equal(np.sort(joined), [range(patches)] * 3)

    count = math.ceil(Fraction(percent, 100) * region**2)
    check_region(eager, by_region, attention, (height, width), region, count)
    order = np.array([ranked(row, range(patches)) for row in attention])
    count = math.ceil(Fraction(percent, 100) * patches)
    eager.check(by_rank.kept, order[:, :count], "index")
    eager.check(by_rank.rest, order[:, count:], "index")


@pytest.mark.slow
def test_ties_nan_and_low_precision_select_the_same_tokens_everywhere(eager, dtype):
    rng = np.random.default_rng(0)
    # Sums of tenths tie but for rounding, so any other order of addition picks other windows.
    values = rng.choice([0.1, 0.2, 0.3], (64, 30))
    values[:8] = rng.choice(AWKWARD, (8, 30))
    values[8], values[9] = math.nan, 1.0
    attention = eager.array(values, dtype)
    by_region, by_rank = eager(
        lambda a: (select_region(a, 3, 0.5, grid=(5, 6)), select_top(a, 0.2)), attention
    )
    rounded = du.to_numpy(attention).astype(np.float32)
    check_region(eager, by_region, rounded, (5, 6), 3, 5)
    eager.check(by_rank.kept, [ranked(row, range(30))[:6] for row in rounded], "index")


def test_region_equal_to_the_grid(eager):
    kept, rest = eager(lambda a: select_region(a, 2, 1.0), eager.array([[1.0, 4.0, 3.0, 2.0]]))
    eager.check(kept, [[1, 2, 3, 0]], "index")
    eager.check(rest, np.zeros((1, 0)), "index")


def test_empty_batch(run):
    def pipeline(attention, tokens):
        kept, rest = select_region(attention, 2, 0.5)
        return du.tokens.take(tokens, fine_indices(kept, 3)), rest, select_top(attention, 0.5).kept

    taken, rest, top = run(pipeline, run.array(np.zeros((0, 9))), run.array(np.zeros((0, 36, 5))))
    run.check(taken, np.zeros((0, 8, 5)))
    run.check(rest, np.zeros((0, 7)), "index")
    run.check(top, np.zeros((0, 5)), "index")


@pytest.mark.parametrize(
    ("keep", "count"),
    [(0.28, 7), (np.float32(0.28), 7), (1 - 0.72, 7), (0.280001, 8), (1e-9, 1), (1, 25)],
)
def test_kept_count_is_free_of_float_error(keep, count):
    attention = np.zeros((1, 25))
    assert select_top(attention, keep).kept.shape == (1, count)
    assert select_region(attention, 5, keep).kept.shape == (1, count)


def test_a_count_over_the_total_keeps_that_count():
    for region in range(1, 15):
        attention, counts = np.zeros((1, region**2)), range(1, region**2 + 1)
        kept = [select_region(attention, region, n / region**2).kept.shape[1] for n in counts]
        assert kept == list(counts)


@pytest.mark.parametrize(("grid", "ratio"), [((7, 7), 2), ((2, 5), 4), ((3, 1), 3), ((2, 3), 1)])
def test_fine_indices_cover_their_cells(eager, grid, ratio):
    cells = np.random.default_rng(0).integers(0, math.prod(grid), (2, 3))
    fine = np.arange(math.prod(grid) * ratio**2).reshape(grid[0], ratio, grid[1], ratio)
    expected = fine[cells // grid[1], :, cells % grid[1], :].transpose(0, 2, 3, 1).reshape(2, -1)
    eager.check(
        eager(lambda ids: fine_indices(ids, grid, ratio), eager.array(cells)), expected, "index"
    )


def test_patches_of_32_and_8_give_16_indices_a_cell(eager):
    expected = [[row * 28 + column for row in range(4, 8) for column in range(4, 8)]]
    eager.check(fine_indices(eager.array([[8]], "uint8"), 224 // 32, 32 // 8), expected, "index")


@pytest.mark.parametrize("index", [-1, 6])
def test_a_cell_outside_the_grid_raises(eager, index):
    with pytest.raises(IndexError, match=rf"indices must be in \[0, 6\), got {index}"):
        fine_indices(eager.array([[0, index]]), (2, 3))


def test_a_traced_cell_outside_the_grid_names_no_patch(traced):
    fine = traced(lambda ids: fine_indices(ids, 2), traced.array([[4, 0, -1]]))
    traced.check(fine[:, 1::3], [[0, 1, 4, 5]], "index")
    traced.check(fine < 0, [[True, False, True] * 4], "bool")


@pytest.mark.parametrize(("grid", "size"), [((7, 7), 5), ((3, 5), 2), ((4, 2), 2), ((3, 3), 3)])
def test_regions_list_every_window_in_order(grid, size):
    inside, outside = regions(grid, size)
    cells = np.arange(math.prod(grid)).reshape(grid)
    windows = np.lib.stride_tricks.sliding_window_view(cells, (size, size)).reshape(-1, size**2)
    np.testing.assert_array_equal(inside, windows, strict=True)
    for window, others in zip(inside, outside, strict=True):
        kept, rest = brute_force_region(np.isin(cells, window).ravel() * 1.0, grid, size, size**2)
        assert (kept, rest) == (window.tolist(), others.tolist())


def test_regions_are_built_once_and_cannot_be_spoiled():
    assert regions(7, 5).inside is regions([7, 7], 5).inside
    with pytest.raises(ValueError, match="read-only"):
        regions(7, 5).outside[0, 0] = 0


@pytest.mark.parametrize(
    ("shape", "arguments", "error", "message"),
    [
        ((2, 50), {}, ValueError, r"50 entries.*square grid.*class token.*attention\[:, 1:\]"),
        ((2, 17), {"grid": (3, 4)}, ValueError, r"3 x 4 grid.*class token.*attention\[:, 5:\]"),
        ((2, 9), {"grid": 4}, ValueError, "9 entries.*4 x 4 grid"),
        ((2, 12), {"grid": (2, 6)}, ValueError, "region must fit the 2 x 6 grid, got 3"),
        ((2, 9), {"region": 0}, ValueError, "region must be at least 1"),
        ((2, 9), {"region": 2.0}, TypeError, "region must be an integer"),
        ((2, 9), {"grid": (1, 3, 3)}, ValueError, "grid must be a side or"),
        ((2, 9), {"grid": 3.0}, TypeError, "grid must be an integer"),
        ((2, 3, 3), {}, ValueError, r"attention must have shape \(batch, patches\)"),
        ((2, 0), {}, ValueError, "at least one patch"),
    ],
)
def test_bad_regions(eager, shape, arguments, error, message):
    with pytest.raises(error, match=message):
        select_region(eager.array(np.zeros(shape)), **{"region": 3, "keep": 0.5, **arguments})


@pytest.mark.parametrize("keep", [0, -0.5, 1.01, 88, math.nan])
def test_bad_keep(keep):
    for select in (select_top, lambda attention, keep: select_region(attention, 2, keep)):
        with pytest.raises(ValueError, match=r"keep must be a finite number in \(0, 1\]"):
            select(np.zeros((1, 4)), keep)


def test_bad_grid_arguments():
    with pytest.raises(ValueError, match="size must fit the 3 x 3 grid"):
        regions(3, 4)
    with pytest.raises(ValueError, match="ratio must be at least 1"):
        fine_indices([[0]], 3, 0)
    with pytest.raises(TypeError, match="indices must have a dtype that is integer"):
        fine_indices([[0.0]], 3)


def test_operations_of_select_region_on_an_accelerator(gpu):
    import torch

    from support.gpu import costs

    attention = torch.rand(4, 49).to(gpu)
    launches = costs(lambda: select_region(attention, 5, 0.8)).launches
    assert len(launches) <= 27, launches
