import argparse
import hashlib
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from dualutils.generative import Inception
from dualutils.generative._networks import _inception_weights
from generative.material import generated_weights, serving
from support.processes import run_python

pytestmark = pytest.mark.slow


@pytest.fixture
def standard(pth, monkeypatch, cache):
    """Let the generated file play the standard one, and return its bytes."""
    body = pth.read_bytes()
    monkeypatch.setattr(_inception_weights, "SHA256", hashlib.sha256(body).hexdigest())
    yield body
    shutil.rmtree(cache, ignore_errors=True)


def cached_files(cache):
    return sorted(path.suffix for path in cache.iterdir() if path.suffix != ".lock")


def test_downloads_once_with_progress(standard, inception, cache, monkeypatch, capsys):
    monkeypatch.delenv("DUALUTILS_INCEPTION_WEIGHTS")
    with serving(standard) as (url, requests):
        monkeypatch.setattr(_inception_weights, "URL", url)
        assert Inception().protocol == Inception().protocol == inception.protocol
    assert len(requests) == 1
    assert cached_files(cache) == [".pth", ".safetensors"]
    assert re.search(r"pt_inception.*100%", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"body": b"a login page"}, "what arrived has SHA-256"),
        ({"body": b"half", "promised": 1000}, "what arrived has SHA-256"),
        ({"body": b"", "status": 404}, "404"),
    ],
)
def test_a_failed_download_leaves_nothing(cache, monkeypatch, response, cause):
    with serving(**response) as (url, _):
        monkeypatch.setenv("DUALUTILS_INCEPTION_WEIGHTS", url)
        with pytest.raises(OSError, match=cause):
            Inception()
    assert cached_files(cache) == []


def test_offline_the_error_says_where_to_put_the_file(standard, inception, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/weights.pth"
        monkeypatch.setenv("DUALUTILS_INCEPTION_WEIGHTS", url)
        with pytest.raises(OSError, match=f"cannot download .* {url}") as caught:
            Inception()
        place = Path(re.search(r"put it at (\S+),", str(caught.value))[1])
        place.write_bytes(standard[:1000])
        with pytest.raises(ValueError, match=f"{re.escape(str(place))} has SHA-256"):
            Inception()
        place.write_bytes(standard)
        assert Inception().protocol == inception.protocol


def test_a_local_copy_serves_the_default_and_a_damaged_cache_is_named(
    standard, pth, inception, cache, monkeypatch
):
    assert Inception(pth).protocol == inception.protocol
    with serving(b"") as (url, requests):
        monkeypatch.setenv("DUALUTILS_INCEPTION_WEIGHTS", url)
        assert Inception().protocol == inception.protocol
        (converted,) = cache.glob("*.safetensors")
        converted.write_bytes(converted.read_bytes()[:-8])
        with pytest.raises(ValueError, match=f"{converted.name}.*Delete this cached file"):
            Inception()
    assert requests == []


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np
import dualutils as du

try:
    du.generative.Inception(sys.argv[1])
except ModuleNotFoundError as error:
    print(error)
outputs = du.generative.Inception()(np.full((1, 8, 8, 3), 200, np.uint8))
np.save(sys.argv[2], outputs.features)
"""


@pytest.mark.usefixtures("standard")
def test_after_one_conversion_jax_needs_no_torch(pth, tmp_path):
    expected = Inception(pth)(np.full((1, 8, 8, 3), 200, np.uint8)).features
    unconverted, result = tmp_path / "other.pth", tmp_path / "features.npy"
    unconverted.write_bytes(b"other weights")
    printed = run_python("-c", WITHOUT_TORCH, unconverted, result, DUALUTILS_INCEPTION_WEIGHTS=pth)
    assert re.search(r"converting .*other\.pth.*dualutils\[torch\]", printed)
    np.testing.assert_allclose(np.load(result), expected, rtol=1e-3, atol=1e-4)


def test_a_cache_that_cannot_be_written_does_not_stop_a_local_file(pth, inception, cache):
    cache.write_text("a file where the folder should be")
    assert Inception(pth).protocol == inception.protocol


def test_bad_files_are_named(pth, tmp_path):
    import torch

    (tmp_path / "page.pth").write_text("<html>")
    (tmp_path / "empty.pth").touch()
    (tmp_path / "page.safetensors").write_text("<html>")
    for size in (30, 5000, 200_000):
        with pth.open("rb") as file:
            (tmp_path / f"cut-{size}.pth").write_bytes(file.read(size))
    torch.save({"args": argparse.Namespace()}, tmp_path / "objects.pth")
    torch.save([torch.ones(1)], tmp_path / "list.pth")
    torch.save({"conv1.weight": torch.ones(1)}, tmp_path / "resnet.pth")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match=re.escape(path.name)):
            Inception(path)
    with pytest.raises(FileNotFoundError, match=r"no-default-weights\.pth"):
        Inception()


def test_bad_mappings_name_the_array():
    with pytest.raises(ValueError, match=r"\(1000, 2048\) for 'fc.weight'.*torchvision"):
        Inception({**generated_weights(), "fc.weight": np.zeros((1000, 2048))})
    with pytest.raises(ValueError, match=r"NaN .* 'Conv2d_1a_3x3.bn.bias'"):
        Inception({**generated_weights(), "Conv2d_1a_3x3.bn.bias": np.full(32, np.nan)})
    with pytest.raises(TypeError, match="weights must be a file or a mapping"):
        Inception(True)
