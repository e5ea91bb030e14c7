"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import collections
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.logits import cross_entropy, summarize, uses_kernel
from logits.rows import LONG, TRAPS, assert_summary, awkward_rows, expected_gradient, weighted
from support.gpu import costs
from support.graphs import pretend_graphs
from support.processes import run_python
from support.runner import assert_close, assert_identical
from support.versions import at_least

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")


def check(logits, labels, mask=True, fields=4, function=summarize, **tolerances):
    """The summary and the gradient of a tensor, which must not be written to."""
    before, device = logits.clone(), logits.device
    weights = np.float32(np.random.default_rng(1).normal(size=(fields, *labels.shape)))
    flags = None if mask is True else torch.tensor(mask, device=device)
    summary = function(logits.requires_grad_(), torch.tensor(labels, device=device), mask=flags)
    (gradient,) = torch.autograd.grad(weighted(summary, torch.tensor(weights).to(device)), logits)
    assert_summary(summary, logits, labels, mask)
    assert gradient.dtype == logits.dtype
    expected = expected_gradient(logits, labels, weights, mask)
    assert_close(gradient, expected, **{"rtol": 1e-5, "atol": 2e-6, **tolerances})
    assert_identical(logits, before)
    return gradient


@pytest.mark.parametrize("trap", TRAPS)
def test_values_and_gradients(kernel, trap):
    logits, labels, mask = TRAPS[trap]
    check(torch.tensor(logits, device=kernel), labels, mask, 3 if trap == "ruled out" else 4)


def test_ties_infinities_and_nan(kernel):
    logits, labels = awkward_rows()
    assert_summary(summarize(torch.tensor(logits, device=kernel), labels), logits, labels)
    # The same, with each class in a tile of its own.
    for filler in (-np.inf, np.nan):
        spread = np.full((12, 3 * 4096 + 1), filler, "f")
        spread[:, ::4096] = logits[:12]
        summary = summarize(torch.tensor(spread, device=kernel), 4096 * labels[:12])
        assert_summary(summary, spread, 4096 * labels[:12])


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_half_precision_under_autocast(kernel, dtype, step):
    # A GPU rounds to the nearest bfloat16, and the interpreter toward zero.
    logits, labels, _ = TRAPS["a partial last tile"]
    logits = torch.tensor(logits, device=kernel).to(dtype)
    logits[0, labels[0]] = 21  # So sure that p - 1 would be 0 in half precision.
    with torch.autocast(kernel, dtype):
        check(logits, labels, rtol=step)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :-1, 0],
        lambda x: x[0, 0, :, :-3],
        lambda x: x.movedim(1, -1),
        lambda x: x[:, 1:, 1:, ::2],
        lambda x: x[0, 0, :1].expand(3, -1),
    ],
    ids=["shifted", "padded classes", "maps", "cropped", "expanded"],
)
def test_rows_that_are_not_contiguous(kernel, view):
    logits = view(torch.randn(2, 5, 4, 12, generator=torch.manual_seed(0)).to(kernel))
    check(logits, np.random.default_rng(0).integers(0, logits.shape[-1], logits.shape[:-1]))


@pytest.mark.parametrize("field", range(4))
def test_an_upstream_gradient_of_stride_zero_for_one_field(kernel, field):
    logits, labels, _ = TRAPS["short rows"]
    z = torch.tensor(logits, device=kernel, requires_grad=True)
    summarize(z, labels)[field].sum().backward()
    weights = np.ones((4, *labels.shape)) * (np.arange(4) == field)[:, None, None]
    assert_close(z.grad, expected_gradient(logits, labels, weights), rtol=1e-5, atol=2e-6)


def test_a_second_backward_pass_and_a_second_derivative(kernel, monkeypatch):
    logits, labels, _ = TRAPS["short rows"]
    z, y = torch.tensor(logits[0], device=kernel, requires_grad=True), torch.tensor(labels[0])

    def derivatives(loss):
        (first,) = torch.autograd.grad(loss, z, retain_graph=True)
        (again,) = torch.autograd.grad(loss, z, retain_graph=True)
        (recorded,) = torch.autograd.grad(loss, z, create_graph=True)
        return first, again, torch.autograd.grad(recorded, z, z)

    expected = derivatives(torch.nn.functional.cross_entropy(z, y.to(kernel)))
    loss, _ = cross_entropy(z, y)
    with pytest.raises(RuntimeError, match="no second derivative"):
        derivatives(loss)
    monkeypatch.delenv("DUALUTILS_TRITON")  # Now the reference may take over from the kernel.
    assert_close(derivatives(loss), expected, atol=1e-7)


@pytest.mark.parametrize(
    "shape", [(2, 1, 5), (1, 2, 5), (1, 1, 2)], ids=["outer", "inner", "class"]
)
def test_offsets_past_32_bits(kernel, shape):
    # Only the pages that are touched take memory.
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=kernel)
    far = [2**30 + 8 if size == 2 else 1 for size in shape]
    logits = storage.as_strided([3 if size == 2 else size for size in shape], far)
    logits.copy_(torch.randn(logits.shape, generator=torch.manual_seed(0)))
    check(logits, np.full(logits.shape[:-1], 2), rtol=2**-7)


def test_a_label_out_of_range_reads_nothing(kernel):
    logits = torch.randn(4, LONG, device=kernel, requires_grad=True)
    labels = torch.tensor([-(2**40), LONG, 2**32 + 1, 7], device=kernel)
    # Compiled, as labels on the host would raise.
    summary = torch.compile(summarize, fullgraph=True, backend="aot_eager")(logits, labels)
    summary.log_prob.sum().backward()
    assert_summary(summary, logits, labels)
    assert logits.grad.any(-1).tolist() == [False, False, False, True]


