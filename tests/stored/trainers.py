"""The callbacks' samples, which their own trainers write and resume from.

Each takes `STEPS` steps and leaves its `FILES` in a folder, or with `on_resume` resumes from those
for one more. It returns the callback. The imports take seconds, so they are in the functions.
"""

import torch

from stored.samples import POST_HOC, STEPS, flat, further_averages, normal

INPUTS = torch.tensor(normal(0, 4, 2))


def read(average):
    return {"module": average.module.state_dict(), "others": further_averages(average)}


def go_on(train, folder):
    """The average as the trainer has loaded it, and after one more step."""
    results = {}
    callback = train(folder, lambda average: results.update(flat(read(average), "loaded")))
    return results | flat(read(callback.model_ema), "next")


def linear():
    layer = torch.nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor(normal(1, 2, 2)), "bias": torch.ones(2)})
    return layer


def lightning(folder, on_resume=None):
    import lightning.pytorch as pl

    from dualutils.lightning import EMACallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = linear()

        def on_train_start(self):
            if on_resume:
                on_resume(callback.model_ema)

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback, path = EMACallback(POST_HOC()), folder / "last.ckpt"
    trainer = pl.Trainer(
        accelerator="cpu",
        callbacks=[callback],
        max_epochs=STEPS + bool(on_resume),
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(INPUTS, batch_size=len(INPUTS))
    trainer.fit(Model(), loader, ckpt_path=path if on_resume else None)
    if not on_resume:
        trainer.save_checkpoint(path)
    return callback


def transformers(folder, on_resume=None):
    import transformers

    from dualutils.transformers import EMACallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = linear()

        def forward(self, x):
            return {"loss": self.net(x).square().mean()}

    class Watcher(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            if on_resume:
                on_resume(callback.model_ema)

    # The trainer's own state is not stored, since its fields differ between its releases.
    if on_resume:
        state = transformers.TrainerState(train_batch_size=len(INPUTS))
        state.save_to_json(str(folder / "trainer_state.json"))
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=1 if on_resume else STEPS,
        per_device_train_batch_size=len(INPUTS),
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    callback, rows = EMACallback(POST_HOC()), [{"x": x} for x in INPUTS]
    trainer = transformers.Trainer(
        Model(), arguments, train_dataset=rows, callbacks=[callback, Watcher()]
    )
    trainer.train(resume_from_checkpoint=str(folder) if on_resume else None)
    if not on_resume:
        trainer.save_model(str(folder))
    return callback


TRAINERS = {"lightning": lightning, "transformers": transformers}
FILES = {
    "lightning": ["last.ckpt"],
    "transformers": [
        "model.safetensors",
        "ema/state.safetensors",
        "ema/training_weights.safetensors",
    ],
}
