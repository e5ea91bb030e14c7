"""Launching the kernels. As operators with shapes of their own, they compile and capture."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from dualutils_torch.kernels import review, summary

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
IS_INTERPRETED = not isinstance(summary.summarize_rows, triton.JITFunction)

_TILE = 4096  # Logits that a program holds at once: 32 for each thread.
_MOST_ROWS = 128
_WARPS = 4


def start_driver() -> None:
    triton.runtime.driver.active.get_current_target()


def tiling(classes: int) -> dict[str, int]:
    """A long row is read in tiles, and short ones share a tile."""
    columns = min(triton.next_power_of_2(classes), _TILE)
    # Each row has its own sums, so a tile of several is smaller, or they would not fit registers.
    return {"ROWS": max(min(_TILE // 4 // columns, _MOST_ROWS), 1), "COLUMNS": columns}


def _as_grid(logits: Tensor) -> Tensor:
    """`(outer, inner, C)`. It is a view of `logits[:, :-1]`, and of `(N, C, H, W)` maps."""
    outer = logits.shape[0] if logits.ndim > 1 else 1
    return logits.reshape(outer, math.prod(logits.shape[1:-1]), logits.shape[-1])


def _flat(*columns: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in columns]


@contextlib.contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    if IS_INTERPRETED:
        # It computes with NumPy, which warns of the NaN and inf that are defined results here.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    else:
        with torch.cuda.device(device):
            yield


def _launch(kernel: Any, programs: int, grid: Tensor, *arguments: Any) -> None:
    outer, inner, classes = grid.shape
    sizes = (outer * inner, inner, classes, *grid.stride())
    if programs:
        with _running_on(grid.device):
            kernel[(programs,)](grid, *sizes, *arguments, **tiling(classes), num_warps=_WARPS)


def _new_results(logits: Tensor, labels: Tensor, *_: Any) -> list[Tensor]:
    dtypes = [torch.float32] * 8 + [torch.int64] * 4 + [torch.float32] * 2
    return [logits.new_empty(labels.shape, dtype=dtype) for dtype in dtypes]


def _new_gradient(logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(_as_grid(logits)).view(logits.shape)


@torch.library.custom_op("dualutils::summarize", mutates_args=())
def summarize(
    logits: Tensor, labels: Tensor, mask: Tensor | None, temperature: Tensor | None
) -> list[Tensor]:
    results = _new_results(logits, labels)
    programs = triton.cdiv(labels.numel(), tiling(logits.shape[-1])["ROWS"])
    columns = _flat(labels, mask, temperature)
    _launch(summary.summarize_rows, programs, _as_grid(logits), *columns, *results)
    return results


@torch.library.custom_op("dualutils::summary_gradient", mutates_args=())
def summary_gradient(
    logits: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    temperature: Tensor | None,
    entropy: Tensor,
    top: Tensor,
    total: Tensor,
    of_log_prob: Tensor | None,
    of_logsumexp: Tensor | None,
    of_entropy: Tensor | None,
    of_mean_log_prob: Tensor | None,
) -> Tensor:
    grid, upstream = _as_grid(logits), (of_log_prob, of_logsumexp, of_entropy, of_mean_log_prob)
    gradient = torch.empty_like(grid)
    _write_gradient(grid, gradient, labels, mask, temperature, entropy, top, total, *upstream)
    return gradient.view(logits.shape)


@torch.library.custom_op("dualutils::summary_gradient_", mutates_args=("logits",))
def summary_gradient_(logits: Tensor, columns: list[Tensor | None]) -> None:
    """Over the `(rows, C)` logits themselves. Each program writes only the tile that it read."""
    _write_gradient(logits[:, None], logits[:, None], *columns)


def _write_gradient(grid: Tensor, gradient: Tensor, *columns: Tensor | None) -> None:
    (outer, inner, classes), tiles = grid.shape, tiling(grid.shape[-1])
    programs = triton.cdiv(outer * inner, tiles["ROWS"]) * triton.cdiv(classes, tiles["COLUMNS"])
    _launch(summary.write_gradient, programs, grid, *_flat(*columns), gradient, *gradient.stride())


@torch.library.custom_op(
    "dualutils::review_epoch", mutates_args=("histograms", "status", "history")
)
def review_epoch(histograms: Tensor, status: Tensor, history: Tensor, numbers: list[float]) -> None:
    sizes = {"BINS": len(histograms) // 2, "HISTORY": len(history)}
    with _running_on(status.device):
        review.review[(1,)](histograms, status, history, *numbers, **sizes, num_warps=_WARPS)


summarize.register_fake(_new_results)
summary_gradient.register_fake(_new_gradient)
