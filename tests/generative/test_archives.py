import io
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

import dualutils as du
from dualutils.generative import _zips, evaluate, load_statistics, statistics
from dualutils.generative._pipeline import _decoding, _sources
from generative.material import colours, moments_of, random_images, write_folder
from support.runner import assert_close

IMAGES = random_images(11, 4, 6, 3)
MOMENTS = moments_of(colours(IMAGES)[0])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def numbered(images):
    return {f"{number:04}.png": png(image) for number, image in enumerate(images)}


def assert_all_images(path, **settings):
    result = statistics(path, **{"extractor": colours, "batch_size": 4} | settings)
    assert result.count == len(IMAGES)
    assert_close((result.mu, result.sigma), MOMENTS, rtol=1e-10, atol=0)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda name: np.save(name, IMAGES)),
        ("a.npz", lambda name: np.savez(name, np.arange(11), IMAGES)),
        ("a.npz", lambda name: np.savez_compressed(name, images=IMAGES, prompts=np.array([{}]))),
        ("a.npz", lambda name: np.savez(name, IMAGES, mu=np.zeros(3), sigma=np.eye(3))),
        ("a.npy", lambda name: np.save(name, np.asfortranarray(IMAGES))),
        ("a.npz", lambda name: np.savez_compressed(name, np.asfortranarray(IMAGES))),
        ("a.npz", lambda name: np.savez(name, IMAGES, masks=IMAGES[..., 0])),
        (
            "a.zip",
            lambda name: write_zip(
                name, {"d/": "", "d/a.npy": npy(IMAGES), "__MACOSX/d/._a.npy": "x"}
            ),
        ),
        ("a.zip", lambda name: write_zip(name, numbered(IMAGES), zipfile.ZIP_STORED)),
        ("A.ZIP", lambda name: write_zip(name, numbered(IMAGES) | {"labels.npy": npy([1])})),
        ("download", lambda name: write_zip(name, {"samples.npy": npy(IMAGES)})),
    ],
)
def test_every_kind_of_archive_is_read_in_place(tmp_path, name, save):
    save(name)
    assert_all_images(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_zip_lists_what_its_folder_would():
    wanted = ["./a.PNG", "b/c/d.JPEG", "b\\e.webp", "b.png", "é [1].jpg"]
    stray = ["b/", "b/labels.csv", "__MACOSX/b/._e.webp", ".cache\\a.png", "Thumbs.db"]
    write_zip("a.zip", dict.fromkeys(stray + wanted[::-1], b""))
    found = _sources.open_samples("images", "a.zip")
    assert [found.name(i) for i in range(len(found))] == [f"{name} in a.zip" for name in wanted]


def test_a_zip_of_mixed_sizes_scores_as_its_folder(tmp_path):
    images = [random_images(4 + i % 3, 6, 3, seed=i) for i in range(11)]
    sources = write_folder(tmp_path / "folder", images), write_zip("a.zip", numbered(images))
    a, b = (statistics(x, extractor=colours, batch_size=4) for x in sources)
    np.testing.assert_array_equal(a.sigma, b.sigma)


def test_a_saved_array_is_laid_out_as_the_samples_are(eager):
    def extractor(batch):
        assert isinstance(batch, type(eager.array(0)))
        return du.to_numpy(batch).mean(axis=(2, 3))

    nchw = IMAGES.transpose(0, 3, 1, 2)
    np.save("nhwc.npy", IMAGES)
    np.save("nchw.npy", nchw)
    assert_all_images("nchw.npy", extractor=extractor, like=eager.array(0.0))
    assert_all_images("nchw.npy", layout="NHWC")
    for name in ("nhwc.npy", "nchw.npy"):
        settings = {"num_samples": 11, "batch_size": 4, "extractor": extractor, "layout": "NCHW"}
        assert evaluate(lambda i, _: eager.array(nchw[i]), name, **settings).fid < 1e-9


def test_a_process_skips_the_rows_of_the_others():
    np.savez_compressed("a.npz", IMAGES.astype(">f4"))
    batches = [np.array([2, 3]), np.array([6, 7]), np.array([10, 0])]
    read = _sources.open_samples("images", "a.npz").read(batches)
    for indices, rows in zip(batches, read, strict=True):
        np.testing.assert_array_equal(rows, np.float32(IMAGES[indices]), strict=True)


def test_statistics_stored_beside_samples_give_the_fid_and_the_samples_give_the_rest():
    np.savez("both.npz", IMAGES, mu=MOMENTS[0] + [3, 0, 0], sigma=MOMENTS[1])
    for asked in (False, True):
        settings = {"num_samples": 11, "extractor": colours, "prdc": asked}
        result = evaluate(lambda i, _: IMAGES[i], "both.npz", **settings)
        assert result.fid == pytest.approx(9)
    assert result.prdc == (1, 1, 1, 1)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_file(tmp_path, save):
    save("large", np.zeros((1000, 64, 64, 3), np.uint8))
    (path,) = tmp_path.iterdir()
    settings = {"extractor": lambda x: x[:, 0, 0], "batch_size": 20}
    statistics(IMAGES, **settings)  # Imports.
    tracemalloc.start()
    assert statistics(path, **settings).count == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 64 * 64 * 3 / 8


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_nothing_is_unpickled(tmp_path, save):
    save("objects", np.full((2, 1, 1, 3), Trap()))
    (path,) = tmp_path.iterdir()
    with pytest.raises(ValueError, match=r"objects\.np[yz]: it holds object, not numbers"):
        statistics(path)
    path.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(NotADirectoryError, match="not a folder of images, a zip"):
        statistics(path)
    assert list(tmp_path.iterdir()) == [path]


def claiming(path, size):
    """Make every member of a zip state this size, without the cost of writing as much."""
    with zipfile.ZipFile(path, "a") as archive:
        for member in archive.infolist():
            member.file_size = size
        archive.comment = b"rewrites the directory"
    return path


@pytest.mark.parametrize(
    ("files", "read"),
    [
        (numbered(IMAGES[:2]), statistics),
        ({"arr_0.npy": npy(IMAGES)}, statistics),
        ({"arr_0.npy": npy(IMAGES), "arr_1.npy": npy([1])}, statistics),
        ({"mu.npy": npy([0.0]), "sigma.npy": npy([[1.0]])}, load_statistics),
    ],
)
def test_an_archive_that_expands_past_the_limit_is_refused_unread(monkeypatch, files, read):
    path = claiming(write_zip("large.zip", files), 2**30 + 1)
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_, **__: pytest.fail("opened a member"))
    with pytest.raises(ValueError, match=r"large\.zip: .* past the limit of 1 GiB or 250 times"):
        read(path)


