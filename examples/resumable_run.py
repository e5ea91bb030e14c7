"""A run that can be stopped or killed at any step, and then ends exactly as if it had not been.

python examples/resumable_run.py                     # send it SIGTERM, or kill it outright
python examples/resumable_run.py --resume
torchrun --nproc-per-node 2 examples/resumable_run.py --resume    # the same batches, shared out
"""

import argparse
from typing import Any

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
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")
    parser.add_argument("--overwrite", action="store_true", help="delete the run in --out")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    du.distributed.init("torch")
    rank, size = du.distributed.rank(), du.distributed.world_size()
    if du.distributed.is_main():
        du.run.prepare_directory(args.out, resume=args.resume, overwrite=args.overwrite)
        du.run.save_config(args.out, args)
    du.distributed.barrier()
    logger = du.monitor.get_logger(args.out)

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

    # Whatever changes during training belongs here. The step stands for the place in the data.
    parts: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "criterion": criterion,
        "ema": ema,
    }
    manager = du.checkpoint.Manager(args.out, keep=2, best=("accuracy", "max"))
    start, same_size = 0, False
    if path := manager.latest():
        saved = du.checkpoint.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        start, same_size = saved["step"], saved["processes"] == size
        logger.info("Resumed from %s", path)
    if path and same_size:
        du.run.set_rng_state(du.checkpoint.load_per_process(path))
    else:
        du.run.seed_everything(1 + start * size + rank)  # Other dropout in each process.

    dataset = Augmented(inputs[:SAMPLES], labels[:SAMPLES])
    sampler = TrainSampler(dataset, BATCH, start=start, epochs=args.epochs)
    with du.run.Preemption() as preemption:
        loader = sampler.loader(num_workers=args.workers)
        for step, ((x, y), indices) in enumerate(loader, start + 1):
            optimizer.zero_grad()
            criterion(network(x), y, indices).backward()
            optimizer.step()
            scheduler.step()
            ema.update(model)

            metrics, stop = None, preemption.requested(collective=True)
            if step % sampler.steps_per_epoch == 0:
                accuracy = du.metrics.topk_accuracy(ema.module(inputs[SAMPLES:]), labels[SAMPLES:])
                metrics, epoch = {"accuracy": accuracy}, step // sampler.steps_per_epoch
                logger.info("Epoch %d: held-out accuracy %.3f", epoch, accuracy)
            if stop or metrics or step % args.save_every == 0:
                tree = {name: part.state_dict() for name, part in parts.items()}
                tree |= {"step": step, "processes": size}
                own = du.run.rng_state()
                manager.save(step, tree, metrics, collective=True, per_process=own, wait=False)
            if stop:
                logger.info("Stopping at step %d; continue with --resume", step)
                break
        manager.wait(collective=True)

    logger.info("The best checkpoint is %s", manager.best())
    du.distributed.shutdown()


if __name__ == "__main__":
    main()
