"""The backend fixtures. A missing framework fails the suite; it is never skipped."""

import functools
import gc
import logging
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

import dualutils as du
from dualutils._core import validation
from support.runner import Runner
from support.versions import at_least

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

collect_ignore = ["run/stopped_runs.py"]  # A script, which reads its arguments as it is imported.

# Only the single-framework environments of `make test-matrix` narrow this.
BACKENDS = os.environ.get("DUALUTILS_TEST_BACKENDS", "numpy,torch,jax").split(",")
EAGER = [(name, None) for name in BACKENDS]
COMPILED = [mode for mode in [("torch", "aot_eager"), ("jax", "jit")] if mode[0] in BACKENDS]
PRETEND = [("torch", None, "gpu")] if "torch" in BACKENDS else []


def _fixture(modes):
    def runner(request):
        with Runner(*request.param) as instance:
            yield instance

    def compiles(mode):
        # Eager JAX compiles each formula too. At up to a second each, that adds up to minutes.
        return mode[1] is not None or mode[0] == "jax"

    slow = [pytest.mark.slow]
    params = [
        pytest.param(mode, id="-".join(filter(None, mode)), marks=slow if compiles(mode) else [])
        for mode in modes
    ]
    return pytest.fixture(params=params)(runner)


run = _fixture(EAGER + COMPILED + PRETEND)
"""Every backend, eager and compiled, and torch on the pretend GPU."""

eager = _fixture(EAGER)
"""Every backend, eager only: for errors, host-side calls and property tests."""

traced = _fixture(COMPILED + PRETEND)
"""jax.jit, torch.compile(fullgraph=True) and the pretend GPU, where values cannot be seen."""

autodiff = _fixture([mode for mode in EAGER + COMPILED + PRETEND if mode[0] != "numpy"])
"""The modes that have gradients."""

inductor = _fixture([("torch", "inductor")] if "torch" in BACKENDS else [])
"""torch.compile with real code generation. It is slow, so each topic has one such test."""


@pytest.fixture
def gpu():
    """The pretend GPU, as a device to move tensors to; see `support.gpu`."""
    with Runner("torch", None, "gpu") as runner:
        yield runner.device


@pytest.fixture
def kernel(monkeypatch):
    """Forces the Triton kernels. It is their device: a GPU if there is one, or else the CPU."""
    if sys.platform != "linux":
        pytest.skip("Triton runs on Linux only")
    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    if device == "cpu" and not at_least("triton", "3.7"):
        pytest.skip("needs the interpreter of Triton 3.7")
    monkeypatch.setenv("DUALUTILS_TRITON", "1")
    return device


@pytest.fixture
def gpu_with_kernel(kernel, request):
    """The pretend GPU, on which each kernel is one launch."""
    if kernel != "cpu":
        pytest.skip("the pretend GPU needs TRITON_INTERPRET=1")
    return request.getfixturevalue("gpu")


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _reset_the_library():
    yield
    du.set_backend(None)
    validation._warned.clear()


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Accelerate collects at each run's start, which would walk all that earlier files compiled."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("download"):
        for model in marker.args:
            if not os.environ.get("CI") and (problem := _why_unavailable(model)):
                pytest.skip(f"needs {model}, which cannot be downloaded: {problem}")


@functools.cache
def _why_unavailable(model):
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "model.safetensors"):
            hf_hub_download(model, name, etag_timeout=10)
    except OSError as error:
        return type(error).__name__
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    # With pytest's handler on this logger, torch.compile formats a trace of all that it does.
    logging.getLogger("torch.__trace").handlers.clear()
