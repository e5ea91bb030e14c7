import runpy
from pathlib import Path

import pytest
from PIL import Image

pytestmark = pytest.mark.download("facebook/dinov2-small")

EXAMPLE = Path(__file__).parents[2] / "examples" / "coarse_to_fine.py"


@pytest.fixture
def run_example(tmp_path, capsys):
    def run(*arguments):
        main = runpy.run_path(str(EXAMPLE))["main"]
        main([*arguments, "--repeats", "1", "--output", str(tmp_path / "selection.png")])
        rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:7]]
        return {name: (int(tokens), float(cosine)) for name, tokens, _, cosine in rows}

    return run


def test_every_selection_spends_the_same_tokens(run_example, tmp_path):
    results = run_example("--cells", "4", "--region", "3", "--keep", "0.5")
    tokens = {name: count for name, (count, _) in results.items()}
    assert tokens == {"full": 96, "coarse": 24, "region": 39, "top": 39, "random": 39}
    assert all(0 < results[name][1] < 1 for name in ("coarse", "region", "top", "random"))
    with Image.open(tmp_path / "selection.png") as sheet:
        assert sheet.size == (3 * 640, 427)


def test_refining_every_cell_of_a_users_photo_gives_the_full_embedding(run_example, tmp_path):
    Image.effect_mandelbrot((90, 90), (-2, -1.5, 1, 1.5), 50).save(tmp_path / "grey.png")
    results = run_example(
        str(tmp_path / "grey.png"), "--cells", "3", "--region", "3", "--keep", "1"
    )
    assert results["region"] == results["top"] == results["random"] == (36, 1.0)
    assert results["coarse"][1] < 0.99
