"""gather and sync in two processes on loopback, against the frameworks' bare collectives."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import dualutils as du
from harness import Call, Row, measure, place

MEGABYTES = 64


def bare_all_gather(backend: str, shard: Any) -> Call:
    """The framework's own call. On torch it reuses its output, which ours cannot."""
    if backend == "jax":
        from jax.experimental import multihost_utils

        return lambda: multihost_utils.process_allgather(shard, tiled=True)
    from dualutils_torch.versions import all_gather_single

    joined = shard.new_empty(2 * len(shard), *shard.shape[1:])

    def gather() -> Any:
        all_gather_single(joined, shard)
        return joined

    return gather


def sync_metrics(count: int, backend: str, device: str) -> Call:
    logits, labels = place((np.eye(8, dtype=np.float32), np.arange(8)), backend, device)
    metrics, states = {}, {}
    for i in range(count):
        metric = metrics[f"m{i}"] = du.metrics.TopKAccuracy() if i % 2 else du.metrics.Mean()
        states[f"m{i}"] = metric.update(metric.init(), *(logits, labels)[: 1 + i % 2])
    return lambda: du.distributed.sync(metrics, states)


def time_one_rank(backend: str, device: str, output: str) -> None:
    du.distributed.init(backend)
    shard, large = (
        place(np.ones((megabytes * 1024 // 2, 256), np.float32), backend, device)
        for megabytes in (MEGABYTES, 10 * MEGABYTES)
    )
    # Every rank must make the same calls, so the repeats are fixed, not timed.
    gathers = {
        "gather": lambda: du.distributed.gather(shard),
        "bare": bare_all_gather(backend, shard),
    }
    times = measure(gathers, seconds=0, rounds=41)
    times |= measure({"large": lambda: du.distributed.gather(large)}, seconds=0, rounds=3)
    syncs = {str(count): sync_metrics(count, backend, device) for count in (1, 50, 500)}
    times |= measure(syncs, seconds=0, rounds=100)
    if du.distributed.is_main():
        Path(output).write_text(json.dumps(times))
    du.distributed.shutdown()


def rows(device: str) -> Iterator[Row]:
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    for backend in ("torch", "jax"):
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "times.json")
            script = ["--master-addr", "127.0.0.1", __file__, backend, device, str(output)]
            subprocess.run([*launch, *script], check=True, stdout=sys.stderr)
            t = json.loads(output.read_text())
        name = f"gather, {MEGABYTES} MB over 2 processes"
        yield Row(name, backend, t["gather"], "bare all-gather", t["bare"], 1.5, tenfold=t["large"])
        yield Row("sync, 50 metrics", backend, t["50"], "one metric", t["1"], 3, tenfold=t["500"])


if __name__ == "__main__":
    time_one_rank(*sys.argv[1:])
