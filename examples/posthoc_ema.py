"""Train a small flow model on digits, and choose the length of its average afterwards.

One run keeps two power averages and takes snapshots. Every other average is then reconstructed
from those, and scored by the Fréchet distance between its samples and the data, in pixel space.

    python examples/posthoc_ema.py --backend torch    # or jax
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import dualutils as du

PIXELS = 64
WIDTHS = (PIXELS + 1, 256, 256, 256, PIXELS)  # The last input is the time.
BATCH_SIZE, LEARNING_RATE, SNAPSHOTS, SAMPLING_STEPS = 256, 3e-3, 20, 20
SIGMA_RELS = [0.02, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2, 0.225, 0.25]


class TorchFlow:
    def __init__(self, seed: int) -> None:
        import torch

        from dualutils.torch import ModelEMA

        torch.manual_seed(seed)
        pairs = [(torch.nn.Linear(*n), torch.nn.SiLU()) for n in itertools.pairwise(WIDTHS)]
        self.model = torch.nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)
        self.ema = ModelEMA(self.model, du.ema.PostHocEMA())

    def train(self, inputs: Any, velocities: Any) -> None:
        loss = ((self.model(inputs) - velocities) ** 2).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.ema.update(self.model)


class FlaxFlow:
    def __init__(self, seed: int) -> None:
        import optax
        from flax import nnx

        from dualutils.flax import ModelEMA

        rngs = nnx.Rngs(seed)
        pairs = [(nnx.Linear(*n, rngs=rngs), nnx.silu) for n in itertools.pairwise(WIDTHS)]
        self.model = nnx.Sequential(*[layer for pair in pairs for layer in pair][:-1])
        adam = optax.adam(LEARNING_RATE)
        self.opt_state = adam.init(nnx.state(self.model))
        self.ema = ModelEMA(self.model, du.ema.PostHocEMA())

        @nnx.jit
        def step(model: Any, ema: Any, opt_state: Any, inputs: Any, velocities: Any) -> Any:
            gradients = nnx.grad(lambda model: ((model(inputs) - velocities) ** 2).mean())(model)
            updates, opt_state = adam.update(gradients, opt_state)
            nnx.update(model, optax.apply_updates(nnx.state(model), updates))
            ema.update(model)
            return opt_state

        self.step = step

    def train(self, inputs: Any, velocities: Any) -> None:
        self.opt_state = self.step(self.model, self.ema, self.opt_state, inputs, velocities)


def with_time(points: np.ndarray, time: Any) -> Any:
    return du.asarray(np.hstack([points, np.broadcast_to(time, (len(points), 1))]), dtype="float32")


def train(flow: Any, digits: np.ndarray, steps: int, folder: str, rng: np.random.Generator) -> None:
    """Flow matching: predict the velocity on the straight line from noise to a digit."""
    flow.ema.snapshot(folder)  # The initial weights, which an ordinary EMA remembers.
    for step in du.monitor.Progress().track(range(1, steps + 1), "training", every=500):
        data = digits[rng.integers(len(digits), size=BATCH_SIZE)]
        noise, time = rng.normal(size=data.shape), rng.random((BATCH_SIZE, 1))
        inputs = with_time(noise + time * (data - noise), time)
        flow.train(inputs, du.asarray(data - noise, dtype="float32"))
        if (steps - step) % max(steps // SNAPSHOTS, 1) == 0:
            flow.ema.snapshot(folder)


def distance(model: Any, noise: np.ndarray, digits: np.ndarray) -> float:
    points = noise
    for time in np.arange(SAMPLING_STEPS) / SAMPLING_STEPS:
        points = points + du.to_numpy(model(with_time(points, time))) / SAMPLING_STEPS
    moments = du.generative.Moments(PIXELS)
    statistics = [moments.compute(moments.update(moments.init(), x)) for x in (points, digits)]
    return float(du.generative.frechet_distance(*statistics))


def plot(path: Path, sweep: list[float], raw: float) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(SIGMA_RELS, sweep, marker="o", label="power average, reconstructed")
    axes.axhline(raw, color="gray", linestyle="--", label="raw weights")
    axes.set(xlabel="length of the average (sigma_rel)", ylabel="Fréchet distance to the digits")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("outputs/ema_length.png"))
    arguments = parser.parse_args(argv)

    du.set_backend(arguments.backend)
    rng, digits = np.random.default_rng(arguments.seed), load_digits().data / 8 - 1
    flow = (TorchFlow if arguments.backend == "torch" else FlaxFlow)(arguments.seed)
    targets = {f"sigma_rel {x}": x for x in SIGMA_RELS} | {"EMA(0.9999)": du.ema.EMA(0.9999)}
    with tempfile.TemporaryDirectory() as folder:
        train(flow, digits, arguments.steps, folder, rng)
        averages = du.ema.reconstruct(folder, list(targets.values()))

    noise = rng.normal(size=(arguments.samples, PIXELS))
    scores = {"raw weights": distance(flow.model, noise, digits)}
    for name, average in zip(targets, averages, strict=True):
        with flow.ema.applied(flow.model, average):
            scores[name] = distance(flow.model, noise, digits)
    for name, score in scores.items():
        print(f"{name:18}{score:8.3f}")
    plot(arguments.picture, [scores[f"sigma_rel {x}"] for x in SIGMA_RELS], scores["raw weights"])
    print(f"The sweep is plotted in {arguments.picture}")


if __name__ == "__main__":
    main()
