"""Train with DDP, a shared curriculum and an EMA, then evaluate every test digit exactly once.

    python examples/ddp_torch.py
    torchrun --nproc-per-node 2 examples/ddp_torch.py

Both print the same figures, since the global batch is the same. With --batch-norm they do not,
since each process then normalises its own part of it.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dualutils as du
from dualutils.torch import CurriculumLoss, EvalSampler, ModelEMA

TRAIN_SIZE, GLOBAL_BATCH = 1296, 48


def datasets() -> tuple[TensorDataset, TensorDataset]:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    train = TensorDataset(images[:TRAIN_SIZE], labels[:TRAIN_SIZE], torch.arange(TRAIN_SIZE))
    return train, TensorDataset(images[TRAIN_SIZE:], labels[TRAIN_SIZE:])


@torch.no_grad()
def evaluate(model: nn.Module, test: TensorDataset, device: torch.device) -> str:
    sampler, accuracy = EvalSampler(test, batch_size=64), du.metrics.TopKAccuracy(k=(1, 3))
    state, rows = accuracy.init(), []
    for (images, labels), indices, mask in sampler.masked(DataLoader(test, batch_sampler=sampler)):
        logits = model(images.to(device))
        state = accuracy.update(state, logits, labels, mask=mask)
        rows.append((logits.argmax(-1), indices, mask))
    result = accuracy.compute(du.distributed.sync(accuracy, state))
    predictions, indices, mask = map(torch.cat, zip(*rows, strict=True))
    predictions = du.distributed.gather(predictions, indices=indices, mask=mask)
    return f"top1 {result['top1']:.4f} top3 {result['top3']:.4f} samples {len(predictions)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-norm", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("outputs/ddp_torch"))
    arguments = parser.parse_args()

    du.distributed.init("torch")
    du.run.seed_everything(0)
    rank, processes = du.distributed.rank(), du.distributed.world_size()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, test = datasets()
    sampler: DistributedSampler[int] = DistributedSampler(train, processes, rank)
    loader = DataLoader(train, GLOBAL_BATCH // processes, sampler=sampler)

    hidden = [nn.Linear(64, 64), *([nn.BatchNorm1d(64)] if arguments.batch_norm else [])]
    model: nn.Module = nn.Sequential(*hidden, nn.Tanh(), nn.Linear(64, 10)).to(device)
    if processes > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    curriculum = du.curriculum.DataParameters.for_run(
        TRAIN_SIZE, batch_size=GLOBAL_BATCH, epochs=arguments.epochs
    )
    criterion = CurriculumLoss(curriculum, across="data").to(device)
    ema = ModelEMA(model, du.ema.PowerEMA())

    progress = du.monitor.Progress()
    for epoch in progress.track(range(arguments.epochs), "epochs", every=5):
        sampler.set_epoch(epoch)
        for batch in loader:
            images, labels, indices = (x.to(device) for x in batch)
            loss = criterion(model(images), labels, indices)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            ema.update(model)
            progress.update(loss=loss)

    # Each rank has its own BatchNorm statistics. Score the main one's, which are saved.
    ema.sync_buffers()
    summary = evaluate(ema.module, test, device)
    if du.distributed.is_main():
        print(f"result: loss {loss.item():.5f} {summary}")
        states = {"ema": ema.state_dict(), "curriculum": criterion.state_dict()}
        du.checkpoint.save(arguments.output / "final.safetensors", states)
    du.distributed.shutdown()


if __name__ == "__main__":
    main()
