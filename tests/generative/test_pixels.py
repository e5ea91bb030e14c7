import numpy as np
import pytest
from PIL import Image

import dualutils as du
from dualutils.generative import image_grid, save_image_grid, to_uint8
from generative.material import random_images
from support import meshes


def test_every_level_survives_a_round_trip(run):
    levels = np.arange(256)
    run.check(run(to_uint8, run.array(levels / 127.5 - 1)), levels, "uint8")
    from_unit = run(lambda x: to_uint8(x, value_range=(0, 1)), run.array(levels / 255))
    run.check(from_unit, levels, "uint8")


def test_values_out_of_range_saturate_and_nan_is_black(run):
    x = run.array([-3.0, -1.01, 1.01, 3.0, 1e30, np.inf, -np.inf, np.nan])
    run.check(run(to_uint8, x), [0, 0, 255, 255, 255, 255, 0, 0], "uint8")


def test_narrow_floats_are_rounded_as_in_float32(eager, dtype):
    x = eager.array(np.random.RandomState(0).uniform(-1.1, 1.1, 4000), dtype)
    exact = np.clip(127.5 * du.to_numpy(x).astype(np.float64) + 128, 0, 255)
    eager.check(to_uint8(x), exact.astype(np.uint8), "uint8")


def test_uint8_passes_through_and_other_integers_are_refused(eager):
    eager.check(to_uint8(eager.array([0, 7, 255], "uint8")), [0, 7, 255], "uint8")
    with pytest.raises(TypeError, match=r"images must be uint8 or floating-point, got .*int32"):
        to_uint8(eager.array([1], "int32"))


@pytest.mark.parametrize("value_range", [(1, 0), (0, 0), (0,), "unit", (0, np.nan)])
def test_bad_value_range(value_range):
    with pytest.raises((TypeError, ValueError), match="value_range"):
        to_uint8([0.0], value_range=value_range)


@meshes.every_style
@pytest.mark.slow
def test_to_uint8_on_a_mesh(style):
    levels = random_images(8, 3, 2, 2)
    x = (levels / 127.5 - 1).astype(np.float32)
    result = meshes.run_sharded(style, lambda _, x: to_uint8(x), (), x, per_sample=True)
    np.testing.assert_array_equal(result, levels, strict=True)


def grid_by_loop(images, columns):
    count, height, width, channels = images.shape
    grid = np.zeros((-(-count // columns) * height, columns * width, channels), images.dtype)
    for number, image in enumerate(images):
        top, left = number // columns * height, number % columns * width
        grid[top : top + height, left : left + width] = image
    return grid


def test_grid_in_both_layouts(run):
    images = random_images(5, 4, 6, 3)
    run.check(run(image_grid, run.array(images)), grid_by_loop(images, 3), "uint8")
    channels_first = run(lambda x: image_grid(x, 5), run.array(images.transpose(0, 3, 1, 2)))
    run.check(channels_first, grid_by_loop(images, 5).transpose(2, 0, 1), "uint8")


def test_a_layout_that_cannot_be_inferred_must_be_given(eager):
    images = random_images(2, 3, 5, 3)
    with pytest.raises(ValueError, match=r"\(2, 3, 5, 3\) could be NCHW or NHWC; pass layout="):
        image_grid(eager.array(images))
    eager.check(image_grid(eager.array(images), layout="NHWC"), grid_by_loop(images, 2), "uint8")


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((3, 8, 8), {}, r"got shape \(3, 8, 8\)"),
        ((2, 8, 8, 4), {}, "1 or 3 channels"),
        ((2, 8, 8, 3), {"layout": "NCHW"}, "NCHW layout"),
        ((2, 8, 8, 3), {"layout": "HWC"}, "layout must be one of"),
        ((0, 8, 8, 3), {}, "at least one image"),
        ((2, 8, 8, 3), {"columns": 0}, "columns"),
    ],
)
def test_bad_grids(shape, settings, message):
    with pytest.raises(ValueError, match=message):
        image_grid(np.zeros(shape), **settings)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_saved_grid_holds_the_pixels_and_black_spare_cells(eager, tmp_path, channels):
    images, path = random_images(3, 4, 6, channels), tmp_path / "new" / "grid.PNG"
    save_image_grid(eager.array(images.transpose(0, 3, 1, 2) / 127.5 - 1), path)
    np.testing.assert_array_equal(Image.open(path), grid_by_loop(images, 2).squeeze())


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
def test_a_grid_finds_the_range_of_its_floats(eager, tmp_path, low, high):
    images = random_images(4, 4, 6, 3)
    save_image_grid(eager.array(low + images / 255 * (high - low)), tmp_path / "grid.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "grid.png"), grid_by_loop(images, 2))


def test_an_overshoot_is_clipped_but_another_scale_is_refused(eager, tmp_path):
    wild, path = np.float32(3 * np.random.RandomState(0).randn(4, 4, 6, 3)), tmp_path / "grid.png"
    save_image_grid(eager.array(wild), path)
    np.testing.assert_array_equal(Image.open(path), grid_by_loop(to_uint8(wild), 2))
    with pytest.raises(ValueError, match="pass their value_range"):
        save_image_grid(eager.array(1e4 * np.abs(wild)), path)
    with pytest.raises(ValueError, match=r"pass value_range=\(0, 255\)"):
        to_uint8(np.float32(random_images(9)))


def test_saving_needs_an_image_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"image suffix.*grid\.txt"):
        save_image_grid(random_images(1, 4, 4, 3), tmp_path / "grid.txt")
    assert list(tmp_path.iterdir()) == []
