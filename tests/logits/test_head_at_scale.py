"""A head on the frameworks' own engines: a JAX mesh, DDP and FSDP2."""

import copy
import math
import re

import jax
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.nn import functional

import dualutils as du
import dualutils_numpy.head
from dualutils.logits import Linear
from support.meshes import every_axis_type, every_style, run_sharded
from support.processes import run_ranks
from support.runner import assert_close
from support.versions import at_least, set_mesh

pytestmark = pytest.mark.slow

CLASSES, WIDTH = 256, 24
_rng = np.random.default_rng(0)
HIDDEN, WEIGHT = [np.float32(_rng.normal(size=x)) for x in [(4, 44, WIDTH), (CLASSES, WIDTH)]]
LABELS = np.where(_rng.random((4, 44)) < 0.9, _rng.integers(0, CLASSES, (4, 44)), -100)
ENGINES = ["ddp"]
if at_least("torch", "2.8"):  # On a CPU, the FSDP2 of torch 2.7 loses any model's gradients.
    ENGINES += ["fsdp", "fsdp, resharded", "fsdp, the head apart"]
MOVES = re.compile(r"= (.*?) (all-gather|all-to-all|all-reduce|collective-permute)\S*\(")


@pytest.fixture
def _small_chunks(monkeypatch):
    monkeypatch.setattr(dualutils_numpy.head, "_CPU_ROWS", 12)
    monkeypatch.setattr(dualutils_numpy.head, "_FEWEST_LOGITS", 1)


def step(hidden, weight, labels, logits_of=Linear):
    def loss_of(hidden, weight):
        logits = logits_of(hidden, weight)
        loss, summary = du.logits.cross_entropy(logits, labels, ignore_index=-100, batch_size=99)
        return loss + summary.entropy.sum() / 99, summary

    return jax.grad(loss_of, (0, 1), has_aux=True)(hidden, weight)


@pytest.fixture(scope="module")
def on_one_device():
    return jax.jit(lambda *x: step(*x, lambda h, w: h @ w.T))(HIDDEN, WEIGHT, LABELS)


@every_axis_type
@pytest.mark.parametrize(
    ("rows", "classes"),
    [((("a", "b"),), None), ((None, ("a", "b")), None), ((), ("a", "b")), (("a",), "b")],
    ids=["batch", "sequence", "vocabulary", "both"],
)
@pytest.mark.usefixtures("_small_chunks")
def test_a_mesh_gathers_neither_the_batch_nor_the_weight(on_one_device, axis_type, rows, classes):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    shardings = [NamedSharding(mesh, x) for x in (P(*rows), P(classes), P(*rows))]
    batch = jax.device_put([HIDDEN, WEIGHT, LABELS], shardings)
    with set_mesh(mesh):
        compiled = jax.jit(step).lower(*batch).compile()
        found = compiled(*batch)
    assert "while(" in compiled.as_text()
    for shapes, operation in MOVES.findall(compiled.as_text()):
        for shape in re.findall(r"f32\[([\d,]+)\]", shapes):
            sizes = list(map(int, shape.split(",")))
            is_a_gradient = WIDTH in sizes and operation == "all-reduce"
            assert is_a_gradient or math.prod(sizes) <= 48, (operation, shape)  # A chunk's rows.
    for gradient, array in zip(found[0], batch, strict=False):
        assert gradient.sharding.is_equivalent_to(array.sharding, array.ndim)
    assert_close(found, on_one_device)


@every_style
@pytest.mark.usefixtures("_small_chunks")
def test_the_gradients_in_every_style(on_one_device, style):
    def of_weight(weight, batch):
        gradient = step(batch[0], weight, batch[1])[0][1]
        return jax.lax.psum(gradient, "data") if style == "pmap" else gradient

    assert_close(run_sharded(style, of_weight, WEIGHT, (HIDDEN, LABELS)), on_one_device[0][1])


class Model(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embedding, self.block = nn.Embedding(CLASSES + 1, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES + 1)  # The ranks' shards differ in size.
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels=None, count=None):
        hidden = self.block(self.embedding(tokens))
        return hidden.clone() if labels is None else self.loss(hidden, labels, count)

    def loss(self, hidden, labels, count):
        head = Linear(hidden, self.head.weight, self.head.bias)
        loss, summary = du.logits.cross_entropy(head, labels, ignore_index=-100, batch_size=count)
        return loss + summary.entropy.sum() / count, summary


def wrapped(model, engine):
    from torch.distributed.fsdp import fully_shard

    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    fully_shard(model.block)
    if engine == "fsdp, the head apart":
        is_tied = model.head.weight is model.embedding.weight
        fully_shard([model.embedding, model.head] if is_tied else model.head)
    return fully_shard(model, reshard_after_forward=engine == "fsdp, resharded")


def job(_backend):
    from torch.distributed.tensor import DTensor

    rank, found = du.distributed.rank(), {}
    tokens, labels = torch.tensor(abs(LABELS)), torch.tensor(LABELS)
    own, count = slice(2 * rank, 2 * rank + 2), int((labels >= 0).sum())
    for tied in (False, True):
        torch.manual_seed(0)
        plain = Model(tied)
        logits = plain.head(plain(tokens))[labels >= 0]
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
        loss = functional.cross_entropy(logits, labels[labels >= 0]) + entropy
        expected = torch.autograd.grad(loss, list(plain.parameters()))
        for engine in ENGINES:
            for inside in (True, False):
                model = copy.deepcopy(plain)
                engined = wrapped(model, engine)
                for _ in range(2):  # The second step shows that the first left the engine whole.
                    model.zero_grad()
                    if inside:
                        loss, _ = engined(tokens[own], labels[own], count)
                    else:
                        loss, _ = model.loss(engined(tokens[own]), labels[own], count)
                    (2 * loss).backward()  # Both engines take the ranks' mean.
                gradients = [x.grad for x in model.parameters()]
                whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients]
                found[tied, engine, inside] = whole, list(expected)
    sharded = wrapped(Model(tied=False), "fsdp").block.weight
    with pytest.raises(TypeError, match="hidden is a DTensor"):
        du.logits.summarize(Linear(sharded, sharded), torch.zeros(WIDTH).long())
    return found


def test_ddp_and_fsdp2_give_one_process_s_gradients():
    for found in run_ranks(job, "torch", 2):
        assert len(found) == 4 * len(ENGINES)
        for case, (gradients, expected) in found.items():
            assert_close({case: gradients}, {case: expected})
