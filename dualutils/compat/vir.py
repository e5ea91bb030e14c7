"""The `utils.py` of Variational Imbalanced Regression (VIR)."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import dualutils as du
from dualutils._core.files import as_path
from dualutils._core.types import Array
from dualutils.compat import _torch
from dualutils.compat._meters import AverageMeter
from dualutils.imbalance._window import WindowKind

__all__ = [
    "AverageMeter",
    "ProgressMeter",
    "adjust_learning_rate",
    "calibrate_mean_var",
    "calibrate_mean_var_bayes",
    "cleanup",
    "get_lds_kernel_window",
    "is_main_process",
    "prepare_folders",
    "query_yes_no",
    "save_checkpoint",
    "seed_torch",
    "set_requires_grad",
    "worker_init_fn",
]

_ANSWERS = {"y": True, "ye": True, "yes": True, "n": False, "no": False}


def cleanup() -> None:
    """End the process group, if there is one."""
    du.distributed.shutdown()


def is_main_process() -> bool:
    """Whether this is rank 0, as a lone process is."""
    return du.distributed.is_main()


def set_requires_grad(nets: Any, requires_grad: bool = False) -> None:
    """Set the flag on the parameters of one module or several. None is skipped."""
    _torch.set_requires_grad(nets, requires_grad)


def seed_torch(seed: int = 728) -> None:
    """Seed Python, NumPy and torch, and make cuDNN deterministic."""
    _torch.seed(seed)


def worker_init_fn(worker_id: int) -> None:
    """Seed Python and NumPy in a DataLoader's worker."""
    du.run.worker_init_fn(worker_id)


class ProgressMeter:
    """Logs a batch's number and some meters on one line."""

    def __init__(self, num_batches: int, meters: Iterable[Any], prefix: str = "") -> None:
        self.num_batches, self.meters, self.prefix = num_batches, meters, prefix

    def display(self, batch: int) -> None:
        position = f"[{batch:{len(str(self.num_batches))}d}/{self.num_batches}]"
        logging.info("\t".join([self.prefix + position, *map(str, self.meters)]))


def query_yes_no(question: str) -> bool:
    """Ask until the answer is yes or no. Enter is yes."""
    return _ask(question, enter_means=True)


def _ask(question: str, *, enter_means: bool) -> bool:
    answers = _ANSWERS | {"": enter_means}
    while True:
        print(question, "[Y/n]" if enter_means else "[y/N]", end=" ", flush=True)
        if (answer := input().strip().lower()) in answers:
            return answers[answer]
        print("Answer yes or no.")


def prepare_folders(args: Any) -> None:
    """Make `store_root/store_name`. A new run empties an existing one only on a typed yes."""
    folder = _run_folder(args)
    overwrite = folder.exists() and not (args.resume or args.pretrained or args.evaluate)
    if overwrite and Path(str(args.store_name).strip()).name in ("", ".."):
        raise RuntimeError(
            f"args.store_name is {args.store_name!r}, which names no run inside {args.store_root}"
        )
    if overwrite and not _may_delete(folder):
        raise RuntimeError(f"Output folder {folder} already exists")
    du.run.prepare_directory(folder, overwrite=overwrite, resume=not overwrite)


def _may_delete(folder: Path) -> bool:
    try:
        return _ask(f"Delete everything in {folder}?", enter_means=False)
    except EOFError:  # A batch job has nobody to answer.
        return False


def _run_folder(args: Any) -> Path:
    return as_path("args.store_root", Path(args.store_root, args.store_name))


def adjust_learning_rate(optimizer: Any, epoch: int, args: Any) -> None:
    """Give every group `args.lr`, times 0.1 for each milestone of `args.schedule` reached."""
    rate = du.run.step_schedule(args.lr, args.schedule)(epoch)
    for group in optimizer.param_groups:
        group["lr"] = rate


def save_checkpoint(args: Any, state: Any, is_best: bool, prefix: str = "") -> None:
    """Write `{prefix}ckpt.pth.tar`, and `{prefix}ckpt.best.pth.tar` if it is best, atomically."""
    _torch.save(state, _run_folder(args) / f"{prefix}ckpt.pth.tar")
    if is_best:
        _torch.save(state, _run_folder(args) / f"{prefix}ckpt.best.pth.tar")


def calibrate_mean_var(
    matrix: Array,
    m1: Array,
    v1: Array,
    m2: Array,
    v2: Array,
    clip_min: float = 0.1,
    clip_max: float = 10,
) -> Array:
    """See `imbalance.calibrate_mean_var`."""
    return du.imbalance.calibrate_mean_var(matrix, m1, v1, m2, v2, (clip_min, clip_max))


def calibrate_mean_var_bayes(
    matrix: Array,
    m1: Array,
    v1: Array,
    m2: Array,
    v2: Array,
    clip_min: float = 0.1,
    clip_max: float = 10,
) -> Array:
    """See `imbalance.calibrate_mean_var_bayes`."""
    return du.imbalance.calibrate_mean_var_bayes(matrix, m1, v1, m2, v2, (clip_min, clip_max))


def get_lds_kernel_window(kernel: WindowKind, ks: int, sigma: float, bins: int) -> list[float]:
    """`imbalance.kernel_window`, as a list.

    >>> get_lds_kernel_window("triang", 3, 2.0, 1)
    [0.5, 1.0, 0.5]
    """
    return [float(tap) for tap in du.imbalance.kernel_window(kernel, ks, sigma, bins=bins)]
