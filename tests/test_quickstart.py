"""The demo keeps its promises, at its full size."""

import re

import pytest
from PIL import Image

from support.processes import ROOT, run_python

pytestmark = pytest.mark.slow

DEMO, IMPORTED = ROOT / "examples" / "quickstart.py", "torch jax sklearn.datasets"


def test_curriculum_beats_wrong_labels_on_both_backends(tmp_path):
    output = run_python(DEMO, cwd=tmp_path, imported=IMPORTED)

    def figures(method, name):
        (line,) = [x for x in output.splitlines() if x.startswith(f"{method:12}{name:24}")]
        return [float(cell) for cell in line[36:].split()]

    plain, lifted = figures("plain", "test top-1"), figures("curriculum", "test top-1")
    assert lifted[0] - plain[0] >= 0.2
    assert lifted[1] - plain[1] >= 0.2
    assert min(figures("curriculum", "AUROC for wrong labels")) >= 0.99
    suspects = figures("curriculum", "suspects")
    assert f"suspects {suspects[0]:.0f} of 1280 labels; 512 were made wrong" in output
    assert max(suspects) <= 1.1 * 512
    # Only a suspect gets a suggestion.
    assert min(figures("curriculum", "  rightly relabelled")) >= 0.9 * max(suspects)
    for method in ("plain", "curriculum"):
        assert figures(method, "loss gap, first 20 steps")[0] <= 1e-4
    assert 30 <= int(re.search(r"estimated that (\d+)%", output)[1]) <= 50
    left_out, wrong = map(int, re.search(r"in the end (\d+), of which (\d+)", output).groups())
    assert wrong >= 0.9 * max(left_out, 512)
    for name in ("mislabelled", "curriculum"):
        assert Image.open(tmp_path / "outputs" / f"{name}.png").convert("L").entropy() > 1


def test_a_short_run_through_the_kernels_follows_jax(kernel, tmp_path):
    output = run_python(DEMO, "--steps", "20", cwd=tmp_path, imported=IMPORTED)
    assert f"torch read the logits with the Triton kernels, on {kernel}" in output
    assert "jax read the logits with plain operations, on cpu" in output
    gaps = [float(x.split()[-1]) for x in output.splitlines() if "loss gap" in x]
    assert len(gaps) == 2
    assert max(gaps) <= 1e-5
