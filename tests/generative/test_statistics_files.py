import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

from dualutils.generative import Statistics, load_statistics, save_statistics

MU, SIGMA = np.array([0.1, 0.2]), np.array([[2.0, 0.3], [0.3, 1.0]])


def test_round_trip_and_what_other_tools_see(tmp_path):
    path = tmp_path / "new" / "real.npz"
    save_statistics(path, Statistics(MU, SIGMA, 2**40, "naïve/weights=1"))
    loaded = load_statistics(str(path))
    assert (loaded.count, loaded.protocol) == (2**40, "naïve/weights=1")
    with np.load(path, allow_pickle=False) as archive:
        assert sorted(archive) == ["count", "mu", "protocol", "sigma"]
        for mu, sigma in [(loaded.mu, loaded.sigma), (archive["mu"], archive["sigma"])]:
            np.testing.assert_array_equal(mu, MU, strict=True)
            np.testing.assert_array_equal(sigma, SIGMA, strict=True)


@pytest.mark.parametrize(("name", "layout"), [("0.2.0", None), ("with-layout", "NCHW")])
def test_stored_files_open(name, layout):
    loaded = load_statistics(Path(__file__).parents[1] / "data" / f"statistics-{name}.npz")
    assert (loaded.count, loaded.protocol, loaded.layout) == (100, "colours", layout)
    np.testing.assert_array_equal(loaded.mu, MU, strict=True)
    np.testing.assert_array_equal(loaded.sigma, SIGMA, strict=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, np.zeros((2, 4, 4, 3), np.uint8)),
        lambda file: np.savez(file, np.zeros((2, 4, 4, 3), np.uint8), mu=MU, sigma=SIGMA),
        lambda file: np.save(file, np.zeros((2, 4, 4, 3), np.uint8)),
    ],
)
def test_only_statistics_or_an_empty_file_are_replaced(tmp_path, write):
    with (path := tmp_path / "train.npz").open("wb") as file:
        write(file)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="would destroy; choose another path"):
        save_statistics(path, (MU, SIGMA))
    assert path.read_bytes() == before
    path.write_bytes(b"")
    for count in (2, 3):
        save_statistics(path, Statistics(MU, SIGMA, count, "colours", "NCHW"))
    assert load_statistics(path).count == 3


def test_a_pair_is_saved_under_exactly_the_name_given(tmp_path):
    save_statistics(tmp_path / "real", (MU, SIGMA))
    assert load_statistics(tmp_path / "real").count is None


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", ["<f8", "<f4", ">f8"])
def test_files_of_other_tools_load(tmp_path, save, stored):
    extras = {"mu_s": np.zeros(5), "notes": np.array({"pickled": True})}
    save(tmp_path / "theirs.npz", mu=MU.astype(stored), sigma=SIGMA.astype(stored), **extras)
    loaded = load_statistics(tmp_path / "theirs.npz")
    assert (loaded.count, loaded.protocol) == (None, None)
    np.testing.assert_array_equal(loaded.sigma, np.float64(SIGMA.astype(stored)), strict=True)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"m": MU, "s": SIGMA}, r"lacks mu and sigma; its keys are \['m', 's'\]"),
        ({"mu": MU}, "lacks sigma"),
        ({"mu": MU, "sigma": np.eye(3)}, r"got \(2,\) and \(3, 3\)"),
        ({"mu": MU * np.nan, "sigma": SIGMA}, "NaN"),
        ({"mu": np.array([{}, {}]), "sigma": SIGMA}, "allow_pickle"),
        ({"mu": ["a", "b"], "sigma": SIGMA}, "mu must be an array of real numbers"),
        ({"mu": MU, "sigma": SIGMA, "count": -1}, "count must be at least 0"),
    ],
)
def test_bad_contents_name_the_file_and_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=rf"bad\.npz.*{cause}"):
        load_statistics(tmp_path / "bad.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_an_error_that_names_it_or_reads_unchanged(tmp_path, save):
    path = tmp_path / "damaged.npz"
    save(path, mu=MU, sigma=SIGMA)
    whole, errors = path.read_bytes(), []
    flipped = [whole[:i] + bytes([whole[i] ^ 0x41]) + whole[i + 1 :] for i in range(len(whole))]
    for content in [b"", b"<html>", whole[:-30], *flipped]:
        path.write_bytes(content)
        try:
            np.testing.assert_array_equal(load_statistics(path).sigma, SIGMA)
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > len(whole) // 2
    assert all(str(path) in error for error in errors)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "real.npz"
    save_statistics(path, (MU, SIGMA))

    def fail_halfway(file, **arrays):
        file.write(b"PK")
        raise OSError("disk full")

    with pytest.raises(ValueError, match="NaN"):
        save_statistics(path, (MU * np.nan, SIGMA))
    monkeypatch.setattr(np, "savez", fail_halfway)
    with pytest.raises(OSError, match="disk full"):
        save_statistics(path, (2 * MU, SIGMA))
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(load_statistics(path).mu, MU)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=re.escape("absent.npz")):
        load_statistics(tmp_path / "absent.npz")


def test_statistics_are_frozen_float64_copies(eager):
    result = Statistics(eager.array([1.0], "bfloat16"), eager.array([[2]]))
    assert result.mu.dtype == result.sigma.dtype == np.float64
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.count = 3
