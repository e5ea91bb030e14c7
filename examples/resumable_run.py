"""A run that can be stopped or killed at any step, and then ends exactly as if it had not been.

python examples/resumable_run.py    # send it SIGTERM, or kill it outright, and start it again
torchrun --nproc-per-node 2 examples/resumable_run.py    # the same batches, shared out
"""

import argparse

import torch
from torch import Tensor, nn

import dualutils as du
from dualutils.torch import CurriculumLoss, ModelEMA, TrainSampler

SAMPLES, HELD_OUT, FEATURES, CLASSES, BATCH = 1024, 256, 16, 4, 64


class Augmented(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """An ordinary dataset, whose random transform knows nothing of seeds."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index] + 0.1 * torch.randn(FEATURES), self.labels[index]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="outputs/resumable_run")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--workers", type=int, default=2)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    du.distributed.init("torch")
    rank, size = du.distributed.rank(), du.distributed.world_size()

    du.run.seed_everything(0)  # The same data and first weights in every process.
    inputs = torch.randn(SAMPLES + HELD_OUT, FEATURES)
    labels = (inputs @ torch.randn(FEATURES, CLASSES)).argmax(1)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, CLASSES))
    network = nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    total_steps = args.epochs * (SAMPLES // BATCH)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, du.run.warmup_cosine(1, 8, total_steps)
    )
    curriculum = du.curriculum.DataParameters.for_run(SAMPLES, batch_size=BATCH, epochs=args.epochs)
    criterion = CurriculumLoss(curriculum, across="data")
    ema = ModelEMA(model, du.ema.PowerEMA())

    dataset = Augmented(inputs[:SAMPLES], labels[:SAMPLES])
    du.run.seed_everything(1 + rank)  # Other dropout in each process.

    parts = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "criterion": criterion,
        "ema": ema,
    }
    best = ("accuracy", "max")
    with du.run.Run(args.out, parts, save_every=args.save_every, best=best, config=args) as run:
        sampler = TrainSampler(dataset, BATCH, start=run.step, epochs=args.epochs)
        for (x, y), indices in run.steps(sampler.loader(num_workers=args.workers)):
            loss = criterion(network(x), y, indices)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            ema.update(model)
            run.log(loss=loss)

            if (run.step + 1) % sampler.steps_per_epoch == 0:
                accuracy = du.metrics.topk_accuracy(ema.module(inputs[SAMPLES:]), labels[SAMPLES:])
                run.log(accuracy=accuracy)
                run.save({"accuracy": accuracy})

    du.monitor.get_logger().info("The best checkpoint is %s", run.checkpoints.best())
    du.distributed.shutdown()


if __name__ == "__main__":
    main()
