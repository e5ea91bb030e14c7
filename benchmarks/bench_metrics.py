"""Top-k accuracy against versions that find the top k first; a collection against torchmetrics."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from torchmetrics import MetricCollection, classification

import dualutils as du
from harness import Row, compare, place

KS = (1, 5)


def with_torch_topk(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    hits = logits.topk(max(KS)).indices == labels[:, None]
    return torch.stack([hits[:, :k].sum() for k in KS]) / len(labels)


@jax.jit
def with_lax_top_k(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # The barrier stops XLA from turning top_k into a full sort.
    hits = jax.lax.optimization_barrier(jax.lax.top_k(logits, max(KS)))[1] == labels[:, None]
    return jax.numpy.stack([hits[:, :k].sum() for k in KS]) / len(labels)


def batch(size: int, backend: str, device: str, classes: int = 1000) -> Any:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((size, classes), np.float32)
    labels = rng.integers(0, classes, size)
    logits[np.arange(size), labels] += 4  # About as accurate as a trained ImageNet model.
    return place((logits, labels), backend, device)


def with_torchmetrics(classes: int, device: str) -> MetricCollection:
    options = {"num_classes": classes, "validate_args": False}
    members = {
        "top1": classification.MulticlassAccuracy(average="micro", **options),
        "top5": classification.MulticlassAccuracy(average="micro", top_k=5, **options),
        "macro_f1": classification.MulticlassF1Score(**options),
        "ece": classification.MulticlassCalibrationError(**options),
    }
    return MetricCollection(members).to(device)


def collection_rows(classes: int, target: float, device: str) -> Iterator[Row]:
    metrics = du.metrics.Collection(
        top=du.metrics.TopKAccuracy(KS),
        classes=du.metrics.Classification(classes),
        calibration=du.metrics.Calibration(),
    )
    peer, tensors = with_torchmetrics(classes, device), batch(256, "torch", device, classes)
    peer.update(*tensors)
    expected = peer.compute()
    for backend, update in (("torch", metrics.update), ("jax", jax.jit(metrics.update))):
        arrays = batch(256, backend, device, classes)
        state = update(metrics.init(like=arrays[0]), *arrays)
        for name, value in expected.items():
            np.testing.assert_allclose(metrics.compute(state)[name], value.item(), rtol=1e-4)
        peer.reset()  # Its calibration keeps every batch.
        yield compare(
            f"Collection.update: top-1, top-5, macro F1, calibration; 256 x {classes}",
            backend,
            functools.partial(update, state, *arrays),
            {"torchmetrics, validation off": functools.partial(peer.update, *tensors)},
            tenfold=functools.partial(update, state, *batch(2560, backend, device, classes)),
            at_least=target,
        )


def rows(device: str) -> Iterator[Row]:
    yield from accuracy_rows(device)
    yield from collection_rows(1000, 3, device)
    yield from collection_rows(10, 1.5, device)


def accuracy_rows(device: str) -> Iterator[Row]:
    accuracy = functools.partial(du.metrics.topk_accuracy, k=KS)
    for backend, ours, peer_name, peer, target in (
        ("torch", accuracy, "torch.topk", with_torch_topk, 1.25),
        ("jax", jax.jit(accuracy), "jitted lax.top_k", with_lax_top_k, 2.5),
    ):
        arrays = batch(1024, backend, device)
        np.testing.assert_allclose(du.to_numpy(ours(*arrays)), du.to_numpy(peer(*arrays)))
        yield compare(
            "topk_accuracy, k=(1, 5), 1024 x 1000",
            backend,
            functools.partial(ours, *arrays),
            {peer_name: functools.partial(peer, *arrays)},
            tenfold=functools.partial(ours, *batch(10240, backend, device)),
            at_least=target,
        )
