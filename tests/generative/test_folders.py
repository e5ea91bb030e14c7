import re
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

import dualutils as du
from dualutils.generative import statistics
from dualutils.generative._pipeline import _decoding, _folders
from generative.material import colours, moments_of, random_images, write_folder
from support.runner import assert_close

RGB = random_images(6, 8, 3)
GREY = RGB[..., :1].repeat(3, axis=-1)


def on_white(colour, alpha):
    return np.rint(255 + (colour - 255.0) * alpha.reshape(6, 8, 1) / 255)


def read_image(path):
    return next(_decoding.decode_in_groups(lambda _: path.read_bytes(), lambda _: path, [0]))[0]


def saved(path, image, **options):
    image.save(path, **options)
    return read_image(path)


def palette_image():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("rgb.png", Image.fromarray(RGB), {}, RGB),
        ("rgb.bmp", Image.fromarray(RGB), {}, RGB),
        ("rgb.webp", Image.fromarray(RGB), {"lossless": True}, RGB),
        ("jpeg-name.jpg", Image.fromarray(RGB), {"format": "PNG"}, RGB),
        ("grey.png", Image.fromarray(RGB[..., 0]), {}, GREY),
        ("grey-alpha.png", Image.fromarray(RGB[..., :2]), {}, on_white(GREY, RGB[..., 1])),
        ("one-bit.png", Image.fromarray(RGB[..., 0] > 99), {}, (GREY > 99) * 255),
        (
            "rgba.png",
            Image.fromarray(np.dstack([RGB, RGB[..., 0]])),
            {},
            on_white(RGB, RGB[..., 0]),
        ),
        ("palette.png", palette_image(), {}, RGB),
        (
            "palette-alpha.png",
            palette_image(),
            {"transparency": bytes(range(48))},
            on_white(RGB, np.arange(48)),
        ),
        (
            "keyed.png",
            Image.fromarray(np.zeros((6, 8), np.uint16)),
            {"transparency": 0},
            GREY | 255,
        ),
        ("rgb.tga", Image.fromarray(RGB), {}, RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        ("16-bit.png", Image.fromarray(RGB[..., 0] * np.uint16(257)), {}, GREY),
        ("16-bit.tif", Image.fromarray((RGB[..., 0] * np.uint16(257)).astype(">u2")), {}, GREY),
        ("16-bit.pgm", Image.fromarray(RGB[..., 0] * np.uint16(257)), {}, GREY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_file_becomes_rgb(tmp_path, name, image, options, expected):
    decoded = saved(tmp_path / name, image, **options)
    np.testing.assert_array_equal(decoded, expected.astype(np.uint8), strict=True)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_colours(tmp_path, mode):
    image = Image.new("RGB", (16, 16), (200, 40, 90)).convert(mode)
    decoded = saved(tmp_path / "flat.jpg", image, quality=95)
    np.testing.assert_allclose(decoded, np.broadcast_to((200, 40, 90), (16, 16, 3)), atol=2)


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp", "photo.tif"])
def test_exif_rotation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    stored = saved(tmp_path / name, Image.fromarray(RGB))
    upright = saved(tmp_path / name, Image.fromarray(RGB), exif=exif)
    np.testing.assert_array_equal(upright, np.rot90(stored, -1))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_an_uncompressed_grey_tiff_is_turned_upright(tmp_path, orientation, scale):
    turns = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1]]
    turns += [np.swapaxes(turns[i], 0, 1) for i in (0, 3, 2, 1)]
    image = Image.fromarray(RGB[..., 0] * scale)
    decoded = saved(tmp_path / "scan.tif", image, tiffinfo={0x0112: orientation})
    np.testing.assert_array_equal(decoded, turns[orientation - 1])


