"""The distributed examples give the same figures alone and under torchrun, and end cleanly."""

import re
import sys

import pytest

from support.processes import ROOT, run_python, start_ranks, torchrun

pytestmark = pytest.mark.slow

DDP, FLAX = (ROOT / "examples" / name for name in ("ddp_torch.py", "parallel_flax.py"))


def figures(output):
    words = re.search(r"result: (.*)", output)[1].split()
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))


def test_ddp(tmp_path):
    alone = figures(run_python(DDP, "--epochs=2", cwd=tmp_path, imported="torch sklearn.datasets"))
    assert alone["top1"] > 0.7
    assert alone["samples"] == 501
    assert figures(torchrun(2, DDP, "--epochs=2", cwd=tmp_path)) == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(
    ("api", "alone_style", "style"), [("linen", "jit", "pmap"), ("nnx", "jit", "shard_map")]
)
def test_flax(tmp_path, api, alone_style, style):
    script = FLAX, "--epochs=2", f"--api={api}"
    options = {"cwd": tmp_path, "imported": "jax torch sklearn.datasets"}
    alone = run_python(*script, f"--style={alone_style}", JAX_NUM_CPU_DEVICES=4, **options)
    assert figures(alone)["top1"] > 0.7
    if api == "nnx":
        together = torchrun(2, *script, f"--style={style}", cwd=tmp_path)
    else:  # With torchrun's variables, and without its new interpreters.
        (first, together), (second, log) = start_ranks(2, [*script, f"--style={style}"], **options)
        assert (first, second) == (0, 0), together + log
    assert figures(together) == pytest.approx(figures(alone), abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the priority of single threads")
def test_a_job_ends_cleanly_however_late_gloo_s_threads_are():
    script = ROOT / "tests/distributed/late_threads.py"
    assert start_ranks(2, [script], imported="torch") == [(0, "")] * 2
