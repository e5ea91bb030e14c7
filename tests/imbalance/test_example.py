import runpy
from pathlib import Path

import pytest
from PIL import Image

from support.versions import needs

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "imbalanced_regression.py"


@pytest.mark.parametrize(
    "backend",
    [
        "torch",
        pytest.param("jax", marks=needs("flax", "0.11", "Optimizer.update(model, gradients)")),
    ],
)
def test_the_example_trains_reports_and_plots(backend, tmp_path, capsys):
    main = runpy.run_path(str(EXAMPLE))["main"]
    main(["--backend", backend, "--epochs", "3", "--seeds", "1", "--output", str(tmp_path)])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:6]]
    errors = {method: tuple(map(float, cells[:4])) for method, *cells in rows}
    assert list(errors) == ["plain", "LDS", "FDS", "LDS+FDS"]
    assert len(set(errors.values())) == 4
    assert errors["LDS"][3] < errors["plain"][3]
    assert all(overall < 3 for overall, *_ in errors.values())
    with Image.open(tmp_path / f"{backend}.png") as plot:
        assert plot.size == (800, 600)
