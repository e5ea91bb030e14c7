"""Predict the age of abalone, few of which are very young or very old, with LDS and FDS.

    python examples/imbalanced_regression.py --backend torch
    python examples/imbalanced_regression.py --backend jax

Needs the `examples` extra, and `torch` or `flax`. See data/abalone.md for the data's credit.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import dualutils as du

EDGES = np.arange(0.5, 30)  # One bin for each count of rings, 1 to 29.
WINDOW = du.imbalance.kernel_window("gaussian", size=5, sigma=2.0)
FDS = du.imbalance.FDS(EDGES, WINDOW)
METHODS = ("plain", "LDS", "FDS", "LDS+FDS")
GROUPS = ("all", "many", "medium", "few")
WIDTH, BATCH_SIZE, LEARNING_RATE = 64, 128, 3e-3

Floats = NDArray[np.float32]
# Where FDS gets its statistics: the paper's pass after each epoch, or the training steps.
Smoothing = Literal["pass", "online"] | None


class Task(NamedTuple):
    inputs: Floats
    labels: Floats
    test_inputs: Floats
    test_labels: Floats


class Outcome(NamedTuple):
    task: Task
    predictions: Floats
    seconds: float


def load_task(seed: int) -> Task:
    """A random quarter is held out, and inputs are standardised by the other three."""
    with (Path(__file__).parent / "data" / "abalone.csv").open() as file:
        _, *records = csv.reader(file)
    table = np.array([[*(sex == s for s in "FIM"), *map(float, rest)] for sex, *rest in records])
    table = np.random.default_rng(seed).permutation(table.astype(np.float32))
    test, train = np.split(table, [len(table) // 4])
    mean, std = train[:, :-1].mean(0), train[:, :-1].std(0)
    return Task(
        (train[:, :-1] - mean) / std, train[:, -1], (test[:, :-1] - mean) / std, test[:, -1]
    )


def batches(task: Task, weights: Floats, rng: np.random.Generator) -> Iterator[list[Floats]]:
    order = rng.permutation(len(weights))
    for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        yield [task.inputs[rows], task.labels[rows], weights[rows]]


def train_torch(task: Task, weights: Floats, smooth: Smoothing, epochs: int, seed: int) -> Floats:
    import torch
    from torch import Tensor, nn

    from dualutils.torch import FDSLayer

    class Regressor(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            first = nn.Linear(task.inputs.shape[1], WIDTH)
            self.body = nn.Sequential(first, nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
            self.fds = FDSLayer(FDS, WIDTH, online=smooth == "online")
            self.head = nn.Linear(WIDTH, 1)

        def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Any:
            features = self.body(inputs)
            return self.head(self.fds(features, labels) if smooth else features)

    du.run.seed_everything(seed)
    model, rng = Regressor(), np.random.default_rng(seed)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(epochs):
        for batch in batches(task, weights, rng):
            inputs, labels, batch_weights = map(torch.from_numpy, batch)
            optimizer.zero_grad()
            du.imbalance.weighted_loss(model(inputs, labels), labels, batch_weights).backward()
            optimizer.step()
        if smooth == "pass":
            with model.fds.statistics_pass():
                model(torch.from_numpy(task.inputs), torch.from_numpy(task.labels))
        elif smooth == "online":
            model.fds.end_epoch()
    model.eval()
    return du.to_numpy(model(torch.from_numpy(task.test_inputs)))[:, 0]


def train_jax(task: Task, weights: Floats, smooth: Smoothing, epochs: int, seed: int) -> Floats:
    import optax
    from flax import nnx

    from dualutils.flax import FDSLayer

    class Regressor(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            first = nnx.Linear(task.inputs.shape[1], WIDTH, rngs=rngs)
            self.body = nnx.Sequential(
                first, nnx.relu, nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu
            )
            self.fds = FDSLayer(FDS, WIDTH, online=smooth == "online")
            self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

        def __call__(self, inputs: Any, labels: Any = None) -> Any:
            features = self.body(inputs)
            return self.head(self.fds(features, labels) if smooth else features)

    @nnx.jit
    def step(model: Regressor, optimizer: Any, inputs: Any, labels: Any, weights: Any) -> None:
        def loss(model: Regressor) -> Any:
            return du.imbalance.weighted_loss(model(inputs, labels), labels, weights)

        optimizer.update(model, nnx.grad(loss)(model))

    model, rng = Regressor(nnx.Rngs(seed)), np.random.default_rng(seed)
    optimizer = nnx.Optimizer(model, optax.adam(LEARNING_RATE), wrt=nnx.Param)
    for _ in range(epochs):
        for batch in batches(task, weights, rng):
            step(model, optimizer, *batch)
        if smooth == "pass":
            with model.fds.statistics_pass():
                model(task.inputs, task.labels)
        elif smooth == "online":
            model.fds.end_epoch()
    model.eval()
    return du.to_numpy(model(task.test_inputs))[:, 0]


def run(method: str, seed: int, arguments: argparse.Namespace) -> Outcome:
    task = load_task(seed)
    weights = np.ones_like(task.labels)
    if "LDS" in method:
        weights = du.imbalance.lds_weights(
            task.labels, EDGES, reweight=arguments.reweight, window=WINDOW
        )
    train = {"torch": train_torch, "jax": train_jax}[arguments.backend]
    smooth = arguments.statistics if "FDS" in method else None
    start = time.perf_counter()
    predictions = train(task, du.to_numpy(weights), smooth, arguments.epochs, seed)
    return Outcome(task, predictions, time.perf_counter() - start)


def mean_metric(outcomes: list[Outcome], name: str) -> list[float]:
    """One of `shot_metrics`' figures for each group, as a mean over the seeds."""
    results = [
        du.imbalance.shot_metrics(predictions, task.test_labels, task.labels, EDGES)
        for task, predictions, _ in outcomes
    ]
    return [float(np.mean([result[group][name] for result in results])) for group in GROUPS]


