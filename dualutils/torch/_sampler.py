"""Exact evaluation through an ordinary DataLoader."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Sampler

from dualutils import distributed


class EvalSampler(Sampler[list[int]]):
    """A `batch_sampler` that shares a dataset out as `distributed.eval_batches` does.

    Every process gets as many batches, all full-sized. `masked` adds to each batch its samples'
    indices and the mask that hides the padding.

    Args:
        dataset: The dataset, or its length.
        batch_size: Samples in each process's batch.

    >>> from torch.utils.data import DataLoader
    >>> dataset = [10, 11, 12]
    >>> sampler = EvalSampler(dataset, batch_size=2)
    >>> for batch, indices, mask in sampler.masked(DataLoader(dataset, batch_sampler=sampler)):
    ...     print(batch[mask].tolist())
    [10, 11]
    [12]
    """

    def __init__(self, dataset: Sized | int, batch_size: int) -> None:
        size = len(dataset) if isinstance(dataset, Sized) else dataset
        self._batches = distributed.eval_batches(size, batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        return (indices.tolist() for indices, _ in self._batches)

    def masked(self, loader: Iterable[Any]) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Yield `(batch, indices, mask)` from a loader whose `batch_sampler` is this one.

        Args:
            loader: The DataLoader, or a wrapper that yields its batches in order.

        Yields:
            Each batch, with int64 `indices` and a boolean `mask` of shape `(batch_size,)`. The
            mask is False for padding.
        """
        if not getattr(loader, "in_order", True):
            raise ValueError("loader must keep its batches in order, got in_order=False")
        if isinstance(loader, DataLoader) and loader.batch_size is not None:
            raise ValueError(
                f"loader makes its own batches of {loader.batch_size}, which the indices and masks "
                "would not describe; pass this EvalSampler as its batch_sampler"
            )
        if isinstance(loader, Sized) and len(loader) != len(self):
            raise ValueError(
                f"loader has {len(loader)} batches for this sampler's {len(self)}. They are "
                "already this process's share, so do not pass it to Accelerate's prepare"
            )
        for batch, (indices, mask) in zip(loader, self._batches, strict=True):
            yield batch, torch.tensor(indices), torch.tensor(mask)
