"""DDP, FSDP2, torch.compile and the DataLoader, in two real processes."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dualutils as du
from dualutils import distributed as dist
from dualutils.torch import CurriculumLoss, EvalSampler, ModelEMA
from support.processes import run_ranks
from support.runner import assert_close, snapshot
from support.versions import at_least

pytestmark = pytest.mark.slow

CURRICULUM = du.curriculum.DataParameters(
    num_classes=4, num_instances=8, instance_lr=0.1, class_decay=0.01
)


def problem(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
    batch = torch.randn(8, 4), torch.randint(4, (8,)), torch.randint(8, (8,)), torch.arange(8) < 5
    return model, [x.to(device) for x in batch]


def own_part(x):
    return x.chunk(dist.world_size())[dist.rank()]


def train(model, batch, across, compiled=False, rate=0.5):
    x, labels, indices, mask = batch
    criterion = CurriculumLoss(CURRICULUM, across=across).to(x.device)
    loss_of = (
        torch.compile(criterion, fullgraph=True, backend="aot_eager") if compiled else criterion
    )
    optimizer, ema, mean = (
        torch.optim.SGD(model.parameters(), rate),
        ModelEMA(model, 0.5),
        du.metrics.Mean(),
    )
    seen = mean.init()
    for _ in range(3):
        loss = loss_of(model(x), labels, indices, mask=mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ema.update(model)
        seen = mean.update(seen, x, mask=mask, across=across)
    return ema, (loss, criterion.state, mean.compute(seen))


def ddp(device, compiled=False):
    model, batch = problem(device)
    ema, expected = train(copy.deepcopy(model), batch, False)
    wrapped = nn.parallel.DistributedDataParallel(model)
    ours, result = train(wrapped, map(own_part, batch), "data", compiled)
    return (ours.state_dict(), result), (ema.state_dict(), expected)


def fsdp(device):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.debug import CommDebugMode

    model, batch = problem(device)
    ema, _ = train(copy.deepcopy(model), batch, False)
    fully_shard(model[0])
    group, rate = torch.distributed.group.WORLD, 0.5
    if device == "cpu" and not at_least("torch", "2.13"):
        # Older releases' gloo adds the gradients that FSDP asks it to average.
        ones = torch.ones(1)
        average = torch.distributed.ReduceOp.AVG
        torch.distributed.reduce_scatter_tensor(ones, torch.ones(dist.world_size()), average)
        rate /= ones.item()
    ours, _ = train(fully_shard(model), map(own_part, batch), group, rate=rate)
    with torch.no_grad():
        before = model(batch[0])
        with CommDebugMode() as traffic:
            functional = du.ema.EMA(0.5)
            ModelEMA(model).update(model)
            params = dict(model.named_parameters())
            pure = functional.update(functional.init(params), params).average
        with ours.applied(model):
            averaged = model(batch[0])
        after = model(batch[0])
    average = ours.state_dict()["average"]
    rows = [x["0.weight"].to_local().shape[0] for x in (average, pure)]
    result = dist.gather(average), averaged, after, rows, traffic.get_total_counts()
    shard = 4 // dist.world_size()
    return result, (ema.state_dict()["average"], ema.module(batch[0]), before, [shard] * 2, 0)


def gradients(device):
    model, (x, *_) = problem(device)

    def loss_of(x, across):
        rows = model(x)
        local = {"sum": rows.sum(0), "mean": rows.mean(0), "min": rows.amin(0), "max": rows.amax(0)}
        parts = [dist.all_reduce(value, op, across=across) for op, value in local.items()]
        joined = dist.all_gather({"rows": rows, "flags": rows > 0}, across=across)
        weighted = joined["rows"] * joined["flags"] * torch.arange(8, device=device)[:, None]
        return torch.stack(parts).sin().sum() + weighted.mean()

    results = []
    for rows, across in ((own_part(x), "data"), (x, None)):
        loss = loss_of(rows, across)
        slopes = torch.autograd.grad(loss, list(model.parameters()))
        results.append((loss, dist.all_reduce(slopes, "mean", across=across)))
    return results


def sampler(device):
    results, expected = [], []
    for n in (0, 2, 24, 101):
        dataset = TensorDataset(torch.arange(n) * 2**40)
        batches = EvalSampler(dataset, 4)
        rows = [
            x[mask] for (x,), _, mask in batches.masked(DataLoader(dataset, batch_sampler=batches))
        ]
        results.append(dist.gather(torch.cat([torch.arange(0), *rows]).to(device)).sort().values)
        expected.append(dataset.tensors[0])
    return results, expected


def misuse(device):
    logits, labels = torch.zeros(1 + dist.rank(), 4), [0] * (1 + dist.rank())
    with pytest.raises(ValueError, match="across=None"):
        CurriculumLoss(CURRICULUM)(logits, labels, labels)
    with pytest.raises(ValueError, match="equal shapes on every rank"):
        CurriculumLoss(CURRICULUM, across="data")(logits, labels, labels)
    return CurriculumLoss(CURRICULUM).eval()(logits, labels), torch.tensor(4.0).log()


def uneven_shapes(device):
    messages = []
    for scale in (1, 2000):  # The check rides with a small message, and precedes a large one.
        x = torch.zeros([(2, 3 * scale), (3, 2 * scale)][dist.rank()])
        for call in (dist.all_gather, dist.all_reduce):
            with pytest.raises(ValueError, match=rf"\(2, {3 * scale}\) on rank 0 but") as raised:
                call(x, across="data")
            messages.append(str(raised.value))
    with pytest.raises(ValueError, match=r"float32 \(2,\) on rank 0 but int32 \(2,\) on rank 1"):
        dist.all_gather(torch.zeros(2, dtype=[torch.float, torch.int][dist.rank()]), across="data")
    assert dist.broadcast(messages) == messages
    return dist.all_reduce(torch.ones(()), across="data"), torch.tensor(2.0)


def every_dtype_in_one_gather(device):
    def gather(tree):
        return dist.all_gather(tree, across="data")

    results, expected = [], []
    for rows in (0, 3, 3000):
        values = torch.arange(2 * rows, device=device) % 5
        dtypes = (torch.bool, torch.bfloat16, torch.float64, torch.int8, torch.int64)
        whole = [values.to(dtype) for dtype in dtypes]
        own = [x[dist.rank() * rows :][:rows] for x in whole]
        calls = [gather, torch.compile(gather, fullgraph=True, backend="aot_eager")]
        for call in calls[: 1 + (rows == 3)]:
            results.append(call(own))
            expected.append(whole)
            assert [x.dtype for x in results[-1]] == list(dtypes)
    return results, expected


def held_group(device):
    group = torch.distributed.group.WORLD
    model = nn.Sequential(nn.SyncBatchNorm(2, process_group=group))
    module = ModelEMA(model).module
    assert module[0].process_group is group
    return module.state_dict(), model.state_dict()


def ddp_compiled(device):
    return ddp(device, compiled=True)


PARTS = [ddp, ddp_compiled, fsdp, gradients, sampler, misuse, held_group]
PARTS += [uneven_shapes, every_dtype_in_one_gather]


def job(backend, device, names):
    results = {part.__name__: snapshot(part(device)) for part in PARTS if part.__name__ in names}
    # A group can be started again.
    dist.shutdown()
    dist.init(backend, timeout=60)
    return {**results, "groups": torch.distributed.get_backend_config()}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(job, "torch", 2, "cpu", [p.__name__ for p in PARTS], CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("part", [part.__name__ for part in PARTS])
def test_equals_one_process(ranks, part):
    for results in ranks:
        assert_close(*results[part])


def test_a_loader_that_makes_its_own_batches_is_refused():
    batches = EvalSampler(4, 2)
    for options in ({"batch_size": 2, "shuffle": True}, {"sampler": batches}):
        with pytest.raises(ValueError, match="batch_sampler"):
            next(batches.masked(DataLoader(range(4), **options)))


@pytest.mark.gpu
def test_on_nccl():
    names = ["ddp", "fsdp", "gradients", "sampler"]
    size = min(2, torch.cuda.device_count())
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(size))))
    for results in run_ranks(job, "torch", size, "cuda", names, CUDA_VISIBLE_DEVICES=gpus):
        assert "cuda:nccl" in results["groups"]
        for name in names:
            assert_close(*results[name])


@pytest.mark.gpu
def test_cuda_steps_match_the_cpu_and_never_wait():
    def step(logits, labels, indices, mask):
        logits = logits.round()  # Ties.
        accuracy, ema = du.metrics.TopKAccuracy(), du.ema.EMA(0.5, warmup=True)
        return (
            CURRICULUM.step(CURRICULUM.init(logits), logits, labels, indices, mask=mask),
            accuracy.update(accuracy.init(), logits, labels, mask=mask),
            du.metrics.topk(logits, 3),
            ema.update(ema.init(logits), 2 * logits),
        )

    on_gpu = problem("cuda")[1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(*on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(result, step(*problem("cpu")[1]))
