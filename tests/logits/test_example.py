import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_language_model.py"


@pytest.mark.download("distilbert/distilgpt2")
def test_both_frameworks_fine_tune_a_pretrained_model_alike(capsys):
    main, figures = runpy.run_path(str(EXAMPLE))["main"], []
    for backend in ("torch", "jax"):
        main(["--backend", backend, "--steps", "2", "--held-out", "4"])
        before, first, after, *listed = map(str.split, capsys.readouterr().out.splitlines())
        assert float(first[2]) == pytest.approx(float(first[-1]), abs=2e-5)  # transformers' loss.
        assert float(after[2]) < float(before[2]) < 100
        assert [words[:2] for words in listed] == [["suspects", "0:"], ["too_easy", "1:"]]
        figures.append([float(x) for x in before[2::2] + after[2::2]])
    assert figures[0] == pytest.approx(figures[1], rel=1e-4, abs=2e-4)
