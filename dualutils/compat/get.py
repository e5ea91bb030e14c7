"""The `utils.py` of the Generative Equilibrium Transformer (GET)."""

import logging
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import dualutils as du
from dualutils._core import trees, validation
from dualutils._core.backends import backend_of, load_backend
from dualutils._core.files import StrPath
from dualutils._core.types import Array
from dualutils.compat import _imports, _torch
from dualutils.generative._statistics import require_same_protocol
from dualutils.monitor._logger import attach_handlers

__all__ = [
    "compute_fid_is",
    "create_logger",
    "num_to_groups",
    "requires_grad",
    "sample_fid",
    "sample_image",
    "save_ckpt",
    "update_ema",
]
__all__ += _imports.names()

_GRID_SIDE = 16
_INCEPTION_BATCH = 50
# Rounding stops an average short of its target. Beyond this share of its value, that is a fault.
_TOLERATED_GAP = 0.01
# For each `ema_model`, wider copies of the parameters whose own dtype would stall.
_wide_averages: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def __getattr__(name: str) -> object:
    return _imports.find(__name__, name)


def create_logger(logging_dir: StrPath | None = None) -> logging.Logger:
    """Send the root logger to the console, on rank 0 only, and return a logger.

    Args:
        logging_dir: A folder in which the lines also go to `log.txt`.
    """
    root = logging.getLogger()
    attach_handlers(root, logging_dir)
    # Any earlier `logging.warning` adds a console handler, which would repeat lines on every rank.
    for handler in root.handlers[:]:
        if type(handler) is logging.StreamHandler and handler.stream in (sys.stderr, sys.stdout):
            root.removeHandler(handler)
    # Not named after this module: its records would stop at the logger of `monitor.get_logger`.
    return logging.getLogger("utils")


def update_ema(ema_model: Any, model: Any, decay: float = 0.9999) -> None:
    """Move an average's parameters toward a model's, in place. Buffers stay as they are.

    Where their dtype is too coarse to move, a wider copy is kept for as long as `ema_model` lives.

    Args:
        ema_model: The torch module that holds the average.
        model: The module being trained, which may be wrapped by DDP or `torch.compile`.
        decay: The share of the average that is kept.
    """
    torch, weight = _torch.import_torch(), 1 - validation.number("decay", decay, 0, 1)
    averages, params = _torch.parameters(ema_model), _torch.parameters(model)
    trees.require_same_shapes("model", trees.flatten(params), "ema_model", trees.flatten(averages))
    names = {id(average): name for name, average in averages.items()}.values()  # Tied ones once.
    wide = _wide_averages.setdefault(ema_model, {})
    with torch.no_grad():
        moving = {name: _widened(averages[name], wide, name, weight) for name in names}
        load_backend("torch").blend(
            [*moving.values()], [params[n] for n in names], weight, True, True
        )
        for name, average in moving.items():
            if average is not averages[name]:
                averages[name].copy_(average)


def _widened(average: Any, wide: dict[str, Any], name: str, weight: float) -> Any:
    torch = _torch.import_torch()
    if not average.is_floating_point() or weight == 0:
        return average
    dtypes = (average.dtype, torch.float32)
    dtype = next(
        (x for x in dtypes if torch.finfo(x).eps / 2 < weight * _TOLERATED_GAP), torch.float64
    )
    if dtype == average.dtype:
        return average
    kept = wide.get(name)
    if kept is None or (kept.dtype, kept.device) != (dtype, average.device):
        kept = wide[name] = average.to(dtype)
    # What the program has written since, as by `load_state_dict`, counts.
    return kept.copy_(torch.where(kept.to(average.dtype) == average, kept, average))


def requires_grad(model: Any, flag: bool = True) -> None:
    """Set `requires_grad` to `flag` on all parameters of the torch module `model`."""
    _torch.set_requires_grad(model, flag)


def save_ckpt(args: Any, model: Any, ema: Any, opt: Any, checkpoint_path: StrPath) -> None:
    """Write a `torch.save` file with the keys "args", "model", "ema" and "opt", atomically.

    Args:
        args: The run's settings, which are pickled whole.
        model: The module being trained, wrapped or not.
        ema: The module that holds the average.
        opt: The optimiser.
        checkpoint_path: The file.
    """
    states = {"model": _torch.unwrap(model), "ema": ema, "opt": opt}
    checkpoint = {"args": args} | {name: owner.state_dict() for name, owner in states.items()}
    _torch.save(checkpoint, checkpoint_path)


