"""Training batches that resume exactly, augmentation included, through a DataLoader."""

import functools
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, default_collate, get_worker_info

from dualutils import distributed
from dualutils._core.arrays import read_step
from dualutils._core.types import Array

# Datasets and transforms draw from NumPy's legacy generator.
# ruff: noqa: NPY002

_SET_HERE = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


@dataclass(frozen=True)
class _Step:
    """What a worker is asked for. Any dataset but `_SeededBatches` would ignore the seeds."""

    indices: NDArray[np.int64]
    seeds: NDArray[np.uint32]

    def _refuse(self) -> NoReturn:
        raise TypeError(
            "make the DataLoader with TrainSampler.loader(...), which seeds each sample"
        )

    __iter__ = __index__ = _refuse


class TrainSampler:
    """The batches of `distributed.train_batches`, for a map-style dataset and a DataLoader.

    Before each sample is read, Python's, NumPy's and torch's CPU generators are seeded for it. So
    its random transforms depend only on `seed`, the epoch and its index, with any number of
    workers or processes. The loop's own generators are left as they were.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        global_batch_size: Samples in a step, over all processes.
        seed: Chooses the shuffles and the augmentation. Pass the same one on every process.
        start: The first step to yield, which is the number of steps already taken. It may be any
            backend's scalar.
        epochs: Stop after this many epochs, counted from step 0. None never stops.

    Attributes:
        steps_per_epoch: The number of whole batches in the dataset.

    >>> sampler = TrainSampler([10, 11, 12, 13, 14], 2, epochs=1)
    >>> for batch, indices in sampler.loader(num_workers=0):
    ...     print(batch.tolist(), indices.tolist())
    [13, 14] [3, 4]
    [11, 10] [1, 0]
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        *,
        seed: int = 0,
        start: int | Array = 0,
        epochs: int | None = None,
    ) -> None:
        indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexable or isinstance(dataset, torch.utils.data.IterableDataset):
            raise TypeError(
                f"dataset must have a length and be read by index, got {type(dataset).__name__}"
            )
        self._dataset = dataset
        self._batches = functools.partial(
            distributed.train_batches,
            len(dataset),
            global_batch_size,
            seed=seed,
            start=read_step("start", start),  # Now, since a tensor may go on counting.
            epochs=epochs,
        )
        batches = self._batches()  # It checks the arguments.
        self.steps_per_epoch = len(dataset) // int(global_batch_size)
        self._length = None if epochs is None else len(batches)
        self._has_ended = False
        self._taken = 0  # Batches that have reached a loop, over all passes.
        self._prefetched = 0  # How far the loader's workers are ahead of that loop.

    def loader(
        self, *, collate_fn: Callable[[list[Any]], Any] | None = None, **options: Any
    ) -> DataLoader[Any]:
        """A DataLoader that yields `(batch, indices)` for each step, through all the epochs.

        Args:
            collate_fn: Joins a list of samples, as in a DataLoader. If it is random, it repeats
                on the same number of processes.
            **options: The DataLoader's other arguments, such as `num_workers` and `pin_memory`,
                but none that chooses the batches.

        Returns:
            The loader. `indices` is an int64 tensor of the samples' positions in the dataset.
        """
        for name in _SET_HERE:
            if name in options:
                raise TypeError(f"TrainSampler chooses the batches, so loader takes no {name}")
        if not options.get("in_order", True):
            raise ValueError("a run resumes only from batches in order, got in_order=False")
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        # Without one, starting the loader draws from the generator that a resume has just restored.
        options["generator"] = options.get("generator") or torch.Generator()
        batches: Any = _SeededBatches(self._dataset, collate_fn or default_collate)
        loader = DataLoader(batches, None, sampler=self, collate_fn=_unchanged, **options)
        self._prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        return loader

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a TrainSampler with epochs=None never ends, and has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        # One batch is only a look at the data.
        if self._taken > 1 or (self._has_ended and self._length):
            warnings.warn(
                "this TrainSampler is repeating the same batches and augmentation. One pass covers "
                "all the epochs, so give it epochs= and loop over its loader once",
                stacklevel=2,
            )
        for position, (indices, seeds) in enumerate(self._batches()):
            self._taken += position == 0 or position > self._prefetched
            yield _Step(indices, seeds)
        self._has_ended = True


class _SeededBatches:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, step: _Step) -> tuple[Any, Tensor]:
        if get_worker_info() is not None:
            return self._read(step)
        states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        try:
            return self._read(step)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])

    def _read(self, step: _Step) -> tuple[Any, Tensor]:
        samples = []
        for index, seed in zip(step.indices.tolist(), step.seeds.tolist(), strict=True):
            random.seed(seed)
            np.random.seed(seed)
            # From one seed, NumPy and torch would draw the same bits.
            torch.default_generator.manual_seed(seed ^ 0xFFFFFFFF)
            samples.append(self._dataset[index])
        return self._collate(samples), torch.from_numpy(step.indices.copy())


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    # Launchers signal every process of a job. A worker that died of it would make the loop raise
    # before it has saved, so only the parent's SIGTERM ends one. An orphan ends by itself.
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()) is not None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_told, args=(parent.pid,), daemon=True).start()
    if user_init is not None:
        user_init(worker_id)


def _exit_when_told(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)  # As torch's own handler does.
