import runpy

import pytest
from PIL import Image

from support.processes import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_the_sweep_beats_a_decay_that_is_too_slow(backend, tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples" / "posthoc_ema.py"))["main"]
    picture = tmp_path / "sweep.png"
    main(["--backend", backend, "--steps", "100", "--samples", "100", "--picture", str(picture)])
    rows = [line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines()[-14:-1]]
    scores = {name: float(score) for name, score in rows}
    assert scores["sigma_rel 0.05"] < scores["sigma_rel 0.25"] < scores["EMA(0.9999)"] / 2
    with Image.open(picture) as image:
        assert image.size == (600, 400)
