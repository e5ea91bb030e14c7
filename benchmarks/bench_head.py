"""A linear head's loss, gradients and summary: time, peak memory, and the error in bfloat16."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.nn import functional

import dualutils as du
from harness import Row, measure, place

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.memory import jax_peak, torch_peak

# Tokens, classes, width and dtype. On a CPU a smaller layer keeps ten times the tokens quick.
TIMED = {"cpu": (4096, 32_000, 512, "float32"), "cuda": (16_384, 128_256, 4096, "bfloat16")}
WEIGHED = {"cpu": (16_384, 8192, 256, "float32"), "cuda": TIMED["cuda"]}
ROUNDED = {"cpu": (2048, 8192, 128, "bfloat16"), "cuda": (8192, 128_256, 4096, "bfloat16")}
TARGETS = {
    "cpu": {"linear_cross_entropy": 1, "rematerialised scan": 1},
    "cuda": {"three products": 1.2, "Liger-Kernel": 1, "cut-cross-entropy": 1},
}
SCANNED_ROWS = 1024

Losses = dict[str, Callable[..., Any]]  # Of the hidden states, the weight and the labels.


def ours(hidden: Any, weight: Any, labels: Any) -> Any:
    return du.logits.cross_entropy(du.logits.Linear(hidden, weight), labels)


def three_products(hidden: Any, weight: Any, _: Any) -> Any:
    logits = hidden @ weight.T
    return logits @ weight, logits.T @ hidden


def on_torch(device: str) -> Losses:
    def with_gradients(loss_of: Callable[..., Any]) -> Callable[..., Any]:
        def call(hidden: Any, weight: Any, labels: Any) -> Any:
            layer = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
            found = loss_of(*layer, labels)
            return found, torch.autograd.grad(found[0] if loss_of is ours else found, layer)

        return call

    losses: Losses = {
        "ours": ours,
        "whole logits": lambda h, w, y: functional.cross_entropy((h @ w.T).float(), y),
    }
    if hasattr(functional, "linear_cross_entropy"):
        losses["linear_cross_entropy"] = functools.partial(
            functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
        )
    if device == "cuda":
        from cut_cross_entropy import linear_cross_entropy
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        # At our precision: sums in float32, and no small gradient skipped.
        liger = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)
        losses["Liger-Kernel"] = lambda h, w, y: liger(w, h, y)
        losses["cut-cross-entropy"] = functools.partial(linear_cross_entropy, filter_eps=None)
    return {name: with_gradients(x) for name, x in losses.items()} | {
        "three products": three_products
    }


def on_jax(_: str) -> Losses:
    def whole(hidden: Any, weight: Any, labels: Any) -> Any:
        logits = (hidden @ weight.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def scanned(hidden: Any, weight: Any, labels: Any) -> Any:
        chunks = hidden.reshape(-1, SCANNED_ROWS, hidden.shape[1]), labels.reshape(-1, SCANNED_ROWS)
        return jax.lax.map(jax.checkpoint(lambda x: whole(x[0], weight, x[1])), chunks).mean()

    losses = {"ours": ours, "whole logits": whole, "rematerialised scan": scanned}
    return {
        name: jax.jit(jax.value_and_grad(x, (0, 1), has_aux=x is ours))
        for name, x in losses.items()
    } | {"three products": jax.jit(three_products)}


def make_batch(backend: str, device: str, tokens: int, classes: int, width: int, dtype: str) -> Any:
    rng = np.random.default_rng(0)
    layer = [rng.standard_normal((size, width), np.float32) for size in (tokens, classes)]
    layer[1] *= 3 / np.sqrt(width)
    *layer, labels = place((*layer, rng.integers(0, classes, tokens)), backend, device)
    return *(du.asarray(x, dtype=dtype) for x in layer), labels


def title(what: str, size: tuple[int, int, int, str]) -> str:
    return "{}; {:,} tokens, {:,} x {:,} {}".format(what, *size)


def timings(backend: str, device: str, losses: Losses) -> Iterator[Row]:
    batch = make_batch(backend, device, *TIMED[device])
    times = measure({k: functools.partial(x, *batch) for k, x in losses.items()}, rounds=3)
    name, own = title("Loss, gradients, summary", TIMED[device]), times.pop("ours")
    for other, time in times.items():
        yield Row(name, backend, own, other, time, TARGETS[device].get(other))


def peaks(backend: str, device: str, losses: Losses) -> Iterator[Row]:
    tokens, classes, *rest = WEIGHED[device]

    def beyond_gradients(loss: Callable[..., Any], tokens: int) -> int:
        batch = make_batch(backend, device, tokens, classes, *rest)
        peak = (
            jax_peak(loss, *batch) if backend == "jax" else torch_peak(lambda: loss(*batch), device)
        )
        return int(peak - batch[0].nbytes - batch[1].nbytes)

    for name, loss in losses.items():
        if name != "three products":
            yield Row(
                title(f"Memory beyond the gradients, {name}", WEIGHED[device]),
                backend,
                beyond_gradients(loss, tokens),
                "the float32 logits",
                4 * tokens * classes,
                0.25 if name == "ours" else None,
                tenfold=beyond_gradients(loss, 10 * tokens) if name == "ours" else None,
                unit="B",
            )


def errors(backend: str, device: str, losses: Losses) -> Iterator[Row]:
    *layer, labels = make_batch(backend, device, *ROUNDED[device])
    exact = losses["whole logits"](*(du.asarray(x, dtype="float32") for x in layer), labels)[1]
    own, plain = (losses[name](*layer, labels)[1] for name in ("ours", "whole logits"))
    for name, truth, *found in zip(("hidden", "weight"), exact, own, plain, strict=True):
        a, b = (float(((x - truth) ** 2).sum() / (truth**2).sum()) ** 0.5 for x in found)
        what = title(f"Error of the {name} gradient", ROUNDED[device])
        yield Row(what, backend, a, "whole logits", b, 1.25, unit="error")


def rows(device: str) -> Iterator[Row]:
    for backend, losses in (("torch", on_torch(device)), ("jax", on_jax(device))):
        for measured in (timings, peaks, errors):
            yield from measured(backend, device, losses)
