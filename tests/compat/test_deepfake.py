import math

import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.compat import data_parameters, lfvit
from dualutils.compat import deepfake as utils


def test_a_training_script():
    torch.manual_seed(0)
    x = torch.randn(64, 2)
    y = (x[:, 0] > 0).long()
    backbone, head = torch.nn.Linear(2, 4), torch.nn.Linear(4, 2)
    start = backbone.weight.detach().clone()
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], lr=1)
    accuracy, expected = utils.dist_average(local_rank=3), []
    for _ in range(40):
        logits = head(utils.cont_grad(backbone(x), rate=0))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
        accuracy.step(utils.ACC(logits, y))
        expected.append((logits.argmax(1) == y).float().mean().item())
    outputs = utils.gather_tensor(list(logits.detach()), world_size=1)
    overall, real, fake, reals, fakes = utils.compute_metrics(outputs, y)

    assert torch.equal(backbone.weight, start)
    assert accuracy.get() == accuracy.get() == pytest.approx(np.mean(expected))
    assert overall == expected[-1] > 0.9
    assert (reals, fakes) == (64 - y.sum(), y.sum())
    assert real * reals + fake * fakes == pytest.approx(overall * 64)


def test_array_functions(eager):
    logits, labels = eager.array([[2.0, 0.0], [0.0, 1.0], [0.0, 1.0]]), eager.array([[0], [0], [0]])
    eager.check(utils.ACC(logits, labels), 1 / 3)
    metrics = utils.compute_metrics(logits, labels)
    assert metrics == (1 / 3, 1 / 3, 0.0, 3, 0)
    assert list(map(type, metrics)) == [float, float, float, int, int]
    rows = [logits[2], logits[0]]
    eager.check(utils.gather_tensor(rows), [[0, 1], [2, 0]])
    assert type(utils.gather_tensor(rows, dist_=False, to_numpy=True)) is np.ndarray


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_labels_may_be_floats_or_booleans(eager, dtype):
    logits = eager.array([[2.0, 0.0], [0.0, 1.0], [0.0, 1.0], [0.0, 1.0]])
    for labels in (eager.array([0, 0, 1, 1], dtype), [0.0, 0.0, 1.0, 1.0]):
        eager.check(utils.ACC(logits, labels), 0.75)
        assert utils.compute_metrics(logits, labels) == (0.75, 0.5, 1.0, 2, 2)
        eager.check(lfvit.accuracy(logits, labels), [1, 0, 1, 1])
        eager.check(data_parameters.compute_topk_accuracy(logits, labels)[0], [75])


def test_a_label_between_classes_raises_on_the_host(eager):
    with pytest.raises(ValueError, match=r"y must hold the numbers of classes, got 0\.9"):
        utils.ACC(eager.array(np.eye(2)), eager.array([0, 0.9]))


def test_a_traced_label_between_classes_gives_nan(traced):
    logits, labels = traced.array([[1.0, 0.0]] * 4), traced.array([0, 0.1, math.nan, 1])
    traced.check(traced(utils.ACC, logits, labels), math.nan)


def test_an_average_has_the_original_s_attributes():
    average = utils.dist_average(3)
    assert (average.rank, average.local_rank, average.world_size) == (0, 3, 1)
    assert (average.count, average.acc) == (0, 0)
    average.step(torch.tensor(1.5))
    average.step(2)
    assert (average.get(), average.count, average.acc.item()) == (1.75, 2, 3.5)


def test_cont_grad(autodiff):
    x = autodiff.array([math.inf, 1.0])
    autodiff.check(autodiff(utils.cont_grad, x), du.to_numpy(x))
    autodiff.check(autodiff.grad(lambda x: utils.cont_grad(x, 0.25), x), [0.25, 0.25])


def test_an_average_of_nothing_is_nan():
    assert math.isnan(utils.dist_average(0).get())
