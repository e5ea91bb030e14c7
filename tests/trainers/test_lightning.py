"""EMACallback and the curriculum under Lightning's Trainer."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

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
    assert_close(saved["state_dict"]["net.0.weight"], average_of(model.stepped[:5], SETTINGS))
    assert_identical(saved["callbacks"]["EMACallback"]["weights"]["net.0.weight"], model.stepped[4])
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


@pytest.mark.parametrize("weights_only", [True, False])
def test_the_best_checkpoint_is_the_model_that_was_scored(tmp_path, weights_only):
    class Scored(Classifier):
        def validation_step(self, batch):
            super().validation_step(batch)
            self.log("score", self.training_step(batch) + self.current_epoch)

    saver = pl.callbacks.ModelCheckpoint(tmp_path, monitor="score", save_weights_only=weights_only)
    model, _, trainer = fit(saver, model=Scored(), epochs=2)
    best = Scored.load_from_checkpoint(saver.best_model_path)
    assert make_trainer().validate(best, LOADER) == [{"score": saver.best_model_score}]
    for options in ({"ckpt_path": "best"}, {"model": best}):
        trainer.validate(dataloaders=LOADER, **options)
        evaluated = trainer.lightning_module.evaluated[-1]
        assert_close(evaluated, average_of(model.stepped[:5], SETTINGS))


def test_a_checkpoint_without_an_average_is_announced(tmp_path):
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Classifier(), LOADER)
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    with pytest.warns(UserWarning, match="plain.ckpt holds no average"):
        _, callback, _ = fit(resume=tmp_path / "plain.ckpt", epochs=2)
    assert pickle.loads(pickle.dumps(callback)).model_ema.state_dict()["step"] == 5


def test_a_checkpoint_between_the_forward_and_the_backward_pass(tmp_path):
    model = Classifier()
    model.on_before_backward = lambda _: model.trainer.save_checkpoint(tmp_path / "mid.ckpt")
    assert_identical(fit(model=model, epochs=1)[0].stepped, fit(epochs=1)[0].stepped)


def test_an_average_that_the_user_chose_is_scored_and_saved(tmp_path):
    model, callback, trainer = fit(epochs=1)
    chosen = {name: x + 1 for name, x in callback.model_ema.state_dict()["others"][0].items()}

    def check(expected):
        trainer.validate(model, LOADER)
        trainer.save_checkpoint(tmp_path / "chosen.ckpt", weights_only=True)
        saved = torch.load(tmp_path / "chosen.ckpt")["state_dict"]["net.0.weight"]
        assert_identical([model.evaluated[-1], saved], [expected] * 2)

    with callback.model_ema.applied(model, chosen):
        check(chosen["net.0.weight"])
    ema, callback.model_ema = callback.model_ema, None
    check(model.stepped[-1])
    callback.model_ema = ema
    ema.copy_to(model, chosen)
    check(chosen["net.0.weight"])


@pytest.mark.parametrize("use_pl_optimizer", [True, False])
def test_manual_optimisation_moves_the_average_once_for_each_step(use_pl_optimizer):
    class Manual(Classifier):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch))
            if index % 2:
                self.optimizers(use_pl_optimizer).step()
                self.zero_grad()
                self.stepped.append(snapshot(self.net[0].weight))

    model, callback, _ = fit(model=Manual(), epochs=2)
    assert callback.model_ema.state_dict()["step"] == 4
    assert_close(model.evaluated[-1], average_of(model.stepped, SETTINGS))


@pytest.mark.filterwarnings("error:.*holds no average")
@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_start"])
def test_the_rate_finder_s_steps_are_left_out(tmp_path, hook):
    def find(finder, trainer, model):
        if hook == "on_fit_start" or trainer.current_epoch == 1:
            kept, weights = list(model.stepped), snapshot(model.state_dict())
            finder.lr_find(trainer, model)
            assert len(model.stepped) > len(kept)
            assert_identical(model.state_dict(), weights)
            model.stepped = kept

    hooks = {"on_fit_start": lambda *_: None, hook: find}
    finder = type("Finder", (pl.callbacks.LearningRateFinder,), hooks)
    finder = finder(num_training_steps=3, update_attr=False)
    model, _, trainer = fit(finder, default_root_dir=tmp_path, limit_val_batches=0)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt")["callbacks"]["EMACallback"]["ema"]
    assert saved["step"] == len(model.stepped) >= 10
    assert_close(saved["average"]["net.0.weight"], average_of(model.stepped, SETTINGS))


def test_pruning_during_the_run_is_refused_before_it_starts(tmp_path):
    model = Classifier()
    with pytest.raises(TypeError, match=r"ModelPruning.*before fit, or after"):
        fit(pl.callbacks.ModelPruning("l1_unstructured", amount=0.3), model=model)
    assert not model.stepped

    prune.l1_unstructured(model.net[0], "weight", 2)
    _, callback, trainer = fit(model=model, epochs=1)
    average = callback.model_ema.state_dict()["average"]
    callback.model_ema.copy_to(model)
    prune.remove(model.net[0], "weight")
    trainer.save_checkpoint(tmp_path / "pruned.ckpt")
    saved = torch.load(tmp_path / "pruned.ckpt")["state_dict"]["net.0.weight"]
    assert_identical(saved, average["net.0.weight_orig"] * average["net.0.weight_mask"])
    with pytest.raises(ValueError, match=r"weight_orig.*Pruning"):
        callback.model_ema.update(model)


@pytest.mark.parametrize(
    ("to_eval", "to_train", "use_pl_optimizer"),
    [
        ("on_validation_start", "on_validation_end", True),
        ("on_validation_epoch_start", "on_validation_epoch_end", False),
        ("on_validation_model_zero_grad", "on_validation_epoch_end", True),
        ("eval", "on_train_batch_start", True),
    ],
)
def test_a_schedule_free_optimiser_trains_as_without_the_callback(
    to_eval, to_train, use_pl_optimizer
):
    schedulefree = pytest.importorskip("schedulefree")

    def switch(hook, mode):
        def method(self, *args):
            getattr(self.optimizers(use_pl_optimizer), mode)()
            return getattr(Classifier, hook)(self, *args)

        return method

    switches = {to_eval: "eval", to_train: "train", "on_train_start": "train"}
    methods = {hook: switch(hook, mode) for hook, mode in switches.items()}
    methods["configure_optimizers"] = lambda self: schedulefree.AdamWScheduleFree(
        self.parameters(), 0.3
    )
    plain, model = (type("Free", (Classifier,), methods)() for _ in range(2))
    make_trainer(max_epochs=2).fit(plain, LOADER, LOADER)
    fit(model=model, epochs=2)
    assert_identical([model.stepped, model.state_dict()], [plain.stepped, plain.state_dict()])
    assert_close(model.evaluated[-1], average_of(model.stepped, SETTINGS))


def test_an_error_in_validation_leaves_the_training_weights():
    model, callback = Classifier(), EMACallback()
    model.on_validation_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        make_trainer(callback, max_epochs=1, num_sanity_val_steps=0).fit(model, LOADER, LOADER)
    assert_identical(model.net[0].weight, model.stepped[-1])
    assert_close(model.evaluated[-1], average_of(model.stepped, PowerEMA()))
