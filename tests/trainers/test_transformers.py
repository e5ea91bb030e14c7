"""EMACallback and the curriculum under Hugging Face's Trainer."""

import shutil
import signal
import time

import pytest
import torch
import transformers
from torch import nn

import dualutils as du
from dualutils.ema import PostHocEMA
from dualutils.torch import CurriculumLoss
from dualutils.transformers import EMACallback
from support.runner import assert_close, assert_identical, snapshot

pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow

_random = torch.Generator().manual_seed(0)
DATA = [{"x": torch.randn(3, generator=_random), "labels": i % 2, "index": i} for i in range(24)]
SETTINGS = PostHocEMA((0.2, 0.1))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        self.criterion = CurriculumLoss(
            du.curriculum.DataParameters(num_instances=24, instance_lr=0.1)
        )

    def forward(self, x, labels, index):
        logits = self.net(x)
        return {"loss": self.criterion(logits, labels, index), "logits": logits}


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.stepped, self.evaluated = [], {}

    def on_step_end(self, args, state, control, model, **_):
        self.stepped.append(snapshot(model.net[0].weight))

    def on_prediction_step(self, args, state, control, model, **_):
        self.evaluated[state.global_step] = snapshot(model.net[0].weight)


def make_trainer(folder, *callbacks, model=None, **options):
    defaults = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "num_train_epochs": 2}
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **defaults | options,
    )
    data = {"train_dataset": DATA, "eval_dataset": DATA}
    return transformers.Trainer(model or Classifier(), arguments, callbacks=list(callbacks), **data)


def average_of(weights):
    state = SETTINGS.init(weights[0])
    for weight in weights:
        state = SETTINGS.update(state, weight)
    return state.average


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 12), (2, 6)])
def test_a_resumed_run_matches_an_unbroken_one(tmp_path, accumulate, steps):
    callback, recorder = EMACallback(SETTINGS), Recorder()
    options = {"gradient_accumulation_steps": accumulate}
    trainer = make_trainer(tmp_path / "whole", callback, recorder, **options)
    trainer.train()
    state = callback.model_ema.state_dict()
    assert state["step"] == len(recorder.stepped) == steps
    assert list(recorder.evaluated) == list(range(2, steps + 1, 2))
    for step, weight in recorder.evaluated.items():
        assert_close(weight, average_of(recorder.stepped[:step]))
    assert_identical(trainer.model.net[0].weight, recorder.stepped[-1])
    assert not torch.equal(*(x.criterion.state[1] for x in (trainer.model, Classifier())))

    # From the run's own folder, and from one that has nothing to do with it.
    # Inside a second epoch, transformers 5.0 itself does not resume to the same weights.
    name = "checkpoint-2" if transformers.__version__.startswith("5.0.") else "checkpoint-4"
    moved = shutil.copytree(tmp_path / "whole" / name, tmp_path / "second" / name)
    for folder, resume in (("second", True), ("third", str(moved))):
        again = EMACallback(SETTINGS)
        resumed = make_trainer(
            tmp_path / folder, again, restore_callback_states_from_checkpoint=True, **options
        )
        resumed.train(resume_from_checkpoint=resume)
        assert_identical(again.model_ema.state_dict(), state)
        assert_identical(resumed.model.state_dict(), trainer.model.state_dict())


def test_after_training(tmp_path):
    callback, trainer = EMACallback(SETTINGS), make_trainer(tmp_path, max_steps=4)
    trainer.add_callback(callback)
    trainer.train()
    x = torch.stack([row["x"] for row in DATA])
    assert_close(trainer.predict(DATA).predictions, callback.model_ema.module.net(x))
    averaged = trainer.evaluate()["eval_loss"]
    trainer.save_model(tmp_path / "final")
    saved = du.checkpoint.load(tmp_path / "final/ema/state.safetensors")
    assert_identical(saved, callback.model_ema.state_dict())
    for folder in ("final", "checkpoint-4"):
        loaded = Classifier()
        loaded.load_state_dict(du.checkpoint.load(tmp_path / folder / "model.safetensors"))
        assert make_trainer(tmp_path, model=loaded).evaluate()["eval_loss"] == averaged
    trainer.remove_callback(callback)
    assert trainer.evaluate()["eval_loss"] != averaged

    assert make_trainer(tmp_path, callback, model=trainer.model).evaluate()["eval_loss"] == averaged
    assert make_trainer(tmp_path, callback).evaluate()["eval_loss"] != averaged
    late = make_trainer(tmp_path, model=trainer.model)
    late.add_callback(callback)
    with pytest.raises(RuntimeError, match=r"Trainer\(callbacks="):
        late.evaluate()


