"""Exact results on many devices and processes, on torch.distributed or jax.distributed.

With no process group, every call acts as one process.
"""

from dualutils.distributed._batches import train_batches
from dualutils.distributed._broadcast import broadcast
from dualutils.distributed._gather import eval_batches, gather, gather_list
from dualutils.distributed._group import init, is_main, local_rank, rank, shutdown, world_size
from dualutils.distributed._step import all_gather, all_reduce
from dualutils.distributed._sync import sync
from dualutils.distributed._wire import barrier

__all__ = [
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "eval_batches",
    "gather",
    "gather_list",
    "init",
    "is_main",
    "local_rank",
    "rank",
    "shutdown",
    "sync",
    "train_batches",
    "world_size",
]