@pytest.mark.parametrize(("suffix", "scale"), [("png", 1), ("png", 16), ("tif", 16), ("pgm", 1)])
def test_16_bit_files_that_use_few_of_them_are_refused(tmp_path, suffix, scale):
    (folder := tmp_path / "scans").mkdir()
    for name in "ab":
        Image.fromarray(RGB[..., 0] * np.uint16(scale)).save(folder / f"{name}.{suffix}")
    for path in (folder, shutil.make_archive(folder, "zip", folder)):
        with pytest.raises(ValueError, match=rf"b\.{suffix}.* would be read as black"):
            statistics(path, extractor=colours)
    # Beside one that fills its range, they are just dark.
    Image.fromarray(RGB[..., 0] * np.uint16(257)).save(folder / f"c.{suffix}")
    assert statistics(folder, extractor=lambda x: x[:, 0, :1, 0], batch_size=1).count == 3


def write_tiff(path, data, bits, *, sample_format=1, photometric=1):
    """A grey image of one row of two pixels, in depths that Pillow reads but does not write."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 279: len(data)}
    tags[339] = sample_format
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 16) + data.ljust(8, b"\0") + struct.pack("<H", len(tags))
    path.write_bytes(head + entries + bytes(4))
    return path


@pytest.mark.parametrize(
    ("data", "bits", "photometric", "expected"),
    [(b"\xff\xf8\x00", 12, 1, [255, 128]), (b"\xff\xff\x00\x10", 16, 0, [0, 239])],
)
def test_a_tiff_is_scaled_by_its_true_depth(tmp_path, data, bits, photometric, expected):
    path = write_tiff(tmp_path / "scan.tif", data, bits, photometric=photometric)
    assert read_image(path)[0, :, 0].tolist() == expected


@pytest.mark.parametrize("dtype", ["<u4", "<i4", "<i2", "i1", "<f4"])
def test_a_tiff_of_unknown_range_is_refused_by_name(tmp_path, dtype):
    pixels = np.array([0, 127], dtype)
    kind = "uif".index(pixels.dtype.kind) + 1
    path = write_tiff(
        tmp_path / "scan.tif", pixels.tobytes(), 8 * pixels.itemsize, sample_format=kind
    )
    with pytest.raises(ValueError, match=r"scan\.tif: .* their range is unknown"):
        read_image(path)


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp"])
def test_malformed_exif_does_not_spoil_a_sound_photo(tmp_path, name):
    turn_clockwise = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    tags = b"II*\0" + struct.pack("<IH", 8, 2) + turn_clockwise + resolution_as_text + bytes(4)
    stored = saved(tmp_path / name, Image.fromarray(RGB))
    for exif, expected in [(tags, np.rot90(stored, -1)), (b"nonsense", stored)]:
        decoded = saved(tmp_path / name, Image.fromarray(RGB), exif=b"Exif\0\0" + exif)
        np.testing.assert_array_equal(decoded, expected)


def test_listing_a_folder_as_people_have_them(tmp_path):
    wanted = ["a.PNG", "b/c/d.JPEG", "b/e.webp", "f.png/g.Bmp", "é [1].jpg"]
    stray = [".DS_Store", "Thumbs.db", "b/labels.csv", "__MACOSX/._a.png", ".cache/a.png"]
    root = tmp_path / ".data"
    for name in wanted + stray:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "b" / "loop").symlink_to(root)
    (root / "z").symlink_to(write_folder(tmp_path / "elsewhere", [RGB]))
    found = [path.relative_to(root).as_posix() for path in _folders.Folder(root).files]
    assert found == [*wanted[:4], "z/0000.png", wanted[4]]


def test_a_link_does_not_count_images_twice(tmp_path):
    root = tmp_path / "run"
    write_folder(root / "ep20", [RGB, RGB])
    write_folder(root / ".hidden", [RGB])
    outside = write_folder(tmp_path / "outside", [RGB])
    links = {"best": "ep20", "latest": "ep20", "last.png": "ep20/0001.png", "shown": ".hidden"}
    for name, target in (links | {"x": outside, "y": outside}).items():
        (root / name).symlink_to(target)
    (tmp_path / "alias").symlink_to(root)
    for given in (root, tmp_path / "alias"):
        found = [path.relative_to(given).as_posix() for path in _folders.Folder(given).files]
        assert found == ["ep20/0000.png", "ep20/0001.png", "shown/0000.png", "x/0000.png"]


@pytest.mark.parametrize("batch_size", [1, 4, 50])
def test_statistics_of_mixed_sizes(tmp_path, batch_size):
    images = [random_images(4 + i % 3, 6, 3, seed=i) for i in range(11)]
    result = statistics(write_folder(tmp_path, images), extractor=colours, batch_size=batch_size)
    features = np.concatenate([colours(image[None])[0] for image in images])
    assert result.count == 11
    assert_close((result.mu, result.sigma), moments_of(features), rtol=1e-10, atol=0)


def test_colours_under_transparent_pixels_do_not_count(tmp_path):
    images = random_images(6, 4, 4, 4)
    images[:, :2, :, 3] = 0
    a = statistics(write_folder(tmp_path / "a", images), extractor=colours)
    images[:, :2, :, :3] = 7
    b = statistics(write_folder(tmp_path / "b", images), extractor=colours)
    np.testing.assert_array_equal(a.mu, b.mu)


def test_no_format_that_pillow_writes_for_photos_is_skipped(tmp_path):
    suffixes = ["png", "tga", "TGA", "pcx", "ppm", "pnm", "sgi", "dds", "dib", "jp2"]
    for number, suffix in enumerate(suffixes):
        Image.fromarray(RGB).save(tmp_path / f"{number}.{suffix}")
    result = statistics(tmp_path, extractor=colours)
    assert result.count == len(suffixes)
    assert_close(result.mu, RGB.mean(axis=(0, 1)))


def test_a_function_gets_the_layout_and_backend_asked_for(eager, tmp_path):
    images = random_images(5, 4, 6, 3)

    def extractor(batch):
        eager.check(batch, images.transpose(0, 3, 1, 2), "uint8")
        return batch[:, :, 0, 0]

    folder, expected = write_folder(tmp_path, images), images[:, 0, 0].mean(axis=0)
    result = statistics(folder, extractor=extractor, layout="NCHW", like=eager.array(0.0))
    np.testing.assert_allclose(result.mu, expected)
    with du.use_backend(eager.backend):
        np.testing.assert_allclose(
            statistics(folder, extractor=extractor, layout="NCHW").mu, expected
        )


def test_a_function_that_does_not_resize_is_told_to(tmp_path):
    write_folder(tmp_path, [RGB, RGB[:4]])
    with pytest.raises(ValueError, match=r"\[96, 144\] features .* it must resize them"):
        statistics(tmp_path, extractor=lambda x: x.reshape(len(x), -1))


@pytest.mark.parametrize("damage", ["empty", "text", "cut", "dangling", "float"])
def test_a_broken_image_is_named(tmp_path, damage):
    path = write_folder(tmp_path, random_images(3, 32, 32, 3)) / "0001.png"
    if damage == "dangling":
        path.unlink()
        path.symlink_to(tmp_path / "moved")
    elif damage == "float":
        Image.fromarray(np.ones((4, 4), np.float32)).save(path, "TIFF")
    else:
        path.write_bytes({"empty": b"", "text": b"<html>", "cut": path.read_bytes()[:900]}[damage])
    with pytest.raises(ValueError, match=f"cannot read the image {re.escape(str(path))}"):
        statistics(tmp_path, extractor=colours)


def test_folders_without_enough_images_are_named(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))} holds no images"):
        statistics(tmp_path)
    with pytest.raises(ValueError, match=r"holds only 0000\.png"):
        statistics(write_folder(tmp_path, [RGB]))
    with pytest.raises(FileNotFoundError, match="absent"):
        statistics(tmp_path / "absent")
    with pytest.raises(NotADirectoryError, match=r"notes\.txt"):
        statistics(tmp_path / "notes.txt")