def sample_image(
    args: Any,
    model: Any,
    device: Any,
    image_path: StrPath,
    set_train: bool = False,
    cond: bool = False,
) -> None:
    """Save a 16 x 16 grid of samples.

    Args:
        args: Has `input_size`, the side S of an image.
        model: A torch module that maps `(N, 3, S, S)` noise, and `(N,)` classes or None, to
            `(N, 3, S, S)` images in [-1, 1].
        device: Where the model runs.
        image_path: The file.
        set_train: Whether to leave the model in training mode, and not in evaluation mode.
        cond: Whether to pass it random classes, below `args.num_classes`.
    """
    images = _sample(args, model, device, [_GRID_SIDE**2], set_train, cond)
    pixels = du.generative.to_uint8(images)
    du.generative.save_image_grid(pixels, image_path, columns=_GRID_SIDE, layout="NCHW")


def num_to_groups(num: int, divisor: int) -> list[int]:
    """The sizes of the batches that `num` samples make, at most `divisor` in each.

    >>> num_to_groups(10, 4)
    [4, 4, 2]
    """
    full, rest = divmod(validation.integer("num", num, 0), validation.integer("divisor", divisor))
    return [divisor] * full + [rest] * (rest > 0)


def sample_fid(
    args: Any, model: Any, device: Any, rank: int, set_train: bool = False, cond: bool = False
) -> Array:
    """Draw this rank's share of the samples for an FID.

    Args:
        args: Has `eval_samples` for all ranks, `eval_batch_size`, and `input_size`, the side S.
        model: A torch module that maps `(N, 3, S, S)` noise, and `(N,)` classes or None, to
            `(N, 3, S, S)` images in [-1, 1].
        device: Where the model runs.
        rank: This process's rank. Ranks draw different samples even if they have one seed, and on
            each, torch's generator ends where drawing the noise from it would leave it.
        set_train: Whether to leave the model in training mode, and not in evaluation mode.
        cond: Whether to pass it random classes, below `args.num_classes`.

    Returns:
        `(eval_samples / world_size, 3, S, S)` images.
    """
    torch, processes = _torch.import_torch(), du.distributed.world_size()
    share, left_over = divmod(validation.integer("args.eval_samples", args.eval_samples), processes)
    if left_over:
        raise ValueError(
            f"args.eval_samples must divide among {processes} processes, got {args.eval_samples}"
        )
    sizes = num_to_groups(share, validation.integer("args.eval_batch_size", args.eval_batch_size))
    generator = None
    if rank != 0:
        generator = torch.Generator().set_state(torch.get_rng_state())
        generator.manual_seed(int(torch.randint(2**62, (), generator=generator)) + rank)
    return _sample(args, model.to(device), device, sizes, set_train, cond, generator)


def _sample(
    args: Any,
    model: Any,
    device: Any,
    sizes: list[int],
    set_train: bool,
    cond: bool,
    generator: Any = None,
) -> Array:
    torch = _torch.import_torch()

    def draw(size: int, source: Any) -> tuple[Array, Array]:
        z = torch.randn(size, 3, args.input_size, args.input_size, generator=source)
        return z, torch.randint(args.num_classes, (size,), generator=source) if cond else None

    def batch(size: int) -> Array:
        # Always drawn, so that later training gets the random numbers that it got in the original.
        z, c = draw(size, None)
        if generator is not None:
            z, c = draw(size, generator)
        return model(z.to(device), None if c is None else c.to(device))

    model.eval()
    try:
        with torch.no_grad():
            return torch.cat([batch(size) for size in sizes])
    finally:
        if set_train:
            model.train()


def compute_fid_is(args: Any, all_images: Iterable[Array], rank: int) -> tuple[float, float]:
    """The FID and the Inception Score, in that order.

    Args:
        args: Has `stat_path`, an `.npz` file with the real images' statistics.
        all_images: `(N, 3, H, W)` batches in [-1, 1].
        rank: This process's rank. Rank 0 shows its progress.
    """
    generative = du.generative
    reference = generative.load_statistics(args.stat_path)
    network, probabilities = generative.Inception(), []
    require_same_protocol(str(args.stat_path), reference.protocol, "Inception", network.protocol)

    def batches() -> Iterator[Array]:
        for images in all_images:
            for start in range(0, len(images), _INCEPTION_BATCH):
                batch = images[start : start + _INCEPTION_BATCH]
                if (batch != batch).any():
                    raise ValueError("all_images holds NaN pixels; the model has likely diverged")
                yield generative.to_uint8(batch)

    def extract(pixels: Array) -> Array:
        # Through the host, so that images gathered on the CPU still run on an accelerator.
        with du.use_backend(backend_of(pixels).name):
            output = network(du.to_numpy(pixels), layout="NCHW")
        probabilities.append(du.to_numpy(output.probabilities))
        return output.features

    found = generative.statistics(batches(), extractor=extract, layout="NCHW", progress=rank == 0)
    rows = np.concatenate(probabilities)
    score, mixed = generative.inception_score(rows, shuffle=False), generative.inception_score(rows)
    if mixed.mean - score.mean > 2 * mixed.std:  # The original's figure, unless order spoils it.
        score = mixed
    return generative.frechet_distance(found, reference), score.mean
