"""Both callbacks on two processes: under DDP, under FSDP2, and spawned."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import dualutils as du
from support.processes import free_port, run_ranks
from support.runner import assert_close, assert_identical, snapshot
from support.versions import at_least

pytest.importorskip("lightning")
pytest.importorskip("accelerate")

TWO_PROCESSES = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_progress_bar": False}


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
    options = {"strategy": "ddp", "default_root_dir": folder, **TWO_PROCESSES}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[EMACallback()], **options)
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


def whole(tree):
    return snapshot(tree_map_only(DTensor, DTensor.full_tensor, tree))


def lightning_with_shards(data, folder, in_one_file):
    import lightning
    from lightning.fabric.utilities.load import _load_distributed_checkpoint
    from lightning.pytorch.strategies import ModelParallelStrategy
    from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint

    from dualutils.lightning import EMACallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Linear(2, 3)  # Its rows do not divide evenly.

        def configure_model(self):
            if self.device_mesh is not None:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch["x"]), batch["labels"])

        def on_before_optimizer_step(self, _optimizer):
            # Asked for FSDP2's mean of the gradients, the gloo of torch 2.7 gives their sum.
            if self.device_mesh is not None and not at_least("torch", "2.8"):
                for weight in self.parameters():
                    weight.grad /= self.trainer.world_size

        def validation_step(self, batch):
            self.evaluated = self.net(torch.eye(2)).clone()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def run(resume=None, is_sharded=True, stage="fit"):
        module, callback = Module(), EMACallback(du.ema.PostHocEMA((0.2, 0.1)))
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder / str(bool(resume)), "{epoch}", save_top_k=-1
        )
        sharding = ModelParallelStrategy(2, 1, save_distributed_checkpoint=not in_one_file)
        trainer = lightning.Trainer(
            max_epochs=2,
            callbacks=[callback, saver],
            strategy=sharding if is_sharded else "ddp",
            use_distributed_sampler=False,
            **TWO_PROCESSES,
        )
        loaders = [loader] * (2 if stage == "fit" else 1)
        getattr(trainer, stage)(module, *loaders, ckpt_path=resume)
        return trainer, whole([callback.model_ema.state_dict(), module.state_dict()])

    loader = torch.utils.data.DataLoader(data, batch_size=4)
    trainer, unbroken = run()
    assert isinstance(trainer.model.net.weight, DTensor)
    path = folder / "False/epoch=0.ckpt"
    assert_identical(run(path)[1], unbroken)
    average, scored = unbroken[0]["average"], trainer.model.evaluated
    assert_close(scored, average["net.weight"].T + average["net.bias"])

    def as_one_file(path):
        if path.is_dir() and du.distributed.is_main():
            merged = _load_distributed_checkpoint(path)
            merged["model"] = merged.pop("state_dict")  # Lightning's tool expects Fabric's name.
            torch.save(_format_checkpoint(merged), f"{path}.one")
        du.distributed.barrier()
        return f"{path}.one" if path.is_dir() else path

    assert_close(run(as_one_file(path), is_sharded=False)[1], unbroken)
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    assert_identical(torch.load(as_one_file(folder / "weights.ckpt"))["state_dict"], average)
    trainer, _ = run(folder / "False/epoch=1.ckpt", stage="validate")
    assert_identical(trainer.model.evaluated, scored)


def transformers_with_shards(folder):
    """Accelerate shards only on GPUs, but transformers does so anywhere as it loads a model."""
    import transformers
    from transformers.distributed import DistributedConfig

    from dualutils.transformers import EMACallback

    sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    kind = transformers.LlamaForCausalLM
    kind(config).save_pretrained(folder / "base")
    du.distributed.barrier()
    model = kind.from_pretrained(folder / "base", distributed_config=DistributedConfig(fsdp_size=2))
    rows = [{"input_ids": x, "labels": x} for x in torch.arange(64).reshape(16, 4) % 5]
    options = {"max_steps": 3, "learning_rate": 0.1, "save_strategy": "no", "use_cpu": True}
    arguments, callback = transformers.TrainingArguments(folder, **options), EMACallback(0.5)
    trainer = transformers.Trainer(model, arguments, None, rows, rows, callbacks=[callback])
    trainer.train()
    assert isinstance(model.lm_head.weight, DTensor)
    live, scored = whole(model.state_dict()), trainer.predict(rows).predictions
    trainer.save_model()
    du.distributed.barrier()
    exported, tokens = kind.from_pretrained(folder), torch.stack([x["labels"] for x in rows])
    assert_close(exported(tokens).logits, scored)
    assert_identical(dict(exported.state_dict()), whole(callback.model_ema.state_dict()["average"]))
    assert_identical(whole(model.state_dict()), live)
    saved = du.checkpoint.load(folder / "ema/training_weights.safetensors")
    assert_identical(saved, dict(live))


def job(_backend, folder):
    torch.manual_seed(0)
    data = [{"x": torch.randn(2), "labels": i % 2} for i in range(16)]
    for train in (under_transformers, under_lightning):
        assert_identical(*train(data, folder))  # Each process has statistics of its own.
    for in_one_file in (False, True):
        lightning_with_shards(data, folder / f"shards-{in_one_file}", in_one_file)
    if at_least("transformers", "5.27"):
        transformers_with_shards(folder / "llama")


@pytest.mark.slow
def test_every_process_evaluates_saves_and_resumes_the_whole_average(tmp_path):
    run_ranks(job, "torch", 2, tmp_path, imported="torch lightning transformers.trainer")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_spawned_run_hands_its_average_to_the_main_process(tmp_path, monkeypatch):
    import lightning
    from lightning.pytorch.demos import BoringModel

    from dualutils.lightning import EMACallback

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    options = TWO_PROCESSES | {"devices": 1, "strategy": "ddp_spawn", "default_root_dir": tmp_path}
    trainer = lightning.Trainer(max_steps=3, callbacks=[EMACallback(0.5)], **options)
    trainer.fit(model := BoringModel())
    state = torch.load(trainer.checkpoint_callback.best_model_path)["callbacks"]["EMACallback"]
    assert_identical(dict(model.state_dict()), state["ema"]["average"])
    assert not torch.equal(model.layer.weight, state["weights"]["layer.weight"])