def test_a_large_archive_passes_unless_it_expands_too_many_times(monkeypatch):
    monkeypatch.setattr(_zips, "FREE_BYTES", 1000)
    np.savez_compressed("photos.npz", IMAGES.repeat(9, axis=1))
    np.savez_compressed("blank.npz", np.zeros((100, 64, 64, 3), np.uint8))
    assert_all_images("photos.npz")
    with pytest.raises(ValueError, match="250 times its size"):
        statistics("blank.npz")


def test_a_member_that_understates_its_size_is_not_expanded():
    path = claiming(write_zip("a.zip", dict.fromkeys(["a.png", "b.png"], bytes(2**24))), 100)
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"a\.png in a\.zip: Bad CRC"):
        statistics(path, extractor=colours)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_large_images_are_read_a_few_at_a_time(monkeypatch, tmp_path):
    def extractor(batch):
        sizes.append(len(batch))
        return colours(batch)

    images = IMAGES.repeat(20, axis=1)
    monkeypatch.setattr(_decoding, "GROUP_BYTES", images[:3].nbytes)
    np.savez_compressed("a.npz", images)
    for path in (
        "a.npz",
        write_zip("a.zip", numbered(images)),
        write_folder(tmp_path / "a", images),
    ):
        sizes = []
        assert_all_images(path, extractor=extractor, batch_size=50)
        assert (len(sizes), max(sizes)) == (4, 3)


