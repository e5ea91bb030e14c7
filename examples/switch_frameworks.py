"""Stop a run in PyTorch, and resume it in Flax.

The first process compares two Flax ports of a small CNN with the original, one of them with a
typical mistake. It trains in torch, and saves a checkpoint half way. A second process takes the
weights, the optimiser, the average and the place in the data from that checkpoint, goes on in
Flax, and plots both loss curves. Run it with `make demo`.
"""

import argparse
import itertools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import dualutils as du
import dualutils.flax
import dualutils.torch

STEPS, STOP, BATCH_SIZE, TRAIN_SIZE = 120, 40, 64, 1500
SCHEDULE = du.run.warmup_cosine(1.0, 10, STEPS)
DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.images[:, None] / 16).astype(np.float32), DIGITS.target


class TorchNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(16)
        self.body = nn.Conv2d(16, 16, 3, padding=1)
        self.fc = nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.silu(self.bn(self.stem(x)))
        return self.fc(nn.functional.silu(self.body(x)).flatten(1))


class FlaxNet(nnx.Module):
    def __init__(self, padding: int | str) -> None:
        rngs = nnx.Rngs(0)
        self.conv_0 = nnx.Conv(1, 16, (3, 3), 2, padding=padding, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.conv_1 = nnx.Conv(16, 16, (3, 3), rngs=rngs)
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.silu(self.norm(self.conv_0(x)))
        return self.head(nnx.silu(self.conv_1(x)).reshape(len(x), -1))


def make_flax_net(padding: int | str = 1) -> FlaxNet:
    """Without values, as all of them will come from torch."""
    model = nnx.eval_shape(lambda: FlaxNet(padding))
    model.eval()
    return model


def make_torch_run() -> tuple[TorchNet, torch.optim.AdamW, Any, du.torch.ModelEMA]:
    torch.manual_seed(0)
    net = TorchNet()
    optimizer = torch.optim.AdamW(net.parameters(), 5e-3, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, SCHEDULE)
    return net, optimizer, scheduler, du.torch.ModelEMA(net, du.ema.PowerEMA())


def batches(start: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The same ones in any framework and any process, so the step is all there is to save."""
    steps = du.distributed.train_batches(TRAIN_SIZE, BATCH_SIZE, start=start)
    for indices, _ in itertools.islice(steps, STEPS - start):
        yield IMAGES[indices], LABELS[indices]


def accuracy(logits: Any) -> str:
    return f"{np.mean(du.to_numpy(logits).argmax(1) == LABELS[TRAIN_SIZE:]):.1%}"


def start_in_torch(folder: Path) -> None:
    net, optimizer, scheduler, ema = make_torch_run()
    print("A port that leaves Flax's default padding:\n")
    print(du.port.match(net, make_flax_net("SAME"), IMAGES[:4]).report)
    print("\nWith that fix:\n")
    link = du.port.match(net, make_flax_net(), IMAGES[:4])
    print(link.report)
    link.save(folder / "link.json")

    losses = []
    for step, (images, labels) in enumerate(batches(0), 1):
        loss = nn.functional.cross_entropy(net(torch.tensor(images)), torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        ema.update(net)
        losses.append(loss.item())
        if step == STOP:  # The run goes on here only for the comparison.
            parts = {"net": net, "optimizer": optimizer, "ema": ema}
            state = {name: part.state_dict() for name, part in parts.items()}
            du.checkpoint.save(folder / "torch.safetensors", {**state, "step": step})
    np.save(folder / "torch_losses.npy", losses)
    logits = ema.module(torch.tensor(IMAGES[TRAIN_SIZE:]))
    print(f"\ntorch, steps 1 to {STEPS}: held-out accuracy {accuracy(logits)}", flush=True)


@nnx.jit
def flax_step(model: FlaxNet, optimizer: Any, ema: Any, images: Any, labels: Any) -> jax.Array:
    def loss_of(model: FlaxNet) -> jax.Array:
        logits = model(images.transpose(0, 2, 3, 1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    ema.update(model)
    return loss


def resume_in_flax(folder: Path) -> None:
    saved = du.checkpoint.load(folder / "torch.safetensors", backend="torch")
    net, torch_optimizer, _, _ = make_torch_run()
    torch_optimizer.load_state_dict(saved["optimizer"])

    link = du.port.load(folder / "link.json")
    model = link.to_flax(saved["net"], make_flax_net())
    tx = link.make_optax(net, torch_optimizer, schedule=SCHEDULE)
    optimizer = link.optimizer_to_flax(
        net, torch_optimizer, nnx.Optimizer(model, tx, wrt=nnx.Param)
    )
    ema = link.to_flax(saved["ema"], du.flax.ModelEMA(model, du.ema.PowerEMA()))

    model.train()
    losses = [float(flax_step(model, optimizer, ema, *batch)) for batch in batches(saved["step"])]
    logits = ema.module(IMAGES[TRAIN_SIZE:].transpose(0, 2, 3, 1))
    print(f"Flax, steps {STOP + 1} to {STEPS}: held-out accuracy {accuracy(logits)}")
    torch_losses = np.load(folder / "torch_losses.npy")
    print(f"The losses differ by at most {np.abs(losses - torch_losses[STOP:]).max():.1e}")
    plot(folder / "losses.png", torch_losses, losses)


def plot(path: Path, torch_losses: np.ndarray, flax_losses: list[float]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, steps = figure.subplots(), np.arange(1, STEPS + 1)
    axes.semilogy(steps, torch_losses, linewidth=4, alpha=0.4, label="PyTorch, never stopped")
    axes.semilogy(steps[STOP:], flax_losses, "k", linewidth=1, label="Resumed in Flax")
    axes.axvline(STOP, color="gray", linestyle=":", label="Checkpoint")
    axes.set(xlabel="Step", ylabel="Training loss")
    axes.legend()
    figure.savefig(path, dpi=120)
    print(f"Both curves are in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/switch_frameworks"))
    parser.add_argument("--resume", action="store_true", help="be the second process")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # More only get in the way of a network this small.
    if arguments.resume:
        resume_in_flax(arguments.out)
    else:
        start_in_torch(arguments.out)
        subprocess.run([sys.executable, __file__, "--resume", "--out", arguments.out], check=True)


if __name__ == "__main__":
    main()
