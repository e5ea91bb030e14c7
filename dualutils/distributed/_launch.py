"""Reading a process's place in the job from torchrun's or SLURM's variables."""

import os
import re
from typing import NamedTuple

from dualutils_numpy import addresses

_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int
    url: str


def read_launch(url: str | None = None) -> Launch | None:
    """This process's place, or None if no launcher started it. `url` replaces the launcher's."""
    # torchrun comes first, as it is often started by srun.
    if _get("RANK"):
        return _from_torchrun(url)
    if _get("SLURM_PROCID"):
        return _from_slurm(url)
    if _get("LOCAL_RANK") or _get("WORLD_SIZE") not in ("", "1"):
        return _from_torchrun(url)
    return None


def read_local_rank() -> int | None:
    names = [name for name in ("LOCAL_RANK", "SLURM_LOCALID") if _get(name)]
    return _integer(names[0]) if names else None


def _from_torchrun(url: str | None) -> Launch:
    _require("torchrun", *(_TORCHRUN[:3] if url else _TORCHRUN))
    return Launch(*_place(*_TORCHRUN[:3]), url or _url(_get("MASTER_ADDR"), _port()))


def _from_slurm(url: str | None) -> Launch:
    tasks = "SLURM_STEP_NUM_TASKS" if _get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    if not _get(tasks) and _get("SLURM_PROCID") == "0" and not _get("WORLD_SIZE"):
        # sbatch without --ntasks: a script that runs alone.
        return Launch(0, 1, 0, url or _url("127.0.0.1", _slurm_port()))
    _require("SLURM", "SLURM_PROCID", tasks, "SLURM_LOCALID")
    rank, size, local_rank = _place("SLURM_PROCID", tasks, "SLURM_LOCALID")
    if size > 1 and _get("ENVIRONMENT") == "BATCH" and not _get("SLURM_STEP_ID"):
        raise ValueError(
            f"this is sbatch's own process, so the rest of {tasks}={size} would never join it; "
            "start the script with srun"
        )
    if _get("WORLD_SIZE") and _integer("WORLD_SIZE") != size:
        raise ValueError(f"WORLD_SIZE={_get('WORLD_SIZE')} disagrees with {tasks}={size}")
    return Launch(rank, size, local_rank, url or _url(_slurm_host(size), _slurm_port()))


def _slurm_host(size: int) -> str:
    if _get("MASTER_ADDR"):
        return _get("MASTER_ADDR")
    if size == 1 or (_get("SLURM_STEP_NUM_NODES") or _get("SLURM_JOB_NUM_NODES")) == "1":
        return "127.0.0.1"
    nodes = _get("SLURM_STEP_NODELIST") or _get("SLURM_JOB_NODELIST") or _get("SLURM_NODELIST")
    if not nodes:
        raise ValueError("under SLURM, MASTER_ADDR or SLURM_STEP_NODELIST must be set")
    return first_host(nodes)


def first_host(nodes: str) -> str:
    """The first name in a SLURM node list.

    >>> first_host("rack[2-3]-gpu[07,09-12],login1")
    'rack2-gpu07'
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _slurm_port() -> int:
    if _get("MASTER_PORT"):
        return _port()
    if not _get("SLURM_JOB_ID"):
        raise ValueError("under SLURM, MASTER_PORT or SLURM_JOB_ID must be set")
    # Steps that share a node get ports of their own: even, as JAX takes the next one, and below
    # the range that the kernel hands out.
    step = int(_get("SLURM_STEP_ID")) if _get("SLURM_STEP_ID").isdigit() else 0
    return 20000 + 2 * ((_integer("SLURM_JOB_ID") * 17 + step) % 6000)


def _place(rank_name: str, size_name: str, local_name: str) -> tuple[int, int, int]:
    rank, size, local_rank = _integer(rank_name), _integer(size_name), _integer(local_name)
    for name, value in ((rank_name, rank), (local_name, local_rank)):
        if value >= size:
            raise ValueError(f"{name}={value} must be below {size_name}={size}")
    return rank, size, local_rank


def _port() -> int:
    port = _integer("MASTER_PORT")
    if not 0 < port < 65536:
        raise ValueError(f"MASTER_PORT must be in [1, 65535], got {port}")
    return port


def _url(host: str, port: int) -> str:
    return "tcp://" + addresses.join(host.strip("[]"), port)


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _integer(name: str) -> int:
    if not _get(name).isdecimal():
        raise ValueError(f"{name} must be a whole number, got {_get(name)!r}")
    return int(_get(name))


def _require(launcher: str, *names: str) -> None:
    if missing := [name for name in names if not _get(name)]:
        found = next(filter(_get, names))
        raise ValueError(f"{', '.join(missing)} must be set, since {launcher}'s {found} is")
