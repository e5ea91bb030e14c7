"""A job that ends while gloo's threads still hold tensors, as happens on a busy machine.

Rank 0 keeps the group until Python exits, and rank 1 frees it with DDP's reducer.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import dualutils as du

if __name__ == "__main__":
    earlier = set(Path("/proc/self/task").iterdir())
    du.distributed.init("torch")
    rank, weights = du.distributed.rank(), [torch.zeros(1, requires_grad=True)]
    holder = dist.Reducer(weights, [[0]], [1], dist.group.WORLD) if rank else dist.group.WORLD

    # gloo's threads get only the time that this one leaves, and never ask it for the GIL.
    core = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, core)
    tasks = set(Path("/proc/self/task").iterdir()) - earlier
    named = [task for task in tasks if "gloo_runloop" in (task / "comm").read_text()]
    threads = [int(task.name) for task in named or tasks]  # torch 2.7 gives them no name.
    assert threads
    for thread in threads:
        os.sched_setaffinity(thread, core)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(30)

    du.distributed.barrier()
    busy_until = time.monotonic() + 1
    while time.monotonic() < busy_until:
        pass
    du.distributed.shutdown()
    if rank == 1:
        del holder
