"""The `utils.py` of Variational Imbalanced Regression (VIR)."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import dualutils as du
from dualutils._core.files import as_path
from dualutils._core.types import Array
from dualutils.compat import _imports, _torch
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
__all__ += _imports.names()

_ANSWERS = {"y": True, "ye": True, "yes": True, "n": False, "no": False}


def __getattr__(name: str) -> object:
    return _imports.find(__name__, name)


def cleanup() -> None:
    """End the process group, if there is one."""
    du.distributed.shutdown()


def is_main_process() -> bool:
    """Whether this is rank 0, as a lone process is."""
    return du.distributed.is_main()


def set_requires_grad(nets: Any, requires_grad: bool = False) -> None:
    """Freeze or unfreeze parameters.

    Args:
        nets: A torch module or a list of them. None is skipped.
        requires_grad: The flag to set on all their parameters.
    """
    _torch.set_requires_grad(nets, requires_grad)


def seed_torch(seed: int = 728) -> None:
    """Seed Python, NumPy and torch, and make cuDNN deterministic.

    Args:
        seed: The seed. It also goes into `PYTHONHASHSEED`, for processes that start later.
    """
    _torch.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)


def worker_init_fn(worker_id: int) -> None:
    """Seed Python and NumPy in the DataLoader worker whose number is `worker_id`."""
    du.run.worker_init_fn(worker_id)


class ProgressMeter:
    """Logs a batch's number and some meters on one line.

    Args:
        num_batches: How many batches an epoch has.
        meters: The meters, each shown by its `str`.
        prefix: The start of the line.
    """

    def __init__(self, num_batches: int, meters: Iterable[Any], prefix: str = "") -> None:
        self.num_batches, self.meters, self.prefix = num_batches, meters, prefix

    def display(self, batch: int) -> None:
        """Log the line for the batch whose number is `batch`, through the root logger."""
        position = f"[{batch:{len(str(self.num_batches))}d}/{self.num_batches}]"
        logging.info("\t".join([self.prefix + position, *map(str, self.meters)]))


def query_yes_no(question: str) -> bool:
    """Print `question` until the answer is yes or no, and return which. Enter is yes."""
    return _ask(question, enter_means=True)


def _ask(question: str, *, enter_means: bool) -> bool:
    answers = _ANSWERS | {"": enter_means}
    while True:
        print(question, "[Y/n]" if enter_means else "[y/N]", end=" ", flush=True)
        if (answer := input().strip().lower()) in answers:
            return answers[answer]
        print("Answer yes or no.")


def prepare_folders(args: Any) -> None:
    """Make the run's folder. A new run empties an existing one only on a typed yes.

    Args:
        args: Has `store_root` and `store_name`, which joined are the folder. The run is new unless
            its `resume`, `pretrained` or `evaluate` is set.

    Raises:
        RuntimeError: If a new run's folder exists, and the answer is not yes.
    """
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
    """Set the learning rate of a step schedule.

    Args:
        optimizer: A torch optimiser, all of whose groups get the rate.
        epoch: The epoch that is starting.
        args: Has `lr`, and `schedule`, the epochs at which it is multiplied by 0.1.
    """
    rate = du.run.step_schedule(args.lr, args.schedule)(epoch)
    for group in optimizer.param_groups:
        group["lr"] = rate


def save_checkpoint(args: Any, state: Any, is_best: bool, prefix: str = "") -> None:
    """Write `{prefix}ckpt.pth.tar` in the run's folder, atomically.

    Args:
        args: Has `store_root` and `store_name`.
        state: What to pass to `torch.save`.
        is_best: Whether to write `{prefix}ckpt.best.pth.tar` too.
        prefix: The start of the files' names.
    """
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
    """Move features to another mean and variance, as `imbalance.calibrate_mean_var` does.

    Args:
        matrix: `(N, D)` features.
        m1: Their `(D,)` mean.
        v1: Their `(D,)` variance.
        m2: The `(D,)` mean to move to.
        v2: The `(D,)` variance to move to.
        clip_min: The lower bound of `v2 / v1`.
        clip_max: Its upper bound.
    """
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
    """Calibrate features that are distributions, as `imbalance.calibrate_mean_var_bayes` does.

    Args:
        matrix: `(N, 2 * H)`: H means, and then their variances.
        m1: `(2 * H,)`: the features' mean, and then that mean's own variance.
        v1: `(2 * H,)`, of which the first half is the features' variance.
        m2: As `m1`, to move to.
        v2: As `v1`, to move to.
        clip_min: The lower bound of the ratio of the variances.
        clip_max: Its upper bound.
    """
    return du.imbalance.calibrate_mean_var_bayes(matrix, m1, v1, m2, v2, (clip_min, clip_max))


def get_lds_kernel_window(kernel: WindowKind, ks: int, sigma: float, bins: int = 1) -> list[float]:
    """`imbalance.kernel_window`, as a list of `ks * bins` floats.

    Args:
        kernel: "gaussian", "triang", "laplace" or "normal".
        ks: The odd number of taps.
        sigma: The curve's scale, in taps.
        bins: The odd number of bins over which each tap is spread evenly.

    >>> get_lds_kernel_window("triang", 3, 2.0)
    [0.5, 1.0, 0.5]
    """
    return [float(tap) for tap in du.imbalance.kernel_window(kernel, ks, sigma, bins=bins)]
