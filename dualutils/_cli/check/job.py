"""The cases that need every process of a job. Each must give what one process gives."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, as_precise_as
from dualutils._core import trees
from dualutils._core.backends import backend_of
from dualutils._core.probes import probes_for, self_check_for
from dualutils._core.types import Across, Array, Tree

_AXIS = "data"
_ROWS_PER_RANK = 12


def was_launched() -> bool:
    """Whether torchrun or srun started this process. An sbatch script's own commands run alone."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    by_srun = tasks.isdecimal() and int(tasks) > 1
    return by_srun or all(map(os.environ.get, ("RANK", "LOCAL_RANK")))


def cases(backend: str) -> Iterator[Case]:
    """The cases for a job whose group is running. Every rank makes the same data."""
    data = Inputs()
    yield from _between_steps(data)
    for utility, function, shared, batch in _inside_a_step(data):
        spread = partial(_on_own_rows, backend, function)
        yield Case(utility, spread, (shared, batch), reference=partial(function, across=None))


def _between_steps(data: Inputs) -> Iterator[Case]:
    distributed, accuracy = du.distributed, du.metrics.TopKAccuracy((1, 3))
    rank, size = distributed.rank(), distributed.world_size()

    def gather(tree: dict[str, Array]) -> Tree:
        # Rank r holds r rows, so the first has none.
        start = rank * (rank - 1) // 2
        return distributed.gather({name: x[start : start + rank] for name, x in tree.items()})

    def broadcast(tree: Tree) -> Tree:
        return distributed.broadcast(tree if rank == size - 1 else None, size - 1)

    def evaluate(logits: Array, labels: Array) -> Tree:
        state, seen = accuracy.init(), []
        for indices, mask in distributed.eval_batches(len(labels), 4):
            state = accuracy.update(state, logits[indices], labels[indices], mask=mask)
            seen.append((indices, mask))
        indices, mask = map(np.concatenate, zip(*seen, strict=True))
        rows = distributed.gather(logits[indices], indices=indices, mask=mask)
        return accuracy.compute(distributed.sync(accuracy, state)), rows

    def evaluate_alone(logits: Array, labels: Array) -> Tree:
        return accuracy.compute(accuracy.update(accuracy.init(), logits, labels)), logits

    rows = size * (size - 1) // 2
    mixed = {"floats": data.normal(rows, 3), "ints": data.below(9, rows), "flags": data.mask(rows)}
    exactly: dict[str, Any] = {"reference": lambda tree: tree, "rtol": 0, "atol": 0}
    yield Case("job: gather", gather, (mixed,), **exactly)
    yield Case("job: broadcast", broadcast, ({"weight": data.tied(64, 64)},), **exactly)
    dataset = data.normal(8 * size + 3, 5), data.below(5, 8 * size + 3)
    yield Case("job: exact evaluation", evaluate, dataset, reference=evaluate_alone)


def _on_own_rows(backend: str, function: Callable[..., Tree], shared: Tree, batch: Tree) -> Tree:
    start = du.distributed.rank() * _ROWS_PER_RANK
    own = trees.map_leaves(lambda _, x: x[start : start + _ROWS_PER_RANK], batch)
    hooks = self_check_for(backend)
    return hooks.over_processes(partial(function, across=_AXIS), _AXIS, shared, own)


def _inside_a_step(data: Inputs) -> Iterator[tuple[str, Callable[..., Tree], Tree, Tree]]:
    """Names, and a `function(shared, batch, across)` with its arguments, for the whole batch."""
    rows = _ROWS_PER_RANK * du.distributed.world_size()
    # Positive, so that a sum over many ranks does not cancel. Large and small messages differ.
    small, large = data.between(0.5, 2, rows, 4), data.between(0.5, 2, rows, 1100)
    labels, mask = data.below(4, rows), data.mask(rows)
    for features in (small, large):
        yield "job: all_reduce", _reduce, (), (features, labels)
        yield "job: all_gather", _gather, (), (features, labels, mask)
    yield "job: gradients", _gradient, data.between(0.5, 2, 4), small
    yield "job: metrics across", _metrics, (), (small, labels, mask)
    yield "job: curriculum across", _curriculum, (), (small, labels, data.below(rows, rows), mask)
    targets = data.between(0, 4, rows)
    yield "job: FDS across", _smooth, (small[:8], targets[:8]), (small, targets)


def _reduce(_: Tree, batch: Tree, across: Across) -> Tree:
    features, labels = batch
    xp, reduce = du.namespace(features), partial(du.distributed.all_reduce, across=across)
    return {
        "sum": reduce([xp.sum(features, axis=0), xp.sum(labels)]),
        "mean": reduce(xp.mean(features, axis=0), "mean"),
        "min": reduce(xp.min(features, axis=0), "min"),
        "max": reduce(xp.max(features, axis=0), "max"),
    }


def _gather(_: Tree, batch: Tree, across: Across) -> Tree:
    return du.distributed.all_gather(batch, across=across)


def _gradient(weight: Array, features: Array, across: Across) -> Array:
    """The mean over the ranks of the gradient of a loss that they share."""
    xp, distributed = du.namespace(features), du.distributed
    if across is None:
        return 2 * weight * (xp.mean(features**2, axis=0) + xp.mean(features, axis=0) ** 2)

    def loss(weight: Array) -> Array:
        rows = distributed.all_gather(features * weight, across=across)
        mean = distributed.all_reduce(xp.mean(features * weight, axis=0), "mean", across=across)
        return xp.sum(xp.mean(rows**2, axis=0) + mean**2)

    (gradient,) = probes_for(backend_of(weight).name).gradients(loss, [weight])
    return distributed.all_reduce(gradient, "mean", across=across)


def _metrics(_: Tree, batch: Tree, across: Across) -> Tree:
    logits, labels, mask = batch
    accuracy, mean = du.metrics.TopKAccuracy((1, 3)), du.metrics.Mean()
    start = as_precise_as(logits, mean.init(like=logits))
    averaged = mean.update(start, logits, mask=mask, across=across)
    counted = accuracy.update(accuracy.init(like=logits), logits, labels, mask=mask, across=across)
    return counted, averaged


def _curriculum(_: Tree, batch: Tree, across: Across) -> Tree:
    *arguments, mask = batch
    instances = _ROWS_PER_RANK * du.distributed.world_size()
    curriculum = du.curriculum.DataParameters(
        num_classes=4, num_instances=instances, instance_lr=0.1
    )
    state = as_precise_as(batch[0], curriculum.init(like=batch[0]))
    return curriculum.step(state, *arguments, mask=mask, across=across)


def _smooth(probe: Tree, batch: Tree, across: Across) -> Array:
    fds = du.imbalance.FDS((0, 2, 4), (0.5, 1.0, 0.5))
    state = as_precise_as(probe[0], fds.init(4, like=probe[0]))
    return fds.apply(fds.end_epoch(fds.observe(state, *batch, across=across)), *probe)