def print_row(title: str, cells: list[str]) -> None:
    print(f"{title:<13}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def plot(outcomes: dict[str, list[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    rings, labels = EDGES[:-1] + 0.5, outcomes["plain"][0].task.labels
    smoothed = du.imbalance.label_density(labels, EDGES, window=WINDOW / WINDOW.sum())
    above.bar(rings, du.imbalance.label_density(labels, EDGES), color="0.8", label="count")
    above.plot(rings, smoothed, color="black", label="smoothed")
    above.set(ylabel="training labels")
    for method, runs in outcomes.items():
        targets = np.concatenate([task.test_labels for task, _, _ in runs])
        errors = np.abs(np.concatenate([predictions for _, predictions, _ in runs]) - targets)
        present = np.unique(targets)
        below.plot(present, [errors[targets == x].mean() for x in present], ".-", label=method)
    below.set(xlabel="rings", ylabel="test MAE")
    above.legend()
    below.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--reweight", choices=["sqrt_inv", "inverse"], default="sqrt_inv")
    parser.add_argument("--statistics", choices=["pass", "online"], default="pass", help="for FDS")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("outputs/imbalanced_regression"))
    arguments = parser.parse_args(argv)
    if min(arguments.epochs, arguments.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")

    outcomes = {}
    for method in METHODS:
        seeds = du.monitor.Progress().track(range(arguments.seeds), method)
        outcomes[method] = [run(method, seed, arguments) for seed in seeds]

    print(f"Mean absolute error in rings, over {arguments.seeds} seeds, on {arguments.backend}")
    print_row("", [*GROUPS, "seconds"])
    for method, runs in outcomes.items():
        seconds = np.median([outcome.seconds for outcome in runs])
        print_row(method, [*(f"{x:.2f}" for x in mean_metric(runs, "mae")), f"{seconds:.1f}"])
    print_row("test samples", [f"{x:.0f}" for x in mean_metric(outcomes["plain"], "count")])
    path = arguments.output / f"{arguments.backend}.png"
    plot(outcomes, path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
