"""Real processes on loopback give what one process gives.

Each job runs every `check_` function on every rank, and each test reports one of them.
"""

import collections
import functools
import ipaddress
import os
import traceback
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import dualutils as du
from dualutils import distributed as dist
from dualutils._core import processes
from dualutils._core.backends import backend_of
from support.processes import run_ranks, torchrun_variables
from support.runner import assert_close, assert_identical

pytestmark = pytest.mark.slow

MEAN, TOPK = du.metrics.Mean(), du.metrics.TopKAccuracy(k=(1, 2))
SIZES = (0, 2, 24, 101)


def dataset(n):
    rng = np.random.default_rng(n)
    return rng.normal(size=(n, 4)).astype("f"), rng.integers(0, 4, n)


def check_the_place_in_the_job(backend):
    dist.init(backend)  # A second call does nothing.
    places = dist.gather(np.array([[dist.rank(), dist.local_rank(), dist.is_main()]]))
    assert places.tolist() == [[r, r, r == 0] for r in range(dist.world_size())]


def check_only_loopback_listens(backend):
    import psutil

    dist.barrier()
    sockets = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    addresses = [ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")) for c in sockets]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses


def check_evaluation_counts_each_sample_once(backend):
    for n in SIZES:
        logits, labels = dataset(n)
        state, seen = TOPK.init(), [(np.zeros(0, int), np.zeros(0, bool))]
        for indices, mask in dist.eval_batches(n, 5):
            assert len(indices) == 5
            batch = du.asarray(logits[indices], backend=backend)
            state = TOPK.update(state, batch, labels[indices], mask=mask)
            seen.append((indices, mask))
        assert len(set(dist.gather(np.array(len(seen))).tolist())) == 1
        assert_identical(dist.sync(TOPK, state), TOPK.update(TOPK.init(), logits, labels))
        indices, mask = map(np.concatenate, zip(*seen, strict=True))
        rows = dist.gather(du.asarray(logits[indices], backend=backend), indices=indices, mask=mask)
        assert backend_of(rows).name == backend
        assert_identical(rows, logits)


def check_the_curriculum_across_processes(backend):
    for n in SIZES:
        logits, labels = dataset(n)
        curriculum = du.curriculum.DataParameters(num_classes=4, num_instances=n, instance_lr=2)
        state = expected = curriculum.init()
        step = _step_across(backend, curriculum)
        for number, (indices, mask) in enumerate(dist.eval_batches(n, 5)):
            loss, gradient, state = step(state, logits[indices], labels[indices], indices, mask)
            whole = np.arange(n)[number * 5 * dist.world_size() :][: 5 * dist.world_size()]
            sigma = curriculum.temperature(expected, labels[whole], whole)[:, None]
            one_loss, expected = curriculum.step(expected, logits[whole], labels[whole], whole)
            odds = np.exp(logits[whole] / sigma)
            slopes = (odds / odds.sum(1, keepdims=True) - np.eye(4)[labels[whole]]) / sigma
            assert_close((loss, gradient), (one_loss, slopes.mean(0)))
        assert_close(state, expected)


def _step_across(backend, curriculum):
    """A step whose model adds a bias of zero to the logits; also returns the bias's gradient."""

    def loss_of(bias, state, logits, labels, indices, mask):
        logits = du.asarray(logits, like=bias) + bias
        return curriculum.step(state, logits, labels, indices, mask=mask, across="data")

    def on_torch(*arguments):
        bias = du.asarray(np.zeros(4), backend="torch").requires_grad_()
        loss, state = loss_of(bias, *arguments)
        loss.backward()
        return loss, dist.all_reduce(bias.grad, "mean", across="data"), state

    if backend == "torch":
        return on_torch
    import jax

    @functools.partial(jax.pmap, axis_name="data")
    def on_jax(*arguments):
        (loss, state), slope = jax.value_and_grad(loss_of, has_aux=True)(np.zeros(4), *arguments)
        return loss, jax.lax.pmean(slope, "data"), state

    return lambda *arguments: jax.tree.map(
        lambda x: np.asarray(x)[0], on_jax(*jax.tree.map(lambda x: x[None], arguments))
    )


def check_ranks_are_weighted_by_their_samples(backend):
    values = [[1.0, 1.0, 1.0], [5.0], None][dist.rank()]
    state = MEAN.init()
    if values:
        state = MEAN.update(state, du.asarray(values, backend=backend))
    for _ in range(2):
        synced = dist.sync(MEAN, state)
        assert MEAN.compute(synced) == 2.0
        assert type(synced.total) is type(state.total)


class Joined:
    """A user's own metric, whose merge depends on the order."""

    def merge(self, a, b):
        return {"digits": 10 * a["digits"] + b["digits"], "n": a["n"] + b["n"]}


def check_many_metrics_sync_by_name(backend):
    rank, size = dist.rank(), dist.world_size()
    names = [f"loss{i}" for i in range(40)][:: 1 if rank else -1]
    metrics = {**dict.fromkeys(names, MEAN), "own": [Joined()]}
    like = du.asarray(0.0, backend=backend)
    states = {name: MEAN.update(MEAN.init(like), int(name[4:]) + rank) for name in names}
    states["own"] = [{"digits": like + rank + 1, "n": 1}]
    synced = dist.sync(metrics, states)
    assert list(synced) == list(states)
    assert [MEAN.compute(synced[f"loss{i}"]) - (size - 1) / 2 for i in range(40)] == [*range(40)]
    assert synced["own"] == [{"digits": int("123"[:size]), "n": size}]


def check_uneven_and_empty_shards_keep_every_bit(backend):
    def shard(rank):
        rows = np.arange((3, 2, 0)[rank]) + 10 * rank
        own = {
            "bf16": (rows / 3).astype(ml_dtypes.bfloat16),
            "flags": rows % 2 == 0,
            "strided": np.stack([rows, -rows]).astype("f").T,
            "hollow": np.zeros((len(rows), 0), "f"),
        }
        host = {"int64": rows + 2**40 + 7, "float64": np.array([np.pi + rank, -0.0, np.nan])}
        return {"own": own, "host": host}

    mine = shard(dist.rank())
    mine["own"] = du.convert(dict(sorted(mine["own"].items(), reverse=dist.is_main())), backend)
    gathered, shards = dist.gather(mine), [shard(rank) for rank in range(dist.world_size())]
    for kind, leaves in gathered.items():
        for name, leaf in leaves.items():
            assert_identical(leaf, np.concatenate([each[kind][name] for each in shards]))
            assert backend_of(leaf).name == (backend if kind == "own" else "numpy")
    even = du.asarray(np.full((2, 256), dist.rank()), backend=backend, dtype="float32")
    assert dist.gather(even)[::2, -1].tolist() == list(range(dist.world_size()))


def check_indices_undo_a_distributed_sampler(backend):
    indices = (np.arange(6) % 5)[dist.rank() :: dist.world_size()]
    items = du.asarray(indices, backend=backend)
    assert dist.gather(items, indices=items).tolist() == [0, 1, 2, 3, 4]


def check_the_number_of_collectives_is_fixed(backend):
    group, row = processes.running(), du.asarray([1.0], backend=backend)
    with mock.patch.object(group, "all_gather_bytes", wraps=group.all_gather_bytes) as spy:
        assert len(dist.gather([row] * 900)[899]) == dist.world_size()
        assert spy.call_count == 3
        dist.sync([MEAN] * 200, [MEAN.init()] * 200)
        assert spy.call_count == 5


def check_broadcast(backend):
    big = np.array([2**40 + 7])
    tree = {"w": du.asarray([1.5], backend=backend, dtype="bfloat16"), "rest": (big, "text", None)}
    result = dist.broadcast(tree if dist.rank() == 1 else None, root=1)
    assert_identical((result["w"], result["rest"][0]), (tree["w"], big))
    assert (type(result["w"]), result["rest"][1:]) == (type(tree["w"]), ("text", None))


def check_broadcast_keeps_each_containers_type(backend):
    weight = du.asarray([1.5], backend=backend)
    tree = [collections.Counter(a=2), collections.UserDict(w=weight, tied=weight)]
    counter, config = dist.broadcast(tree if dist.is_main() else None)
    assert (type(counter), counter["a"], type(config)) == (type(tree[0]), 2, type(tree[1]))
    assert_identical(config, tree[1])
    assert config["w"] is config["tied"]


def check_disagreement_raises_the_same_error_everywhere(backend):
    odd, rows = dist.rank() == 1, np.zeros((2, 3), "f")
    as_from_pmap = type(MEAN.init())(*[np.stack([x] * 4) for x in MEAN.init()])
    for call, error, message in [
        (
            lambda: dist.gather({"b" if odd else "a": rows}),
            ValueError,
            r"\['a'\].*absent on rank 1",
        ),
        (lambda: dist.gather(rows[:, odd:]), ValueError, r"\[rows, 3\].*\[rows, 2\] on rank 1"),
        (lambda: dist.gather(rows.astype("i" if odd else "f")), ValueError, "float32.*int32"),
        (lambda: dist.gather(rows, mask=[True] * (2 + odd)), ValueError, "rank 1.*mask has 3"),
        (lambda: dist.gather("text" if odd else rows), TypeError, "rank 1.*must be an array"),
        (lambda: dist.barrier() if odd else dist.gather(rows), ValueError, "1 called barrier"),
        (lambda: dist.broadcast(rows, root=int(odd)), ValueError, "root is 0 on rank 0 but 1"),
        (lambda: dist.sync(MEAN, TOPK.init() if odd else MEAN.init()), ValueError, "disagree"),
        (lambda: dist.sync(MEAN, as_from_pmap), ValueError, "4 replicas"),
        (lambda: MEAN.update(MEAN.init(), rows, across="data"), TypeError, "only host data"),
    ]:
        with pytest.raises(error, match=message) as raised:
            call()
        assert dist.broadcast(str(raised.value)) == str(raised.value)


def check_global_arrays_are_counted_once(backend):
    size = dist.world_size()
    whole = np.arange(2.0 * size, dtype="f")
    if backend == "torch":
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        part = du.asarray(whole.reshape(size, 2)[dist.rank()], backend="torch")
        spread = DTensor.from_local(part, init_device_mesh("cpu", (size,)), [Shard(0)])
    else:
        import jax

        sharding = jax.NamedSharding(
            jax.make_mesh((size,), ("data",)), jax.sharding.PartitionSpec("data")
        )
        spread = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        state = MEAN.update(MEAN.init(like=spread), spread, across="data")
        assert_identical(dist.sync(MEAN, state), MEAN.update(MEAN.init(), whole))
        assert_identical(dist.gather(dist.gather(spread)), whole)
        key = dist.broadcast(jax.random.key(dist.rank() + 5))
        assert key == jax.random.key(5)
    assert_identical(dist.gather([spread, whole[:1]]), [whole, np.zeros(size, "f")])
    with pytest.raises(ValueError, match="all of one kind"):
        dist.gather(spread, mask=[True, False])


CHECKS = {name: check for name, check in dict(globals()).items() if name.startswith("check_")}


def run_checks(backend):
    failures = {}
    for name, check in CHECKS.items():
        try:
            check(backend)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    if "SLURM_PROCID" in os.environ:
        dist.shutdown()  # The harness then shuts down a second time.
        assert dist.world_size() == 1
    return failures


def slurm_variables(rank, size, port):
    place = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NTASKS": size}
    return {**place, "SLURM_JOB_NUM_NODES": 1, "MASTER_PORT": port}


@pytest.fixture(scope="module", params=["torch-2", "torch-3", "jax-2", "jax-3"])
def failures(request):
    backend, size = request.param.split("-")
    launcher = slurm_variables if size == "3" else torchrun_variables
    imported = backend if size == "3" else ""  # New interpreters each hash strings their own way.
    return run_ranks(run_checks, backend, int(size), launcher=launcher, imported=imported)


@pytest.mark.parametrize("check", CHECKS)
def test_on_every_rank(failures, check):
    found = [each[check] for each in failures if check in each]
    assert not found, found[0]
