import pytest
import torch


def _seeded():
    """The same initial weights, whatever ran before."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


_seeded_test = pytest.fixture(_seeded, autouse=True, name="_seeded_test")
# A module's own fixtures are built before a test's.
_seeded_module = pytest.fixture(_seeded, autouse=True, scope="module", name="_seeded_module")
