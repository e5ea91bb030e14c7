"""Evaluate a classifier as a paper would, calibrate it, and draw the results.

    python examples/evaluate_classifier.py --backend torch
    python examples/evaluate_classifier.py --backend jax

Needs the `examples` extra, and `torch` or `flax`. The images are scikit-learn's copy of the UCI
handwritten digits (Alpaydin and Kaynak, 1998), with noise added so that the model makes mistakes.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import dualutils as du

CLASSES, WIDTH, BATCH_SIZE, LEARNING_RATE, NOISE = 10, 128, 500, 1e-2, 0.35
METRICS = du.metrics.Collection(
    top=du.metrics.TopKAccuracy(k=(1, 3)),
    classes=du.metrics.Classification(CLASSES, matrix=True),
    calibration=du.metrics.Calibration(bins=15),
    ranking=du.metrics.AUROC(num_classes=CLASSES),
)
REPORTED = ("top1", "top3", "macro_f1", "mcc", "auroc", "nll", "brier", "ece")

Model = Callable[[Any], Any]


class Split(NamedTuple):
    images: Any
    labels: Any


def load_splits(seed: int) -> list[Split]:
    """Thirds for training, calibration and testing. The last two get eight draws of the noise."""
    images, labels = load_digits(return_X_y=True)
    rng, splits = np.random.default_rng(seed), []
    for third, draws in zip(np.split(rng.permutation(len(labels)), 3), (1, 8, 8), strict=True):
        rows = np.tile(third, draws)
        splits.append(Split(np.float32(rng.normal(images[rows] / 16, NOISE)), labels[rows]))
    return splits


def train_torch(data: Split, steps: int, seed: int) -> Model:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data.images), data.labels).backward()
        optimizer.step()
    return model.requires_grad_(False)


def train_jax(data: Split, steps: int, seed: int) -> Model:
    import jax
    import optax
    from flax import linen as nn

    model = nn.Sequential([nn.Dense(WIDTH), nn.relu, nn.Dense(CLASSES)])
    params, optimizer = model.init(jax.random.key(seed), data.images), optax.adam(LEARNING_RATE)

    def loss(params: Any) -> Any:
        logits = model.apply(params, data.images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, data.labels).mean()

    @jax.jit
    def step(params: Any, moments: Any) -> tuple[Any, Any]:
        updates, moments = optimizer.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, updates), moments

    moments = optimizer.init(params)
    for _ in range(steps):
        params, moments = step(params, moments)
    return jax.jit(lambda images: model.apply(params, images))


def evaluate(model: Model, data: Split, temperature: float = 1.0) -> dict[str, Any]:
    """The same lines serve both frameworks. The last batch is padded, and its padding masked."""
    state = METRICS.init()
    for rows, mask in du.distributed.eval_batches(len(data.labels), BATCH_SIZE):
        logits = model(data.images[rows]) / temperature
        state = METRICS.update(state, logits, data.labels[rows], mask=mask)
    return METRICS.compute(du.distributed.sync(METRICS, state))


def draw(before: dict[str, Any], after: dict[str, Any], temperature: float, stem: Path) -> None:
    figure = Figure(figsize=(9, 4.7), layout="constrained")
    left, right = figure.subplots(1, 2)
    du.plot.reliability(before, ax=left).set_title("As trained")
    du.plot.reliability(after, ax=right).set_title(f"Logits divided by T = {temperature:.2f}")
    figure.savefig(f"{stem}-reliability.png", dpi=120)

    figure = Figure(figsize=(6.4, 5.4), layout="constrained")
    ax = du.plot.confusion(after, ax=figure.subplots())
    ax.set_title(f"Noisy digits: accuracy {after['accuracy']:.1%}")
    figure.savefig(f"{stem}-confusion.png", dpi=120)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/evaluate_classifier"))
    options = parser.parse_args(arguments)

    train, held_out, test = du.convert(load_splits(options.seed), options.backend)
    trainer = train_torch if options.backend == "torch" else train_jax
    model = trainer(train, options.steps, options.seed)

    temperature = du.metrics.fit_temperature(model(held_out.images), held_out.labels)
    before, after = evaluate(model, test), evaluate(model, test, temperature)

    print(f"{'':10}{'T = 1':>10}{f'T = {temperature:.2f}':>10}")
    for name in REPORTED:
        print(f"{name:10}{before[name]:10.4f}{after[name]:10.4f}")
    hardest = after["f1"].argmin()
    print(f"The hardest digit is {hardest}, with an F1 of {after['f1'][hardest]:.2f}.")
    options.output.mkdir(parents=True, exist_ok=True)
    draw(before, after, temperature, options.output / options.backend)
    print(f"The pictures are in {options.output}.")


if __name__ == "__main__":
    main()
