import re

import pytest

from support.processes import ROOT, run_python
from support.versions import needs


@pytest.mark.slow
@needs("flax", "0.11", "Optimizer.update(model, gradients)")
def test_the_example_names_the_mistake_and_resumes(tmp_path):
    script = ROOT / "examples/switch_frameworks.py"
    output = run_python(script, cwd=tmp_path, imported="torch jax sklearn.datasets")
    assert "Flax's SAME pads (0, 1), torch pads (1, 1). Use padding=1." in output
    assert float(re.search(r"differ by at most (\S+)", output)[1]) < 1e-4
    assert (tmp_path / "outputs/switch_frameworks/losses.png").stat().st_size > 0
