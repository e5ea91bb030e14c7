"""The manual's evaluation loop, with the model on the pretend GPU."""

import re

import torch

import dualutils as du
from dualutils._core import trees
from support.gpu import record
from support.processes import ROOT

CHOICE = '"cuda" if torch.cuda.is_available() else "cpu"'


def test_the_evaluation_loop_is_exact_and_never_waits(gpu):
    page = (ROOT / "docs" / "distributed.md").read_text()
    block = re.search(r"## Exact evaluation.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert CHOICE in block
    loop, last_line = block.replace(CHOICE, "gpu").rstrip().rsplit("\n", 1)
    names = {"du": du, "gpu": gpu}
    with record() as costs:
        exec(loop, names)
    exec(last_line, names)
    assert costs.waits == []
    assert all(x.device == gpu for x in trees.flatten(names["state"]).values())
    inputs, labels = names["dataset"].tensors
    with torch.no_grad():
        correct = names["model"](inputs.to(gpu)).cpu().argmax(-1) == labels
    assert names["scores"]["top1"] == correct.sum().item() / 101
