"""No test here may reach the published weight file, or touch the user's cache."""

import pytest

import dualutils as du
from dualutils.generative._networks import _inception_weights
from generative import material


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    absent = str(tmp_path / "no-default-weights.pth")
    monkeypatch.setenv("DUALUTILS_INCEPTION_WEIGHTS", absent)
    monkeypatch.setattr(_inception_weights, "URL", absent)
    monkeypatch.setenv("DUALUTILS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def inception():
    return du.generative.Inception(material.generated_weights())


@pytest.fixture(scope="session")
def pth(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "generated.pth"
    material.save_pth(path)
    yield path
    path.unlink()
