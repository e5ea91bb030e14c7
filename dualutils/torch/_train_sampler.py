"""Training batches that resume exactly, augmentation included, through a DataLoader."""

import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, default_collate, get_worker_info

from dualutils import distributed
from dualutils._core.arrays import read_step
from dualutils._core.types import Array
from dualutils.distributed._batches import generate
from dualutils.torch import _lightning_place, _workers

# Datasets and transforms draw from NumPy's legacy generator.
# ruff: noqa: NPY002

_SET_HERE = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_SECOND_PASS = (
    "a second pass over this TrainSampler would repeat the same batches and augmentation. One "
    "pass covers all the epochs: give it epochs= and loop over its loader once (in Lightning, "
    "max_epochs=1), or make a new one with start="
)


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


class TrainSampler(DistributedSampler[Any]):
    """The batches of `distributed.train_batches`, for a map-style dataset and a DataLoader.

    Before each sample is read, Python's, NumPy's and torch's CPU generators are seeded for it. So
    its random transforms depend only on `seed`, the epoch and its index, with any number of
    workers or processes. The loop's own generators are left as they were.

    It is a `DistributedSampler`, by which trainers know not to share the batches out again.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        global_batch_size: Samples in a step, over all processes.
        seed: Chooses the shuffles and the augmentation. Pass the same one on every process.
        start: The first step to yield, which is the number of steps already taken. It may be any
            backend's scalar.
        epochs: Stop after this many epochs, counted from step 0. None never stops.

    Attributes:
        start: The first step that it yields.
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
        self.dataset: Any = dataset
        self.seed = seed
        self.start = read_step("start", start)  # Now, since a tensor may go on counting.
        self._batches = functools.partial(
            distributed.train_batches, len(dataset), global_batch_size, seed=seed, epochs=epochs
        )
        self._order = self._batches(start=self.start)._order  # It checks the arguments.
        self._stop = None if epochs is None else len(self._batches())
        self.steps_per_epoch = len(dataset) // self._order.global_batch_size
        self._taken = 0  # Batches that have reached a loop, over all passes.

    def loader(
        self, *, collate_fn: Callable[[list[Any]], Any] | None = None, **options: Any
    ) -> DataLoader[Any]:
        """A DataLoader that yields `(batch, indices)` for each step, through all the epochs.

        Loop over it once. A second pass would repeat the first, and raises, unless that only
        looked at one batch. It may go through Accelerate's `prepare`, and to Lightning with
        `max_epochs=1`, whose checkpoints then hold its place.

        Its workers outlive a SIGTERM, SIGUSR1 or SIGUSR2 that is sent to the whole job, so that the
        loop can save. For that, "forkserver" workers are spawned.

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
        if options.get("num_workers"):
            context = options.get("multiprocessing_context")
            options["multiprocessing_context"] = _workers.surviving(context)
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        if options.get("generator") is None:
            # The workers' seeds. Drawing them would move the generator that a resume has restored.
            seed = hash((torch.initial_seed(), int(self.seed), self.start, distributed.rank()))
            options["generator"] = torch.Generator().manual_seed(seed)
        batches: Any = _SeededBatches(self.dataset, collate_fn or default_collate)
        return _Loader(batches, None, sampler=self, collate_fn=_unchanged, **options)

    def __len__(self) -> int:
        return len(self._batches(start=self.start))

    def __iter__(self) -> Iterator[Any]:
        return (_Step(*batch) for batch in self._batches(start=self.start))

    def _every_share(self, read_ahead: int) -> Iterator[_Step]:
        """Each step's shares in rank order, for a loader whose deliveries cannot be counted."""
        self._require_first_pass()
        size, left = self._order.global_batch_size, None if self._stop is None else len(self)
        steps = generate(len(self.dataset), size, int(self.seed), self.start, 0, size)
        for position, step in enumerate(itertools.islice(steps, left)):
            self._taken += position == 0 or position > read_ahead
            yield from map(_Step, *(np.split(x, distributed.world_size()) for x in step))

    def _require_first_pass(self) -> None:
        if self._taken > 1:  # One batch is only a look at the data.
            raise RuntimeError(_SECOND_PASS)


class _Loader(DataLoader[Any]):
    """Counts the batches that reach the loop, and shows each trainer what that one expects."""

    sampler: TrainSampler
    _auto_collation = False  # torch is to use `sampler`, although there is a `batch_sampler`.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        prefetched = self.num_workers * (self.prefetch_factor or 0)
        vars(self)["batch_sampler"] = _ForAccelerate(self.sampler, prefetched + 1)
        self._step = self.sampler.start
        self._place = _lightning_place.Place(self._step, self.sampler._stop, self.sampler._order)

    def __iter__(self) -> Any:
        if (loop := _lightning_place.fit_loop_of(self)) is not None:
            return self._read_for_lightning(self._place.follow(loop, self))
        self.sampler._require_first_pass()  # Before torch has half made its iterator.
        return self._read()

    def _read(self) -> Iterator[Any]:
        self._step = self.sampler.start
        return map(self._count, super().__iter__())

    def _read_for_lightning(self, step: int) -> Iterator[Any]:
        # A generator, since Lightning also makes an iterator for a run that has ended.
        self.sampler.start = step
        if self.sampler._stop is not None and step >= self.sampler._stop:
            raise RuntimeError(_SECOND_PASS)
        yield from self._read()

    def _count(self, batch: Any) -> Any:
        self._step += 1
        self.sampler._taken += 1
        return batch

    def __len__(self) -> int:
        is_lightning = sys._getframe(1).f_code.co_name in ("sized_len", "setup_data")
        if not is_lightning or (loop := _lightning_place.fit_loop_of(self)) is None:
            return len(self.sampler)
        left = len(self.sampler._batches(start=self._place.follow(loop, self)))
        return _lightning_place.carried(loop) + left or 1  # With 0 it would skip epochs silently.

    def state_dict(self) -> dict[str, int]:
        place = {"step": self._step} if self._place.progress is None else self._place.state_dict()
        return place | self.sampler._order._asdict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        if (loop := _lightning_place.fit_loop_of(self)) is not None:
            self._place.follow(loop, self)
            return
        self.sampler._order.require_same(state)
        self.sampler.start = self._place.start = self._step = read_step("step", state["step"])
        self.sampler._taken, self._place.progress = 0, None


class _ForAccelerate:
    """Accelerate rebuilds a loader, and keeps every nth batch of its `batch_sampler`."""

    drop_last = True  # Every step is whole. Older releases would open the first ones, to pad with.

    def __init__(self, sampler: TrainSampler, read_ahead: int) -> None:
        self._sampler, self._read_ahead = sampler, read_ahead

    def __len__(self) -> int:
        return len(self._sampler) * distributed.world_size()

    def __iter__(self) -> Iterator[_Step]:
        return self._sampler._every_share(self._read_ahead)


class _SeededBatches:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return len(self.dataset)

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

    __getitems__ = __getitem__  # What Accelerate's loader calls.

    def _read(self, step: _Step) -> tuple[Any, Tensor]:
        samples = []
        for index, seed in zip(step.indices.tolist(), step.seeds.tolist(), strict=True):
            random.seed(seed)
            np.random.seed(seed)
            # From one seed, NumPy and torch would draw the same bits.
            torch.default_generator.manual_seed(seed ^ 0xFFFFFFFF)
            samples.append(self.dataset[index])
        return self._collate(samples), torch.from_numpy(step.indices.copy())


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    _workers.catch_signals()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # torch goes on reading the wrapper.
    if user_init is not None:
        user_init(worker_id)
