"""`TrainSampler`'s loader in Accelerate and Lightning, on two real processes."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

import dualutils as du
from dualutils.torch import EvalSampler, TrainSampler
from support.processes import run_ranks
from support.versions import at_least

lightning = pytest.importorskip("lightning")
EMACallback = pytest.importorskip("dualutils.lightning").EMACallback
accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.slow

STEPS = 9


class Noisy:
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return torch.rand(())


def make_loader(start=0, epochs=3):
    return TrainSampler(Noisy(), 4, start=start, epochs=epochs).loader()


def listed(batches):
    return [(values.tolist(), indices.tolist()) for values, indices in batches]


def error_of(call):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        call()
    return str(caught.value)


def under_accelerate():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    accelerator, seen = accelerate.Accelerator(cpu=True), {}
    assert accelerator.num_processes == 2
    if not at_least("accelerate", "1.16"):
        accelerator.even_batches = False  # As it asks for any batch sampler without a batch_size.
    for name, dispatch in (("accelerate", False), ("dispatched", True)):
        accelerator.dataloader_config.dispatch_batches = dispatch
        loader = accelerator.prepare(make_loader())
        assert len(loader) == STEPS
        next(iter(loader))
        seen[name] = listed(loader)
    accelerator.dataloader_config.dispatch_batches = False
    loader = accelerator.prepare(make_loader())
    list(loader)
    seen["accelerate again"] = error_of(lambda: list(loader))
    skipping = accelerator.skip_first_batches(accelerator.prepare(make_loader()), 4)
    seen["skipped"] = seen["accelerate"][:4] + listed(skipping)
    sampler = EvalSampler(Noisy(), 2)
    loader = accelerator.prepare(DataLoader(Noisy(), batch_sampler=sampler))
    return seen | {"evaluation": error_of(lambda: next(sampler.masked(loader)))}


class Module(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.weight, self.make = torch.nn.Parameter(torch.ones(())), make
        self.seen, self.validated = [], []

    def train_dataloader(self):
        return self.make(self.trainer)

    def training_step(self, batch):
        self.seen += listed([batch])
        return self.weight * batch[0].sum()

    def val_dataloader(self):
        return [torch.zeros(1)]

    def validation_step(self, batch):
        self.validated.append(len(self.seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Scheduled(Module):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == STEPS
        return super().configure_optimizers()


def fit(folder, make, checkpoint=None, kind=Module, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        **{"max_epochs": 1, "logger": False, "num_sanity_val_steps": 0} | options,
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        callbacks=[saver],
        enable_progress_bar=False,
    )
    trainer.fit(module := kind(make), ckpt_path=checkpoint)
    return module, trainer


def under_lightning(folder):
    def from_step(trainer):
        return make_loader(trainer.global_step)

    def resumed(make, done=4, **options):
        first = fit(folder, make, **options)[0].seen
        return first[:done] + fit(folder, make, folder / "step=2.ckpt", **options)[0].seen

    seen = {
        "lightning": fit(folder, from_step)[0].seen,
        "start": resumed(from_step, 2),
        "no start": resumed(lambda _: make_loader(), 2),
        "scheduled": resumed(from_step, 2, kind=Scheduled),
        "endless": resumed(lambda _: make_loader(epochs=None), 2, max_steps=STEPS),
        "endless, scheduled": resumed(
            lambda _: make_loader(epochs=None), 2, kind=Scheduled, max_steps=STEPS
        ),
        "accumulated": resumed(from_step, 4, accumulate_grad_batches=2),
        "lightning again": error_of(lambda: fit(folder, lambda _: make_loader(), max_epochs=2)),
    }
    for name, make in (("stopped", lambda _: make_loader()), ("stopped, start", from_step)):
        first, trainer = fit(folder, make, max_steps=4)
        trainer.save_checkpoint(folder / "stopped.ckpt")
        rest = fit(folder, make, folder / "stopped.ckpt", max_epochs=None, max_steps=STEPS)[0]
        assert rest.validated[-1] == len(rest.seen)
        seen[name] = first.seen + rest.seen

    # Earlier releases' checkpoints do not hold the loader's place.
    checkpoint = torch.load(folder / "step=4.ckpt")
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, path := folder / f"old-{du.distributed.rank()}.ckpt")
    seen["old checkpoint"] = seen["lightning"][:4] + fit(folder, from_step, path)[0].seen

    def one_epoch(trainer):
        return make_loader(trainer.global_step, trainer.current_epoch + 1)

    by_epoch = fit(folder, one_epoch, max_epochs=3, reload_dataloaders_every_n_epochs=1)[0]
    assert by_epoch.validated == [3, 6, 9]

    def anew(_trainer):
        return make_loader(epochs=1)

    trainer = fit(folder, anew)[1]
    trainer.save_checkpoint(folder / "epoch.ckpt")
    again = {"checkpoint": folder / "epoch.ckpt", "max_epochs": 2}
    assert "a second pass" in error_of(lambda: fit(folder, anew, **again))
    reloaded = fit(folder, anew, **again, reload_dataloaders_every_n_epochs=1)[0].seen
    assert reloaded == seen["start"][:3]
    seen["longer"] = reloaded + fit(folder, lambda _: make_loader(), **again)[0].seen
    other = TrainSampler(Noisy(), 2, epochs=3).loader()
    error = error_of(lambda: fit(folder, lambda _: other, folder / "step=4.ckpt"))
    assert "global_batch_size=4, and now have global_batch_size=2" in error
    return seen | {"by epoch": by_epoch.seen}


def job(_backend, folder):
    return listed(make_loader()), under_accelerate() | under_lightning(folder)


def test_every_step_is_taken_once(tmp_path):
    for expected, seen in run_ranks(job, "torch", 2, tmp_path, imported="torch lightning"):
        assert len(expected) == STEPS
        assert "a second pass" in seen.pop("accelerate again")
        assert "max_epochs=1" in seen.pop("lightning again")
        assert "Accelerate's prepare" in seen.pop("evaluation")
        assert seen == dict.fromkeys(seen, expected)


@pytest.mark.parametrize("epochs", [3, None])
def test_the_rate_finder_leaves_the_data_and_the_average_as_they_were(tmp_path, epochs):
    def train(find):
        loader, callback = make_loader(epochs=epochs), EMACallback()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=STEPS,
            callbacks=[callback],
            default_root_dir=tmp_path,
            logger=False,
        )
        module = Module(lambda _: loader)
        if find:
            tuner = lightning.pytorch.tuner.Tuner(trainer)
            tuner.lr_find(module, num_training=4, early_stop_threshold=None, update_attr=False)
            assert module.seen == listed(make_loader())[:4]
            module.seen = []
        trainer.fit(module)
        return module.seen, module.weight.item(), callback.model_ema.module.weight.item()

    assert train(find=True) == train(find=False)
