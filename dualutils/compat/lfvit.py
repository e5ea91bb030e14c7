"""The `utils.py` of LF-ViT, whose logging and distributed helpers descend from DeiT's."""

import builtins
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import dualutils as du
from dualutils._core import processes, validation
from dualutils._core.types import Array
from dualutils.compat import _torch
from dualutils.compat._meters import RunningAverage
from dualutils.compat._metric_logger import MetricLogger, SmoothedValue
from dualutils.distributed import _launch

__all__ = [
    "AverageMeter",
    "MetricLogger",
    "SmoothedValue",
    "_load_checkpoint_for_ema",
    "accuracy",
    "batch_index_select",
    "block_information",
    "generate",
    "get_index",
    "get_rank",
    "get_world_size",
    "init_distributed_mode",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "save_on_master",
    "setup_for_distributed",
    "smooth_loss",
]

_TIMEOUT_SECONDS = 1800  # Long enough for one rank to evaluate while the others wait.


class AverageMeter(RunningAverage):
    """The latest `value`, and the weighted mean, `ave`."""

    @property
    def value(self) -> float:
        return self._latest()

    @property
    def ave(self) -> float:
        return self._mean()


def _load_checkpoint_for_ema(model_ema: Any, checkpoint: Any) -> None:
    """Hand a loaded checkpoint to timm's `ModelEma`, which only reads files."""
    file = io.BytesIO()
    _torch.save(checkpoint, file)
    file.seek(0)
    model_ema._load_checkpoint(file)


def setup_for_distributed(is_master: bool) -> None:
    """Silence `print` unless `is_master`, or unless it is called with `force=True`."""
    # Starting from the first `print` again lets a later call undo an earlier one.
    original: Callable[..., None] = getattr(builtins.print, "_unfiltered", builtins.print)

    def print(*args: Any, force: bool = False, **kwargs: Any) -> None:
        if is_master or force:
            original(*args, **kwargs)

    vars(print)["_unfiltered"] = original
    builtins.print = print


def is_dist_avail_and_initialized() -> bool:
    """Whether there is a process group, even of one process."""
    return processes.running() is not None


def get_world_size() -> int:
    """The number of processes; 1 without a group."""
    return du.distributed.world_size()


def get_rank() -> int:
    """This process's rank; 0 without a group."""
    return du.distributed.rank()


def is_main_process() -> bool:
    """Whether this is rank 0."""
    return du.distributed.is_main()


def save_on_master(*args: Any, **kwargs: Any) -> None:
    """`torch.save` on rank 0. A path is written atomically."""
    if is_main_process():
        _torch.save(*args, **kwargs)


def init_distributed_mode(args: Any) -> None:
    """Under torchrun or SLURM, start torch's group at `args.dist_url` and describe it in `args`."""
    launch = _launch.read_launch()
    if launch is None:
        print("Not using distributed mode")
        args.distributed = False
        return
    cuda, group = _torch.import_torch().cuda, processes.group_of("torch")
    if not group.is_running():
        url = launch.url if args.dist_url == "env://" else args.dist_url
        group.start(launch.rank, launch.size, launch.local_rank, url, _TIMEOUT_SECONDS)
    args.rank, args.world_size, args.distributed = launch.rank, launch.size, True
    args.gpu = cuda.current_device() if cuda.is_available() else launch.local_rank
    args.dist_backend = "nccl" if cuda.is_available() else "gloo"
    print(f"| distributed init (rank {args.rank}): {args.dist_url}", flush=True)
    du.distributed.barrier()
    setup_for_distributed(args.rank == 0)


def accuracy(output: Array, target: Array, topk: Sequence[int] = (1,)) -> Array:
    """1.0 for each sample whose label is among its `topk[0]` highest logits, else 0.0.

    >>> accuracy([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 2], topk=(2,)).tolist()
    [1.0, 0.0]
    """
    return du.asarray(du.metrics.topk_correct(output, target, topk[0]), dtype="float32")


def batch_index_select(x: Array, idx: Array) -> Array:
    """Each sample's own tokens: `(B, N)` or `(B, N, C)` by `(B, K)` indices."""
    return du.tokens.take(x, idx)


def get_index(
    idx: Array, image_size: int = 224, patch_size1: int = 32, patch_size2: int = 16
) -> Array:
    """The patches of `patch_size2` that cover the cells `idx` of `patch_size1`.

    >>> get_index([[8]]).tolist()
    [[30, 31, 44, 45]]
    """
    return du.tokens.fine_indices(idx, *_grid_and_ratio(image_size, patch_size1, patch_size2))


def _grid_and_ratio(image_size: int, coarse: int, fine: int) -> tuple[int, int]:
    coarse, fine = (
        validation.integer("patch_size1", coarse),
        validation.integer("patch_size2", fine),
    )
    if validation.integer("image_size", image_size) % coarse or coarse % fine:
        raise ValueError(
            "image_size must be a multiple of patch_size1, and that of patch_size2, "
            f"got {image_size}, {coarse} and {fine}"
        )
    return image_size // coarse, coarse // fine


def smooth_loss(disp: Array) -> Array:
    """See `tokens.smoothness_loss`."""
    return du.tokens.smoothness_loss(disp)


def generate(num: int, edge: int) -> tuple[list[Array], list[Array]]:
    """The cells inside and outside each `edge` x `edge` window of a `num` x `num` grid."""
    inside, outside = du.convert(du.tokens.regions(num, edge), "torch")
    return list(inside), list(outside)


def block_information(
    batch_cls_attn: Array,
    x: Array,
    alpha: float,
    region_size: int,
    image_size: int = 224,
    patch_size1: int = 32,
    patch_size2: int = 16,
) -> tuple[Array, Array]:
    """The fine indices of the cells kept from the most attended region, and the other tokens.

    `x` starts with one class token.
    """
    grid, ratio = _grid_and_ratio(image_size, patch_size1, patch_size2)
    cells = validation.integer("region_size", region_size) ** 2
    # Rounded up in floats, so that 0.28 of 25 is 8, as it was when existing models were trained.
    count = math.ceil(validation.number("alpha", alpha, 0, 1, above=True) * cells)
    kept, rest = du.tokens.select_region(batch_cls_attn, region_size, count / cells, grid=grid)
    return du.tokens.fine_indices(kept, grid, ratio), du.tokens.take(x, rest, prefix=1)