def test_an_empty_batch(kernel):
    logits = torch.zeros(2, 0, 3, device=kernel, requires_grad=True)
    loss, summary = cross_entropy(logits, np.zeros((2, 0), int))
    loss.backward()
    assert (loss.item(), summary.rank.shape, logits.grad.shape) == (0, (2, 0), (2, 0, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_one_graph(kernel, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(summarize, fullgraph=True, backend=backend, dynamic=dynamic)
    logits, labels, mask = TRAPS["masked garbage"]
    check(torch.tensor(logits, device=kernel), labels, mask, function=compiled)
    logits, labels, _ = TRAPS["short rows"]
    sliced = torch.tensor(logits, device=kernel)[:, 1:]
    with torch.profiler.profile() as profile:
        check(sliced, labels[:, 1:], function=compiled)
    assert {"dualutils::summarize", "dualutils::summary_gradient"} <= {
        x.name for x in profile.events()
    }


def test_the_operators_describe_their_results_truly(kernel):
    logits, labels = torch.randn(2, 5, 3, device=kernel).mT, torch.ones(2, 3, device=kernel).long()
    assert uses_kernel(logits)
    batch, tests = (logits, labels, None, None), ("test_schema", "test_faketensor")
    results = torch.ops.dualutils.summarize(*batch)
    others = results[2], *results[-2:], results[0], None, None, None
    for name, arguments in (("summarize", batch), ("summary_gradient", (*batch, *others))):
        report = torch.library.opcheck(
            getattr(torch.ops.dualutils, name), arguments, test_utils=tests
        )
        assert set(report.values()) == {"SUCCESS"}


def capture_and_replay(device):
    """The loss and its gradient are captured on one batch, and replayed on another."""
    from dualutils_torch import selfcheck

    logits, labels, _ = TRAPS["short rows"]
    z, y = torch.zeros(logits.shape).to(device), torch.zeros(labels.shape).long().to(device)

    def step():
        leaf = z.detach().requires_grad_()
        loss, summary = cross_entropy(leaf, y, ignore_index=-100, z_loss=0.1)
        return loss, summary, torch.autograd.grad(loss, leaf)

    replay = selfcheck.capture(step, step, z)
    z.copy_(torch.tensor(logits)), y.copy_(torch.tensor(labels))
    assert_summary(replay()[1], logits, labels)
    assert_identical(replay(), step())
    return step


def test_capture_on_the_pretend_gpu(gpu_with_kernel):
    with pretend_graphs():
        found = costs(capture_and_replay(gpu_with_kernel))
    assert (found.waits, found.uploads) == ([], [])


@pytest.mark.gpu
def test_a_gpu_uses_and_captures_the_kernels_unasked():
    assert uses_kernel(torch.zeros(1, device="cuda"))
    capture_and_replay("cuda")


@pytest.mark.slow
def test_they_compile_for_three_gpus(monkeypatch, tmp_path):
    if not at_least("triton", "3.6"):
        pytest.skip("this Triton needs ROCm's linker")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    lines = [
        x.split() for x in run_python(Path(__file__).with_name("build_kernels.py")).splitlines()
    ]
    assert collections.Counter((target, name) for target, name, size in lines if int(size)) == {
        (target, name): count
        for target in ("80", "90", "gfx942")
        for name, count in (("summarize_rows", 4), ("write_gradient", 4), ("review", 1))
    }


def test_the_switch(kernel, monkeypatch):
    logits = torch.zeros(2, 3, device=kernel)
    assert uses_kernel(logits)
    assert not uses_kernel(du.convert(logits, "jax"))
    with pytest.raises(RuntimeError, match=r"forces the kernels.*torch.float64"):
        summarize(logits.double(), [0, 1])
    with pytest.raises(RuntimeError, match=r"forces the kernels.*torch.func"):
        torch.func.grad(lambda z: cross_entropy(z, [0, 1])[0])(logits)
    monkeypatch.setenv("DUALUTILS_TRITON", "0")
    assert not uses_kernel(logits)
    monkeypatch.setenv("DUALUTILS_TRITON", "yes")
    with pytest.raises(ValueError, match="must be 0, 1 or unset"):
        summarize(logits, [0, 1])


def test_neither_a_cpu_nor_the_pretend_gpu_uses_them_unasked(gpu):
    assert not uses_kernel(torch.zeros(1))
    assert not uses_kernel(torch.zeros(1, device=gpu))


@pytest.mark.slow
def test_triton_is_imported_on_first_use_and_may_be_missing(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    script = """
import os, sys, torch, dualutils as du
du.logits.summarize(torch.zeros(2), 0)
print("triton" in sys.modules)
os.environ["DUALUTILS_TRITON"] = "1"
for hidden in (True, False):
    sys.modules.update(triton=None) if hidden else sys.modules.pop("triton")
    try:
        du.logits.summarize(torch.zeros(2), 0)
    except RuntimeError as error:
        print(error)
    sys.modules["dualutils_torch.kernels"]._find_obstacle.cache_clear()
"""
    imported, missing, on_cpu = run_python("-c", script).splitlines()
    assert imported == "False"
    assert "Triton cannot be imported" in missing
    assert "only with TRITON_INTERPRET=1" in on_cpu
