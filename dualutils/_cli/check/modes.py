"""The per-step calls and the module adapters, compiled and in a CUDA graph."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import dualutils as du
from dualutils._cli.check.case import Case, Inputs, Step, as_precise_as
from dualutils._core import trees
from dualutils._core.backends import backend_of, is_array
from dualutils._core.probes import SelfCheck, probes_for, self_check_for
from dualutils._core.types import Array, Tree

CUDA_GRAPH = "CUDA graph"

# Two to warm a capture up, and two replays, so that a frozen value shows.
_STEPS = 4
_DECAY = 0.75

_Repeat: TypeAlias = Callable[..., Tree]
"""`repeat(step, *arguments)`: the last result of `_STEPS` calls of `step(*arguments)`."""


def cases_by_mode(backend: str, like: Array, cases: Sequence[Case]) -> dict[str, list[Case]]:
    """For each way to run on `like`'s device, by its name in the table, the cases to run so."""
    hooks, compiler = self_check_for(backend), str(probes_for(backend).COMPILER)
    steps = [case for case in cases if isinstance(case, Step)]
    modes: dict[str, list[Case]] = {
        backend: [*_adapters(hooks, _eagerly)],
        compiler: [
            *[_rerun(step, hooks.compile_for(step.function, like), step.grad) for step in steps],
            *_adapters(hooks, partial(_compiled, hooks, like)),
        ],
    }
    # Last, as a capture that fails can leave the device unusable.
    if hooks.can_capture(like):
        capturable = [step for step in steps if step.capturable]
        modes[CUDA_GRAPH] = [
            *[_rerun(x, partial(_replay_once, hooks, like, x.function), False) for x in capturable],
            *_adapters(hooks, partial(_captured, hooks, like)),
        ]
    return modes


def _rerun(step: Step, function: Callable[..., Tree], grad: bool) -> Step:
    """`step` through another function, against the same reference."""
    reference = step.reference or step.call
    return dataclasses.replace(step, function=function, reference=reference, grad=grad)


def _replay_once(
    hooks: SelfCheck, like: Array, function: Callable[..., Tree], *arguments: Tree
) -> Tree:
    def copy(_: trees.Path, leaf: Any) -> Any:
        return backend_of(leaf).copy(leaf) if is_array(leaf) else leaf

    def warm_up() -> None:
        function(*trees.map_leaves(copy, arguments))  # It may write to its arguments.

    return hooks.capture(partial(function, *arguments), warm_up, like)()


def _eagerly(step: Callable[..., Tree], *arguments: Any) -> Tree:
    return [step(*arguments) for _ in range(_STEPS)][-1]


def _compiled(hooks: SelfCheck, like: Array, step: Callable[..., Tree], *arguments: Any) -> Tree:
    return _eagerly(hooks.compile_with_modules(step, like), *arguments)


def _captured(hooks: SelfCheck, like: Array, step: Callable[..., Tree], *arguments: Any) -> Tree:
    call = partial(step, *arguments)
    replay = hooks.capture(call, call, like)
    return [replay() for _ in range(_STEPS - 2)][-1]


def _adapters(hooks: SelfCheck, repeat: _Repeat) -> Iterator[Case]:
    """Each adapter, trained for a few steps, against the functional calls that it wraps."""
    name = hooks.ADAPTERS
    if not all(map(importlib.util.find_spec, {"flax": ["flax", "optax"]}.get(name, []))):
        return
    data = Inputs()
    curriculum = du.curriculum.DataParameters(
        num_classes=5, num_instances=8, instance_lr=0.1, class_decay=0.01
    )
    fds = du.imbalance.FDS((0, 1, 2, 3, 4), (0.5, 1.0, 0.5))

    def adapter(kind: str) -> Any:
        # On use, so that a broken import is a failed row.
        return getattr(importlib.import_module(f"dualutils.{name}"), kind)

    def average(weight: Array, change: Array) -> Array:
        def step(model: Any, ema: Any, change: Array) -> None:
            model.weight[...] = model.weight[...] + change
            ema.update(model)

        model = hooks.new_model(weight)
        ema = adapter("ModelEMA")(model, _DECAY)
        repeat(step, model, ema, change)
        return ema.module.weight[...]

    def expected_average(weight: Array, change: Array) -> Array:
        return weight + change * np.sum(1 - _DECAY ** np.arange(1, _STEPS + 1))

    def train(*batch: Array) -> Tree:
        criterion = hooks.move_module(adapter("CurriculumLoss")(curriculum, across=False), batch[0])
        return repeat(lambda module, *batch: module(*batch), criterion, *batch), criterion.state

    def expected_training(*batch: Array) -> Tree:
        state = as_precise_as(batch[0], curriculum.init(like=batch[0]))
        for _ in range(_STEPS):
            loss, state = curriculum.step(state, *batch)
        return loss, state

    def smooth(features: Array, labels: Array) -> Tree:
        layer = hooks.move_module(adapter("FDSLayer")(fds, 4, across=False), features)
        layer(2 * features, labels)
        layer.end_epoch()
        smoothed = repeat(lambda module, *batch: module(*batch), layer, features, labels)
        layer.end_epoch()
        return smoothed, fds.apply(layer.state, features, labels)

    def expected_smoothing(features: Array, labels: Array) -> Tree:
        state = as_precise_as(features, fds.init(4, like=features))
        state = fds.end_epoch(fds.observe(state, 2 * features, labels))
        smoothed = fds.apply(state, features, labels)
        for _ in range(_STEPS):
            state = fds.observe(state, features, labels)
        return smoothed, fds.apply(fds.end_epoch(state), features, labels)

    weights = data.normal(4, 5), data.normal(4, 5)
    yield Case(f"{name}.ModelEMA", average, weights, reference=expected_average)
    batch = data.normal(12, 5), data.below(5, 12), data.below(8, 12)
    yield Case(f"{name}.CurriculumLoss", train, batch, reference=expected_training)
    rows = data.between(0.1, 2, 48, 4), data.between(0, 4, 48)
    yield Case(f"{name}.FDSLayer", smooth, rows, reference=expected_smoothing)
