"""The README's example and the tour's torch loop, with the model and logits on the pretend GPU."""

import re

import pytest

import dualutils as du
from support.processes import ROOT


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def with_replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


def test_the_readme_s_example(gpu):
    on_cpu, on_gpu = {}, {"gpu": gpu}
    example = with_replaced(blocks("README.md")[1], "head =", "torch.manual_seed(0)\nhead =")
    exec(example, on_cpu)
    exec(with_replaced(example, ", 64)", ", 64).to(gpu)"), on_gpu)
    assert on_gpu["loss"].device == on_gpu["summary"].rank.device == gpu
    for name in ("loss", "scores"):
        assert du.testing.compare(on_gpu[name], on_cpu[name]), name


@pytest.mark.slow
def test_the_tour_s_loop(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared, loop, _ = blocks("docs/tour.md")
    names = {"gpu": gpu}
    exec(with_replaced(shared, "1280, 64, 30", "1280, 64, 8"), names)
    loop = with_replaced(loop, "as_tensor(x)", "as_tensor(x).to(gpu)")
    exec(with_replaced(loop, "10),\n)", "10),\n).to(gpu)"), names)
    assert names["criterion"].state.samples.device == gpu
    _, losses = du.monitor.read_scalars("runs/torch")["loss"]
    assert len(losses) == 160
    assert losses[-20:].mean() < losses.mean()
