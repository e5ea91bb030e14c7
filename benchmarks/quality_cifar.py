"""What `for_run` gains on CIFAR-10 with the labels that people gave it in CIFAR-10N.

    python benchmarks/quality_cifar.py DATA.npz [--size cpu|full] [--labels ...] [--methods ...]

It uses a GPU if there is one. To make DATA.npz, get CIFAR-10 from its author's page, and
`CIFAR-10_human.pt` from the repository `UCSC-REAL/cifar-10-100n`. Then `np.savez` the uint8
`train_images` and `test_images`, `(N, 32, 32, 3)` in their original order, with `test_label`,
`clean_label` and `worse_label`.
"""

import argparse
import io
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import dualutils as du
from dualutils.torch import CurriculumLoss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Size(NamedTuple):
    images: int
    pixels: int
    width: int  # Of the first layer. The last has eight times as many channels.
    batch: int
    epochs: tuple[int, int]


SIZES = {
    "cpu": Size(12_800, 16, 16, 64, (30, 80)),
    "medium": Size(12_800, 32, 16, 64, (30, 80)),
    "full": Size(50_000, 32, 64, 128, (30, 120)),
}
Criterion = Callable[[Tensor, Tensor, Tensor], Tensor]


def read_images(data: Any, part: str, count: int, pixels: int) -> Tensor:
    if f"{part}_images" in data:
        images = data[f"{part}_images"][:count]
    else:
        stream, ends = data[f"{part}_jpeg"], [0, *data[f"{part}_ends"][:count]]
        files = [io.BytesIO(stream[a:b].tobytes()) for a, b in itertools.pairwise(ends)]
        images = np.stack([np.asarray(Image.open(file)) for file in files])
    x = (torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.47) / 0.25
    return functional.avg_pool2d(x, 32 // pixels).to(DEVICE)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def resnet9(width: int) -> nn.Module:
    def layer(inputs: int, outputs: int, *, pool: bool = False) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        pooling = [nn.MaxPool2d(2)] * pool
        return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU(True))

    a, b, c, d = (width * 2**n for n in range(4))
    return nn.Sequential(
        *(layer(3, a), layer(a, b, pool=True), Residual(layer(b, b), layer(b, b))),
        *(layer(b, c, pool=True), layer(c, d, pool=True), Residual(layer(d, d), layer(d, d))),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(d, 10)),
    ).to(DEVICE, memory_format=torch.channels_last)


def crop_and_flip(images: Tensor) -> Tensor:
    count, pixels = len(images), images.shape[-1]
    padded = functional.pad(images, [pixels // 8] * 4, "reflect").permute(0, 2, 3, 1)
    rows, columns = torch.randint(pixels // 4 + 1, (2, count, 1)) + torch.arange(pixels)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns, columns.flip(1))
    taken = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]
    return taken.permute(0, 3, 1, 2)


def early_learning(size: Size, _epochs: int) -> Criterion:
    """ELR, at the CIFAR-10 settings of Liu, Niles-Weed, Razavian and Fernandez-Granda, 2020."""
    targets = torch.zeros(size.images, 10, device=DEVICE)

    def loss(logits: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        p = logits.softmax(-1).clamp(1e-4, 1 - 1e-4)
        targets[indices] = 0.7 * targets[indices] + 0.3 * (p / p.sum(-1, True)).detach()
        agreement = (targets[indices] * p).sum(-1)
        return functional.cross_entropy(logits, labels) + 3 * (1 - agreement).log().mean()

    return loss


METHODS: dict[str, Callable[[Size, int], Criterion]] = {
    "cross-entropy": lambda *_: lambda logits, labels, _: functional.cross_entropy(logits, labels),
    "ELR": early_learning,
    "for_run": lambda size, epochs: CurriculumLoss(
        du.curriculum.DataParameters.for_run(size.images, batch_size=size.batch, epochs=epochs)
    ),
}


def train(
    images: Tensor, labels: Tensor, criterion: Criterion, size: Size, epochs: int
) -> tuple[nn.Module, Any]:
    model, audit = resnet9(size.width), du.curriculum.LabelAudit(size.images)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, fused=True)
    steps, record = epochs * -(-size.images // size.batch), audit.init()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(epochs):
        for rows in torch.randperm(size.images).to(DEVICE).split(size.batch):
            with torch.autocast(DEVICE, torch.bfloat16):
                logits = model(crop_and_flip(images[rows])).float()
            optimizer.zero_grad()
            criterion(logits, labels[rows], rows).backward()
            optimizer.step()
            schedule.step()
            record = audit.update(record, logits, labels[rows], rows, donate=True)
    return model.eval(), record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", choices=SIZES, default="full" if DEVICE == "cuda" else "cpu")
    parser.add_argument("--labels", nargs="+", default=["clean_label", "worse_label"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--epochs", nargs="+", type=int)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    data, size = np.load(arguments.data), SIZES[arguments.size]
    images = read_images(data, "train", size.images, size.pixels)
    tests, answers = read_images(data, "test", 10_000, size.pixels), data["test_label"]
    lengths = arguments.epochs or size.epochs

    for seed, epochs, name, method in itertools.product(
        arguments.seeds, lengths, arguments.labels, arguments.methods
    ):
        torch.manual_seed(seed)
        labels, criterion = np.int64(data[name][: size.images]), METHODS[method](size, epochs)
        model, record = train(images, torch.tensor(labels).to(DEVICE), criterion, size, epochs)
        with torch.no_grad():
            logits = torch.cat([model(x) for x in tests.split(500)])
        wrong = labels != data["clean_label"][: size.images]
        suspects = du.curriculum.LabelAudit(size.images).compute(record)["suspects"]
        result = {"seed": seed, "epochs": epochs, "labels": name, "method": method}
        result["accuracy"] = round(100 * float(du.metrics.topk_accuracy(logits, answers)), 2)
        result["suspects"] = round(len(suspects) / size.images, 4)
        result["audit F1"] = round(
            2 * wrong[suspects].sum() / max(len(suspects) + wrong.sum(), 1), 4
        )
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
