"""The pass over the logits, alone and with all that reads it, in time and in peak memory."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.nn import functional

import dualutils as du
from harness import Call, Row, measure, place

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.memory import jax_peak, torch_peak

INSTANCES = 100_000
# Rows, classes, dtype, and the most time that everything may take over plain cross-entropy's.
SIZES = {
    "cpu": [
        (256, 1000, "float32", 4.5),
        (1024, 32_000, "float32", 3),
        (1024, 32_000, "bfloat16", 3),
    ],
    "cuda": [(256, 1000, "float32", None), (8192, 128_256, "bfloat16", None)],
}


class Work(NamedTuple):
    call: Call
    peak: Callable[[], int]


class Readers:
    """The curriculum, the audit and four metrics: top-1, top-5, macro F1 and calibration."""

    def __init__(self, rows: int, classes: int) -> None:
        self.curriculum = du.curriculum.DataParameters.for_run(
            INSTANCES, batch_size=rows, epochs=90
        )
        self.audit = du.curriculum.LabelAudit(INSTANCES)
        self.metrics = du.metrics.Collection(
            top=du.metrics.TopKAccuracy((1, 5)),
            classes=du.metrics.Classification(classes),
            calibration=du.metrics.Calibration(),
        )

    def init(self, like: Any) -> Any:
        return tuple(each.init(like=like) for each in (self.curriculum, self.audit, self.metrics))

    def step(self, logits: Any, states: Any, labels: Any, indices: Any) -> Any:
        summary = du.logits.summarize(logits, labels)
        loss, tables = self.curriculum.step(states[0], summary, labels, indices, donate=True)
        record = self.audit.update(states[1], summary, labels, indices, donate=True)
        return loss, (tables, record, self.metrics.update(states[2], summary, labels))


def on_torch(logits: Any, labels: Any, indices: Any) -> dict[str, Work]:
    readers, device = Readers(*logits.shape), logits.device.type
    states, learning = readers.init(logits), logits.detach().requires_grad_()

    def work(call: Call) -> Work:
        return Work(call, lambda: torch_peak(call, device))

    def with_gradient(loss_of: Callable[..., Any], z: Any = learning) -> Work:
        return work(lambda: torch.autograd.grad(loss_of(z, labels), z))

    def plain(z: Any, y: Any) -> Any:
        return functional.cross_entropy(z.float(), y)

    works = {
        "everything": with_gradient(lambda z, y: readers.step(z, states, y, indices)[0]),
        "loss": with_gradient(lambda z, y: du.logits.cross_entropy(z, y)[0]),
        "summary": work(lambda: du.logits.summarize(logits, labels)),
        "cross-entropy": with_gradient(plain),
        "compiled cross-entropy": with_gradient(torch.compile(plain, dynamic=False)),
        "amax": work(lambda: logits.amax(-1)),
    }
    if device == "cuda":
        from liger_kernel.transformers import LigerCrossEntropyLoss

        # It writes the gradient over the logits, so it gets its own.
        own = logits.clone().requires_grad_()
        works["Liger-Kernel"] = with_gradient(LigerCrossEntropyLoss(), own)
    return works


def on_jax(logits: Any, labels: Any, indices: Any) -> dict[str, Work]:
    readers = Readers(*logits.shape)
    states = readers.init(logits)
    step = jax.jit(jax.value_and_grad(readers.step, has_aux=True), donate_argnums=1)

    def everything() -> Any:
        nonlocal states
        (_, states), gradient = step(logits, states, labels, indices)
        return gradient

    def work(function: Callable[..., Any]) -> Work:
        jitted = jax.jit(function)
        return Work(lambda: jitted(logits, labels), lambda: jax_peak(jitted, logits, labels))

    def plain(z: Any, y: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(z.astype(jnp.float32), y).mean()

    return {
        "everything": Work(everything, lambda: jax_peak(step, logits, states, labels, indices)),
        "loss": work(jax.value_and_grad(du.logits.cross_entropy, has_aux=True)),
        "summary": work(du.logits.summarize),
        "cross-entropy": work(jax.value_and_grad(plain)),
        "amax": work(lambda z, _: z.max(-1)),
    }


def rows(device: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for size, classes, dtype, limit in SIZES[device]:
        host = rng.standard_normal((size, classes), np.float32), rng.integers(0, classes, size)
        for backend, prepare in (("torch", on_torch), ("jax", on_jax)):
            logits, *ids = place((*host, rng.permutation(INSTANCES)[:size]), backend, device)
            logits = du.asarray(logits, dtype=dtype)
            works, shape = prepare(logits, *ids), f"{size:,} x {classes:,} {dtype}"
            times = measure({name: work.call for name, work in works.items()})
            on_kernel = du.logits.uses_kernel(logits)
            for ours, title, other, target in [
                ("everything", "Curriculum, gradient, audit, four metrics", "cross-entropy", limit),
                ("everything", "The same", "compiled cross-entropy", None),
                ("everything", "The same", "Liger-Kernel", 1),
                ("loss", "cross_entropy, gradient, summary", "cross-entropy", None),
                ("summary", "summarize", "amax", 1.5 if on_kernel else None),
            ]:
                if other in works:
                    name = f"{title}; {shape}"
                    yield Row(name, backend, times[ours], other, times[other], target)
            for name in ("everything", "cross-entropy", "compiled cross-entropy", "Liger-Kernel"):
                if name in works and classes > 1000:
                    title = f"Peak memory of {name}; {shape}"
                    target = 1.5 if name == "everything" else None
                    peak = works[name].peak()
                    yield Row(title, backend, peak, "the logits", logits.nbytes, target, unit="B")
