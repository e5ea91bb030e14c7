"""What ranking costs on an accelerator, and that its own branches keep the rules."""

import math

import numpy as np
import pytest
import torch

import dualutils as du
from dualutils.metrics import topk
from support.gpu import costs

NAN, INF = math.nan, math.inf


def awkward_rows(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [NAN, -NAN, INF, -INF, 0.0, -0.0, 1.0, 1 + info.eps, -1.0, info.min, info.max]
    elif dtype == torch.bool:
        values = [False, True]
    else:
        values = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).max - 1, 0, 1]
    rng = np.random.default_rng(0)
    # Each row draws from three values, so that every pair gets to compete for first place.
    picks = [rng.choice(rng.choice(len(values), 3), 9) for _ in range(400)]
    return torch.tensor(values, dtype=dtype)[np.array(picks)]


def by_the_rules(x, k):
    def order(row):
        return sorted(range(len(row)), key=lambda i: (1, 0) if row[i] != row[i] else (0, -row[i]))

    return [order(row)[:k] for row in x.tolist()]


@pytest.mark.parametrize(
    "name", ["float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool"]
)
def test_every_branch_keeps_the_rules(gpu, name):
    x = awkward_rows(getattr(torch, name))
    for k in (0, 1, 2, 8, 9):
        for rows in (x, x.to(gpu), du.to_numpy(x)):
            assert topk(rows, k).indices.tolist() == by_the_rules(x, k)


@pytest.mark.parametrize("name", ["float32", "float64", "bfloat16", "int64"])
@pytest.mark.parametrize("k", [1, 5, 600])
def test_no_whole_row_is_sorted_or_kept_alive(gpu, name, k):
    x = (100 * torch.randn(8, 1000)).to(getattr(torch, name))
    on_gpu = x.to(gpu)
    sorts = costs(lambda: topk(on_gpu, k)).launches.count("sort")
    assert sorts == (x.itemsize == 8)  # 64-bit values sort the k that were chosen.
    for indices in (topk(x, k).indices, topk(on_gpu, k).indices.host):
        assert indices.untyped_storage().nbytes() == 8 * k * 8
    indices = topk(du.to_numpy(x), k).indices
    assert (indices if indices.base is None else indices.base).size <= 8 * (k + 1)


@pytest.mark.parametrize(("k", "launches"), [(1, 4), (5, 9), (1000, 4)])
def test_topk_launches(gpu, k, launches):
    x = torch.randn(8, 1000).to(gpu)
    assert len(costs(lambda: topk(x, k)).launches) <= launches


def test_under_vmap():
    x = awkward_rows(torch.float32)
    assert torch.vmap(lambda row: topk(row, 2).indices)(x).tolist() == by_the_rules(x, 2)


def test_inductor_keeps_the_rules(inductor):
    x = awkward_rows(torch.float32)
    found = inductor(lambda x: [topk(x, k).indices for k in (2, 9)], x)
    assert [each.tolist() for each in found] == [by_the_rules(x, k) for k in (2, 9)]


def test_topk_accuracy_launches(gpu_with_kernel):
    gpu = gpu_with_kernel
    logits, labels = torch.randn(8, 1000).to(gpu), torch.arange(8).to(gpu)
    assert len(costs(lambda: du.metrics.topk_accuracy(logits, labels, (1, 5))).launches) <= 9
