"""EMACallback and the curriculum under Lightning's Trainer."""

import pickle

import pytest
import torch
from torch import nn

import dualutils as du
from dualutils.ema import PostHocEMA, PowerEMA
from dualutils.torch import CurriculumLoss
from support.runner import assert_close, assert_identical, snapshot

pl = pytest.importorskip("lightning.pytorch")
EMACallback = pytest.importorskip("dualutils.lightning").EMACallback
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

_random = torch.Generator().manual_seed(0)
DATA = torch.randn(20, 3, generator=_random), torch.arange(20) % 2, torch.arange(20)
LOADER = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*DATA), batch_size=4)
SETTINGS = PostHocEMA((0.2, 0.1))


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        self.criterion = CurriculumLoss(
            du.curriculum.DataParameters(num_instances=20, instance_lr=0.1)
        )
        self.stepped, self.evaluated = [], []

    def training_step(self, batch):
        x, labels, indices = batch
        return self.criterion(self.net(x), labels, indices)

    def validation_step(self, batch):
        self.evaluated.append(snapshot(self.net[0].weight))

    test_step = predict_step = validation_step

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.stepped.append(snapshot(self.net[0].weight))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)


def make_trainer(*callbacks, **options):
    saves = any(isinstance(x, pl.callbacks.ModelCheckpoint) for x in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **quiet, **options
    )


def average_of(weights, ema):
    state = ema.init(weights[0])
    for weight in weights:
        state = ema.update(state, weight)
    return state.average


def fit(*others, resume=None, model=None, epochs=3, **options):
    model, callback = model or Classifier(), EMACallback(SETTINGS)
    trainer = make_trainer(*others, callback, max_epochs=epochs, **options)
    trainer.fit(model, LOADER, LOADER, ckpt_path=resume)
    return model, callback, trainer


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 15), (2, 9)])
def test_a_resumed_run_matches_an_unbroken_one(tmp_path, accumulate, steps):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    model, callback, _ = fit(saver, accumulate_grad_batches=accumulate)
    state = callback.model_ema.state_dict()
    assert state["step"] == len(model.stepped) == steps
    assert_close(state["average"]["net.0.weight"], average_of(model.stepped, SETTINGS))
    assert_identical(model.evaluated[-1], state["average"]["net.0.weight"])
    assert_identical(model.net[0].weight, model.stepped[-1])

    resumed, again, _ = fit(resume=tmp_path / "epoch=0.ckpt", accumulate_grad_batches=accumulate)
    assert len(resumed.stepped) == steps * 2 // 3
    assert_identical(again.model_ema.state_dict(), state)
    assert_identical(resumed.state_dict(), model.state_dict())
    assert_identical(resumed.criterion.state, model.criterion.state)
    assert not torch.equal(*(x.criterion.state[1] for x in (model, Classifier())))


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_epoch_start"])
def test_a_checkpoint_from_inside_another_hook_resumes_alike(tmp_path, hook):
    def save(_, trainer, *__):
        if trainer.global_step == 5:
            trainer.save_checkpoint(tmp_path / "mid.ckpt")

    model, _, _ = fit(type("Saver", (pl.Callback,), {hook: save})(), epochs=2)
    saved = torch.load(tmp_path / "mid.ckpt", weights_only=True)
    assert_identical(saved["state_dict"]["net.0.weight"], model.stepped[4])
    assert_close(model.evaluated[6], average_of(model.stepped[:5], SETTINGS))
    resumed, again, _ = fit(resume=tmp_path / "mid.ckpt", epochs=2)
    state = again.model_ema.state_dict()
    assert state["step"] == 5 + len(resumed.stepped)
    expected = average_of(model.stepped[:5] + resumed.stepped, SETTINGS)
    assert_close(state["average"]["net.0.weight"], expected)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_a_checkpoint_is_evaluated_with_its_average(tmp_path, stage):
    model, _, trainer = fit(epochs=1)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    fresh, evaluator = Classifier(), make_trainer(EMACallback(SETTINGS))
    getattr(evaluator, stage)(fresh, LOADER, ckpt_path=tmp_path / "last.ckpt")
    assert_identical(fresh.evaluated[-1], model.evaluated[-1])
    assert_identical(fresh.state_dict(), model.state_dict())


def test_a_stale_or_missing_average_is_not_passed_off(tmp_path):
    with pytest.warns(UserWarning, match="save_weights_only"):
        model, callback, trainer = fit(
            pl.callbacks.ModelCheckpoint(tmp_path, "weights", save_weights_only=True), epochs=1
        )
    assert pickle.loads(pickle.dumps(callback)).model_ema.state_dict()["step"] == 5
    with pytest.warns(UserWarning, match="holds no average"):
        trainer.test(model, LOADER, ckpt_path=tmp_path / "weights.ckpt")
    assert_identical(model.evaluated[-1], model.stepped[-1])

    _, _, trainer = fit(epochs=1)
    other = Classifier()
    with pytest.warns(UserWarning, match="no average of this module"):
        trainer.test(other, LOADER)
    assert_identical(other.evaluated[-1], Classifier().net[0].weight)


def test_an_error_in_validation_leaves_the_training_weights():
    model, callback = Classifier(), EMACallback()
    model.on_validation_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        make_trainer(callback, max_epochs=1, num_sanity_val_steps=0).fit(model, LOADER, LOADER)
    assert_identical(model.net[0].weight, model.stepped[-1])
    assert_close(model.evaluated[-1], average_of(model.stepped, PowerEMA()))