def test_a_save_from_inside_an_evaluation_resumes_alike(tmp_path):
    trainer = make_trainer(tmp_path, EMACallback(), recorder := Recorder(), max_steps=2)
    trainer.compute_metrics = lambda _: trainer.save_model(tmp_path / "inside") or {}
    trainer.train()
    files = "model.safetensors", "ema/training_weights.safetensors"
    saved = [du.checkpoint.load(tmp_path / "inside" / file)["net.0.weight"] for file in files]
    assert_identical(saved, [recorder.evaluated[2], recorder.stepped[-1]])


def test_the_checkpoint_on_sigterm_has_the_last_step(tmp_path):
    class Preempter(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                signal.raise_signal(signal.SIGTERM)
                while not manager.is_checkpoint_requested:
                    time.sleep(0.01)

    options = {"max_steps": 5, "save_strategy": "no"}
    trainer = make_trainer(
        tmp_path, EMACallback(SETTINGS), Preempter(), enable_jit_checkpoint=True, **options
    )
    callbacks = trainer.callback_handler.callbacks
    (manager,) = [x.jit_manager for x in callbacks if hasattr(x, "jit_manager")]
    manager.kill_wait = 0
    assert trainer.train().global_step == 3
    states = []
    for resume in (True, False):
        make_trainer(tmp_path, callback := EMACallback(SETTINGS), **options).train(resume)
        states.append(callback.model_ema.state_dict())
    assert_identical(*states)


def test_a_schedule_free_optimiser_trains_as_without_the_callback(tmp_path):
    pytest.importorskip("schedulefree")
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "max_steps": 6}
    plain, recorder, resumed = Recorder(), Recorder(), Recorder()
    make_trainer(tmp_path / "plain", plain, **options).train()
    make_trainer(tmp_path, EMACallback(SETTINGS), recorder, **options).train()
    assert_identical(recorder.stepped, plain.stepped)
    assert_close(recorder.evaluated[6], average_of(plain.stepped))
    trainer = make_trainer(tmp_path, EMACallback(SETTINGS), resumed, **options)
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert_identical(resumed.stepped, plain.stepped[2:])


def test_the_best_checkpoint_brings_its_average(tmp_path):
    callback = EMACallback(SETTINGS)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step"}
    trainer = make_trainer(tmp_path, callback, max_steps=4, greater_is_better=False, **best)
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    trainer.train()
    assert callback.model_ema.state_dict()["step"] == 2
    assert_identical(trainer.model.state_dict(), callback.model_ema.state_dict()["average"])


def test_a_checkpoint_without_an_average_is_announced(tmp_path):
    make_trainer(tmp_path, max_steps=2).train()
    callback = EMACallback()
    with pytest.warns(UserWarning, match="checkpoint-2 holds no average"):
        make_trainer(tmp_path, callback, max_steps=3).train(resume_from_checkpoint=True)
    assert callback.model_ema.state_dict()["step"] == 1
    with pytest.raises(ValueError, match="one EMACallback"):
        make_trainer(tmp_path, EMACallback(), EMACallback())


def test_a_language_model_with_tied_weights_in_mixed_precision(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    tokens = torch.arange(32).reshape(8, 4) % 7
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.1, "bf16": True, "use_cpu": True}
    averages = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model, callback = transformers.GPT2LMHeadModel(config), EMACallback(SETTINGS)
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
        trainer.train(resume_from_checkpoint=resume)
        averages.append(callback.model_ema)
    assert_identical(*[average.state_dict() for average in averages])
    # accelerate has replaced `forward` by an autocast wrapper.
    live, averaged = model.eval()(tokens).logits, averages[1].module(tokens).logits
    trainer.save_model(tmp_path / "final")
    exported = type(model).from_pretrained(tmp_path / "final")
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert_identical(exported.state_dict(), averages[1].module.state_dict())
    averages[1].copy_to(model)
    assert_identical(model(tokens).logits, averaged)
    assert not torch.equal(live, averaged)