def test_grey_images_without_a_channel_axis_are_read():
    class Means(du.generative._networks._extractors.Extractor):
        protocol, __call__ = "means", None

        def _extract(self, batches, like):
            return (np.concatenate([x.mean(axis=(1, 2)) for x in batches]),)

    grey = IMAGES[..., 0]
    np.savez("a.npz", labels=np.arange(11), images=grey)
    for source in ("a.npz", grey, [grey[:8], grey[8:]]):
        assert_close(statistics(source, extractor=Means()).mu[0], grey.mean())
    settings = {"num_samples": 11, "extractor": lambda x: x[:, 0, :, 0]}
    assert evaluate(lambda i, _: grey[i, None], "a.npz", **settings).fid < 1e-6


def test_another_kind_of_archive_must_be_unpacked(tmp_path):
    with tarfile.open("a.tar.gz", "w:gz") as archive:
        archive.add(write_folder(tmp_path / "a", IMAGES))
    with pytest.raises(NotADirectoryError, match=r"a\.tar\.gz is not .* unpack"):
        statistics("a.tar.gz")
    with pytest.raises(ValueError, match=r"a\.tar\.gz: .* unpack"):
        evaluate(lambda i, _: IMAGES[i], "a.tar.gz")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.npy": npy(IMAGES / 255)}, "a in bad has dtype float64, .*to_uint8"),
        ({"a.npy": npy(np.int64(IMAGES))}, "has dtype int64, but stored images must be uint8"),
        ({"a.npy": npy(IMAGES[0])}, r"a in bad must be a batch .* got shape \(4, 6, 3\)"),
        ({"a.npy": npy(IMAGES[:1])}, "at least 2 samples"),
        ({"a.npy": npy(IMAGES)[:-1]}, "cut short"),
        ({"a.npy": b"<html>"}, "cannot read samples from a in bad"),
        ({"a.npy": npy(IMAGES), "b.npy": npy(IMAGES)}, r"bad has 2 arrays .* \['a', 'b'\]"),
        ({"a.npy": npy([1]), "b.npy": npy([1])}, "bad holds no samples"),
        ({"notes.txt": b""}, "bad holds no images"),
        ({}, "bad holds no images"),
    ],
)
def test_unfit_contents_are_named_before_any_weights_are_read(files, message):
    with pytest.raises(ValueError, match=message):
        statistics(write_zip("bad", files))


def test_members_that_cannot_be_read_in_bounded_memory_are_named():
    with pytest.raises(ValueError, match=r"0000\.png is compressed by bzip2"):
        statistics(write_zip("a.zip", numbered(IMAGES), zipfile.ZIP_BZIP2))
    with zipfile.ZipFile(write_zip("b.zip", numbered(IMAGES)), "a") as archive:
        archive.getinfo("0003.png").flag_bits |= 1
        archive.comment = b"rewrites the directory"
    with pytest.raises(ValueError, match=r"0003\.png is encrypted"):
        statistics("b.zip")


@pytest.mark.parametrize("files", [numbered(IMAGES[:4]), {"arr_0.npy": npy(IMAGES[:4])}])
def test_a_damaged_archive_is_an_error_that_names_it_or_reads_unchanged(tmp_path, files):
    path = write_zip(tmp_path / "damaged", files)
    whole, errors = path.read_bytes(), []
    # The directory has no checksum, so a changed name there is just another name.
    data = range(0, whole.index(b"PK\1\2"), 5)
    flipped = [whole[:i] + bytes([whole[i] ^ 0x41]) + whole[i + 1 :] for i in data]
    for content in [b"", whole[:-30], *flipped]:
        path.write_bytes(content)
        try:
            found = statistics(path, extractor=colours, progress=False)
            assert_close(found.mu, colours(IMAGES[:4])[0].mean(axis=0))
        except (NotADirectoryError, ValueError) as error:
            errors.append(str(error))
    assert len(errors) > len(flipped) // 2
    assert all(str(path) in error for error in errors)
