"""Both callbacks under DDP, where each process has BatchNorm statistics of its own."""

import pytest
import torch
from torch import nn

import dualutils as du
from support.processes import run_ranks
from support.runner import assert_identical, snapshot

pytest.importorskip("lightning")
pytest.importorskip("accelerate")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.evaluated = nn.BatchNorm1d(2), None

    def forward(self, x, labels):
        if not self.training:
            self.evaluated = snapshot(self.state_dict())
        return {"loss": nn.functional.cross_entropy(self.norm(x), labels)}


def under_lightning(data, folder):
    import lightning

    from dualutils.lightning import EMACallback

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, loader = Module(), torch.utils.data.DataLoader(data, batch_size=4)
    module.net = Network()
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "default_root_dir": folder}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[EMACallback()], logger=False, **options)
    trainer.fit(module, loader, loader)
    du.distributed.barrier()
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["callbacks"]["EMACallback"]
    average = {name.removeprefix("net."): x for name, x in saved["ema"]["average"].items()}
    return module.net.evaluated, average


def under_transformers(data, folder):
    import transformers

    from dualutils.transformers import EMACallback

    options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=4, **options)
    trainer = transformers.Trainer(
        Network(), arguments, None, data, data, callbacks=[EMACallback()]
    )
    trainer.train()
    assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    du.distributed.barrier()
    saved = du.checkpoint.load(folder / "checkpoint-2/ema/state.safetensors")
    return trainer.model.evaluated, saved["average"]


def job(_backend, folder):
    torch.manual_seed(0)
    data = [{"x": torch.randn(2), "labels": i % 2} for i in range(16)]
    return snapshot([train(data, folder) for train in (under_transformers, under_lightning)])


@pytest.mark.slow
def test_every_process_evaluates_the_average_that_is_saved(tmp_path):
    for results in run_ranks(job, "torch", 2, tmp_path):
        for evaluated, saved in results:
            assert_identical(evaluated, saved)
