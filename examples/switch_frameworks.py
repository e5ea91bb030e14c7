"""Stop a run in PyTorch, and resume it in Flax.

The first process compares two Flax ports of a small CNN with the original, one of them with a
typical mistake, and trains in torch for a third of the run. A second process opens the same folder
with a link, goes on in Flax, and plots the loss beside that of a run that stayed in torch. Run it
with `make demo`.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import nnx
from sklearn.datasets import load_digits
from torch import nn

import dualutils as du
import dualutils.flax
import dualutils.torch

STEPS, STOP, BATCH_SIZE, TRAIN_SIZE = 120, 40, 64, 1500
RATE, WEIGHT_DECAY, SCHEDULE = 5e-3, 0.05, du.run.warmup_cosine(1.0, 10, STEPS)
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


def accuracy(logits: Any) -> str:
    return f"{np.mean(du.to_numpy(logits).argmax(1) == LABELS[TRAIN_SIZE:]):.1%}"


def train_in_torch(folder: Path, total: int) -> None:
    torch.manual_seed(0)
    net = TorchNet()
    optimizer = torch.optim.AdamW(net.parameters(), RATE, weight_decay=WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, SCHEDULE)
    ema = du.torch.ModelEMA(net)

    parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
    with du.run.Run(folder, parts) as run:
        batches = du.distributed.train_batches(TRAIN_SIZE, BATCH_SIZE, start=run.step)
        for rows, _ in run.steps(batches, total=total):
            logits = net(torch.tensor(IMAGES[rows]))
            loss = nn.functional.cross_entropy(logits, torch.tensor(LABELS[rows]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            ema.update(net)
            run.log(loss=loss)
    logits = ema.module(torch.tensor(IMAGES[TRAIN_SIZE:]))
    print(f"torch, steps 1 to {total}: held-out accuracy {accuracy(logits)}", flush=True)


@nnx.jit
def flax_step(model: FlaxNet, optimizer: Any, ema: Any, images: Any, labels: Any) -> jax.Array:
    def loss_of(model: FlaxNet) -> jax.Array:
        logits = model(images.transpose(0, 2, 3, 1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    ema.update(model)
    return loss


def resume_in_flax(folder: Path, link: du.port.Link) -> None:
    model = FlaxNet(padding=1)
    tx = optax.adamw(lambda step: RATE * SCHEDULE(step), weight_decay=WEIGHT_DECAY)
    optimizer, ema = nnx.Optimizer(model, tx, wrt=nnx.Param), du.flax.ModelEMA(model)

    parts = {"model": model, "optimizer": optimizer, "ema": ema}
    with du.run.Run(folder, parts, link=link) as run:
        batches = du.distributed.train_batches(TRAIN_SIZE, BATCH_SIZE, start=run.step)
        for rows, _ in run.steps(batches, total=STEPS):
            run.log(loss=flax_step(model, optimizer, ema, IMAGES[rows], LABELS[rows]))
    logits = ema.module(IMAGES[TRAIN_SIZE:].transpose(0, 2, 3, 1))
    print(f"Flax, steps {STOP + 1} to {STEPS}: held-out accuracy {accuracy(logits)}")


def compare_with_torch(padding: int | str) -> du.port.Link:
    model = nnx.eval_shape(lambda: FlaxNet(padding))  # Matching needs no values.
    model.eval()
    link = du.port.match(TorchNet(), model, IMAGES[:4])
    print(f"A port with padding={padding!r}:\n\n{link.report}\n", flush=True)
    return link


def compare_losses(folders: list[Path], picture: Path) -> None:
    first, second = (du.monitor.read_scalars(folder)["loss"][1] for folder in folders)
    print(f"The losses differ by at most {np.abs(first - second).max():.1e}")
    figure = du.plot.curves(*folders)
    figure.set_size_inches(7, 3.2)
    figure.axes[0].lines[0].set(linewidth=5, alpha=0.4)  # Or the second would hide it.
    figure.axes[0].axvline(STOP, color="gray", linestyle=":")
    figure.savefig(picture)
    print(f"Both curves are in {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/switch_frameworks"))
    parser.add_argument("--resume", action="store_true", help="be the second process")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # More only get in the way of a network this small.
    out = arguments.out
    stayed, switched = out / "torch throughout", out / f"Flax from step {STOP + 1}"

    if arguments.resume:
        resume_in_flax(switched, du.port.load(out / "link.json"))
        compare_losses([stayed, switched], out / "losses.png")
    else:
        compare_with_torch(padding="SAME")  # Flax's default.
        compare_with_torch(padding=1).save(out / "link.json")
        for folder, total in ((stayed, STEPS), (switched, STOP)):
            train_in_torch(du.run.prepare_directory(folder, overwrite=True), total)
        subprocess.run([sys.executable, __file__, "--resume", "--out", out], check=True)


if __name__ == "__main__":
    main()
