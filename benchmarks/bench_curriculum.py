"""A donated curriculum step with its backward pass, and the audit, against plain cross-entropy."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import torch

import dualutils as du
from harness import Call, Row, compare, place

BATCH, CLASSES = 256, 1000


def inputs(backend: str, device: str, instances: int, size: int = BATCH) -> Any:
    """Logits, labels, and ever-changing indices, so that the tables do not sit in the cache."""
    rng = np.random.default_rng(0)
    logits, labels = (
        rng.standard_normal((size, CLASSES), np.float32),
        rng.integers(0, CLASSES, size),
    )
    indices = list(rng.integers(0, instances, (256, size)))
    logits, labels, indices = place((logits, labels, indices), backend, device)
    return logits, labels, itertools.cycle(indices)


def curriculum_step(
    backend: str, device: str, instances: int, size: int = BATCH, *, by_class: bool = False
) -> Call:
    logits, labels, indices = inputs(backend, device, instances, size)
    curriculum = du.curriculum.DataParameters.for_run(instances, batch_size=size, epochs=90)
    if by_class:
        curriculum = du.curriculum.DataParameters(
            num_classes=CLASSES, num_instances=instances, instance_lr=0.1
        )
    state = curriculum.init(like=logits)

    def loss_of(logits: Any, state: Any, labels: Any, indices: Any) -> Any:
        return curriculum.step(state, logits, labels, indices, donate=True)

    def on_torch() -> Any:
        loss, _ = loss_of(logits.requires_grad_(), state, labels, next(indices))
        return torch.autograd.grad(loss, logits)

    compiled = jax.jit(jax.value_and_grad(loss_of, has_aux=True), donate_argnums=1)

    def on_jax() -> Any:
        nonlocal state
        (_, state), gradient = compiled(logits, state, labels, next(indices))
        return gradient

    return on_torch if backend == "torch" else on_jax


def audit_step(backend: str, device: str, instances: int) -> Call:
    logits, labels, indices = inputs(backend, device, instances)
    audit = du.curriculum.LabelAudit(instances)
    state = audit.init(like=logits)
    update = functools.partial(audit.update, donate=True)
    if backend == "jax":
        update = jax.jit(audit.update, donate_argnums=0)

    def step() -> Any:
        nonlocal state
        state = update(state, logits, labels, next(indices))
        return state

    return step


def in_turn(*calls: Call) -> Call:
    return lambda: [call() for call in calls]


def cross_entropy_step(backend: str, device: str) -> Call:
    logits, labels, _ = inputs(backend, device, 1)
    if backend == "torch":
        logits.requires_grad_()
        return lambda: torch.autograd.grad(
            torch.nn.functional.cross_entropy(logits, labels), logits
        )
    per_row = optax.softmax_cross_entropy_with_integer_labels
    compiled = jax.jit(jax.value_and_grad(lambda z, y: per_row(z, y).mean()))
    return lambda: compiled(logits, labels)


def rows(device: str) -> Iterator[Row]:
    for backend in ("torch", "jax"):
        plain = {"cross-entropy": cross_entropy_step(backend, device)}
        yield compare(
            "Curriculum (for_run) step + backward, 256 x 1000, 1.28M instances",
            backend,
            curriculum_step(backend, device, 1_280_000),
            plain,
            tenfold=curriculum_step(backend, device, 1_280_000, 10 * BATCH),
            at_most=2.5,
        )
        yield compare(
            "The same with class temperatures too",
            backend,
            curriculum_step(backend, device, 1_280_000, by_class=True),
            plain,
            at_most=2.5,
        )
        yield compare(
            "LabelAudit.update, 256 x 1000, 1.28M instances",
            backend,
            audit_step(backend, device, 1_280_000),
            plain,
            at_most=1,
        )
        yield compare(
            "Curriculum (for_run) step + backward + LabelAudit.update",
            backend,
            in_turn(*(step(backend, device, 1_280_000) for step in (curriculum_step, audit_step))),
            plain,
            at_most=3.5,
        )
        for name, step in (("Curriculum step", curriculum_step), ("LabelAudit.update", audit_step)):
            yield compare(
                f"{name}, 12.8M instances",
                backend,
                step(backend, device, 12_800_000),
                {"with 50,000": step(backend, device, 50_000)},
                at_most=1.3,
            )
