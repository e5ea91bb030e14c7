"""The `utils.py` of LF-ViT, whose logging and distributed helpers descend from DeiT's."""

import builtins
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import dualutils as du
from dualutils._core import processes, validation
from dualutils._core.types import Array
from dualutils.compat import _imports, _torch
from dualutils.compat._labels import as_class_ids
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
__all__ += _imports.names()

_TIMEOUT_SECONDS = 1800  # Long enough for one rank to evaluate while the others wait.


def __getattr__(name: str) -> object:
    return _imports.find(__name__, name)


class AverageMeter(RunningAverage):
    """The latest `value`, and the weighted mean, `ave`."""

    @property
    def value(self) -> float:
        """The latest value."""
        return self._latest()

    @property
    def ave(self) -> float:
        """The mean of all values, each weighted by its `n`."""
        return self._mean()


def _load_checkpoint_for_ema(model_ema: Any, checkpoint: Any) -> None:
    """Hand a loaded `checkpoint` to `model_ema`, timm's `ModelEma`, which only reads files."""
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
    """Pass `args` and `kwargs` to `torch.save`, on rank 0. A path is written atomically."""
    if is_main_process():
        _torch.save(*args, **kwargs)


def init_distributed_mode(args: Any) -> None:
    """Under torchrun or SLURM, start torch's group, and silence `print` on all ranks but 0.

    Args:
        args: Has `dist_url`, where the processes meet; "env://" is `MASTER_ADDR` and `MASTER_PORT`.
            It gets `distributed`, and in a job `rank`, `world_size`, `gpu` and `dist_backend`.
    """
    url = getattr(args, "dist_url", "env://")
    launch = _launch.read_launch(None if url == "env://" else url)
    if launch is None:
        print("Not using distributed mode")
        args.distributed = False
        return
    cuda, group = _torch.import_torch().cuda, processes.group_of("torch")
    if not group.is_running():
        group.start(launch.rank, launch.size, launch.local_rank, launch.url, _TIMEOUT_SECONDS)
    args.rank, args.world_size, args.distributed = launch.rank, launch.size, True
    args.gpu = cuda.current_device() if cuda.is_available() else launch.local_rank
    args.dist_backend = "nccl" if cuda.is_available() else "gloo"
    print(f"| distributed init (rank {args.rank}): {url}", flush=True)
    du.distributed.barrier()
    setup_for_distributed(args.rank == 0)


def accuracy(output: Array, target: Array, topk: Sequence[int] = (1,)) -> Array:
    """`(N,)` floats: 1.0 for each sample whose label is among its highest logits, else 0.0.

    Args:
        output: `(N, C)` logits.
        target: `(N,)` or `(N, 1)` classes, as integers, floats or booleans.
        topk: Its first entry says how many logits count as the highest.

    >>> accuracy([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 2], topk=(2,)).tolist()
    [1.0, 0.0]
    """
    correct = du.metrics.topk_correct(output, as_class_ids("target", target), topk[0])
    return du.asarray(correct, dtype="float32")


def batch_index_select(x: Array, idx: Array) -> Array:
    """Each sample's own tokens, `(B, K)` or `(B, K, C)`.

    Args:
        x: `(B, N)` or `(B, N, C)`.
        idx: `(B, K)` indices, in [0, N).
    """
    return du.tokens.take(x, idx)


def get_index(
    idx: Array, image_size: int = 224, patch_size1: int = 32, patch_size2: int = 16
) -> Array:
    """The fine patches that cover some coarse cells.

    Args:
        idx: `(B, K)` coarse cells.
        image_size: The image's side, in pixels.
        patch_size1: A coarse cell's side, which divides the image's.
        patch_size2: A fine patch's side, which divides a cell's.

    Returns:
        `(B, K * (patch_size1 / patch_size2)**2)` indices, in the order of `tokens.fine_indices`.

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
    """The `(B, C)` result of `tokens.smoothness_loss` for the `(B, A, C, H, W)` maps `disp`."""
    return du.tokens.smoothness_loss(disp)


def generate(num: int, edge: int) -> tuple[list[Array], list[Array]]:
    """The cells inside and outside each square window of a square grid.

    Args:
        num: The grid's side.
        edge: The window's side.

    Returns:
        Two lists with a tensor for each window: `(edge**2,)`, and `(num**2 - edge**2,)`.
    """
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
    """Choose the cells to refine, from the most attended region.

    Args:
        batch_cls_attn: `(B, N)`: the class token's attention to each coarse cell.
        x: `(B, 1 + N, C)` coarse tokens, the class token first.
        alpha: The share of the region to keep, in (0, 1]. That is K cells, rounded up.
        region_size: The region's side, in cells.
        image_size: The image's side, in pixels.
        patch_size1: A coarse cell's side, which divides the image's.
        patch_size2: A fine patch's side, which divides a cell's.

    Returns:
        The kept cells' fine indices, as from `get_index`, and the `(B, N - K, C)` other tokens.
    """
    grid, ratio = _grid_and_ratio(image_size, patch_size1, patch_size2)
    cells = validation.integer("region_size", region_size) ** 2
    # Rounded up in floats, so that 0.28 of 25 is 8, as it was when existing models were trained.
    count = math.ceil(validation.number("alpha", alpha, 0, 1, above=True) * cells)
    kept, rest = du.tokens.select_region(batch_cls_attn, region_size, count / cells, grid=grid)
    return du.tokens.fine_indices(kept, grid, ratio), du.tokens.take(x, rest, prefix=1)
