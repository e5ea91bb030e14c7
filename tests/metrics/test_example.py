import runpy
from pathlib import Path

import pytest
from PIL import Image

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "evaluate_classifier.py"


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_example_calibrates_and_draws(backend, tmp_path, capsys):
    runpy.run_path(str(EXAMPLE))["main"](["--backend", backend, "--output", str(tmp_path)])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:9]]
    scores = {name: (float(before), float(after)) for name, before, after in rows}
    assert scores["top1"][0] == scores["top1"][1] > 0.7
    assert scores["ece"][1] < scores["ece"][0] / 3
    assert scores["nll"][1] < scores["nll"][0]
    for name in ("reliability", "confusion"):
        with Image.open(tmp_path / f"{backend}-{name}.png") as picture:
            assert min(picture.size) > 500
