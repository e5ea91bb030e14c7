"""Starting and ending the process group."""

from dualutils._core import validation
from dualutils._core.backends import (
    FRAMEWORKS,
    BackendName,
    chosen_backend,
    imported_frameworks,
    load_backend,
)
from dualutils._core.processes import group_of, running
from dualutils.distributed import _launch


def init(backend: BackendName | None = None, *, timeout: float = 600.0) -> None:
    """Join the job that torchrun, SLURM or a TPU pod started. With none, stay one process.

    A group that is already running is used as it is. For JAX, call this before creating any array.
    With CUDA, torch uses NCCL, and gloo beside it unless `DUALUTILS_USE_GLOO=0` is set.

    Args:
        backend: "torch" or "jax". By default the chosen backend, else the only framework imported.
        timeout: The longest wait, in seconds, for a missing or dead process.

    Raises:
        ValueError: If the backend is unclear, or the launcher's variables are incomplete.
        RuntimeError: If JAX has already started its devices.
    """
    timeout = validation.number("timeout", timeout, 0, above=True)
    chosen = load_backend(backend or chosen_backend() or _only_imported())
    if chosen.name not in FRAMEWORKS:
        launch = _launch.read_launch()
        if launch is not None and launch.size > 1 and running() is None:
            raise ValueError(f"backend must be one of {FRAMEWORKS} in a job, got {chosen.name!r}")
        return
    group = group_of(chosen.name)
    if group.is_running():
        return
    if launch := _launch.read_launch():
        group.start(*launch, timeout)
    else:
        group.discover()


def _only_imported() -> str:
    imported = imported_frameworks()
    if len(imported) != 1:
        raise ValueError(
            f"backend must be one of {FRAMEWORKS}, got None: none was set, and "
            f"{'both are' if imported else 'neither is'} imported"
        )
    return imported[0]


def shutdown() -> None:
    """End the process group of each framework that has one. Calling it again is harmless.

    JAX waits for the other processes, unless this one is handling an exception.
    """
    while group := running():
        group.stop()


def rank() -> int:
    """This process's number, from 0."""
    group = running()
    return 0 if group is None else group.rank()


def local_rank() -> int:
    """This process's number on its node, as the launcher set it; 0 without one."""
    return 0 if running() is None else _launch.read_local_rank() or 0


def world_size() -> int:
    """The number of processes, however many devices each has."""
    group = running()
    return 1 if group is None else group.size()


def is_main() -> bool:
    """Whether this is rank 0.

    >>> is_main(), rank(), world_size()
    (True, 0, 1)
    """
    return rank() == 0
