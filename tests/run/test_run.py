"""`Run` in this process. test_interruptions.py has the real signals, kills and jobs."""

import collections
import contextlib
import itertools
import json
import random
import shutil
import signal
from datetime import timedelta

import jax
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import dualutils as du
import dualutils.flax
import dualutils.torch
from dualutils.monitor import read_scalars
from dualutils.run import Run, _votes
from support.processes import ROOT
from support.runner import assert_identical
from support.versions import needs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NEW_FLAX = needs("flax", "0.11", "Optimizer.update(model, gradients)")

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = np.arange(16) % 3
FACTOR = du.run.warmup_cosine(1.0, 2, 12)
CURRICULUM = du.curriculum.DataParameters(num_instances=16, instance_lr=0.1)
AUDIT = du.curriculum.LabelAudit(16)


def saved_steps(folder):
    return [entry.step for entry in du.checkpoint.Manager(folder).entries()]


def torch_parts(width=8, rule=torch.optim.Adam, dropout=0.5, **options):
    du.run.seed_everything(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))
    optimizer = rule(model.parameters(), 0.05, **options)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, FACTOR),
        "criterion": du.torch.CurriculumLoss(CURRICULUM),
        "ema": du.torch.ModelEMA(model, du.ema.PowerEMA()),
        "evidence": AUDIT.init(like=torch.empty(0)),
    }


def torch_step(run, rows, accumulation=1):
    logits = run["model"](torch.tensor(X[rows]))
    (loss := run["criterion"](logits, Y[rows], rows)).backward()
    if (run.step + 1) % accumulation == 0:
        run["optimizer"].step()
        run["optimizer"].zero_grad()
        run["scheduler"].step()
        run["ema"].update(run["model"])
    run["evidence"] = AUDIT.update(run["evidence"], logits, Y[rows], rows)
    return loss


ADAM = optax.adam(lambda step: 0.05 * FACTOR(step))


def flax_parts(tx=ADAM, dropout=0.5):
    rngs = nnx.Rngs(0)
    noise = [nnx.Dropout(dropout, rngs=rngs)] * bool(dropout)
    model = nnx.Sequential(
        nnx.Linear(4, 8, rngs=rngs), nnx.tanh, *noise, nnx.Linear(8, 3, rngs=rngs)
    )
    return {
        "model": model,
        "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param),
        "criterion": du.flax.CurriculumLoss(CURRICULUM),
        "ema": du.flax.ModelEMA(model, du.ema.PowerEMA()),
        "evidence": AUDIT.init(like=jax.numpy.empty(0)),
    }


@nnx.jit
def _flax_step(model, optimizer, criterion, ema, evidence, x, y, rows):
    def objective(model, criterion):
        return criterion(logits := model(x), y, rows), logits

    (loss, logits), gradients = nnx.value_and_grad(objective, has_aux=True)(model, criterion)
    optimizer.update(model, gradients)
    ema.update(model)
    return loss, AUDIT.update(evidence, logits, y, rows)


def flax_step(run, rows):
    parts = [run[name] for name in ("model", "optimizer", "criterion", "ema", "evidence")]
    loss, run["evidence"] = _flax_step(*parts, X[rows], Y[rows], rows)
    return loss


def train(folder, parts, total, step=torch_step, **options):
    with Run(folder, parts, **options) as run:
        torch.rand(1)  # What a script draws before its loop must not shift the loop's numbers.
        for rows, _ in run.steps(du.distributed.train_batches(16, 4, start=run.step), total=total):
            run.log(loss=step(run, rows))
    return run


def final(folder):
    tree = du.checkpoint.load(du.checkpoint.Manager(folder).latest(), backend="numpy")
    del tree["dualutils.run"]
    return tree, read_scalars(folder)


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (torch_parts, torch_step),
        (torch_parts, lambda run, rows: torch_step(run, rows, accumulation=3)),
        pytest.param(flax_parts, flax_step, marks=[NEW_FLAX, pytest.mark.slow]),
    ],
    ids=["torch", "accumulating", "flax"],
)
def test_a_run_that_is_extended_is_the_same_as_a_long_one(tmp_path, make, step):
    straight = train(tmp_path / "straight", make(), 12, step)
    for total in (1, 5, 5, 12):
        resumed = train(tmp_path / "resumed", make(), total, step)
    assert_identical(final(tmp_path / "resumed"), final(tmp_path / "straight"))
    assert (resumed.step, str(resumed.meters)) == (12, str(straight.meters))


@NEW_FLAX
@pytest.mark.slow
@pytest.mark.parametrize("rule", ["adam", "sgd"])
def test_a_link_carries_the_run_to_flax_and_back(tmp_path, rule):
    options = {"rule": torch.optim.SGD, "momentum": 0.9} if rule == "sgd" else {}
    tx = optax.sgd(lambda step: 0.05 * FACTOR(step), 0.9) if rule == "sgd" else ADAM
    ours, theirs = (lambda: torch_parts(dropout=0, **options)), (lambda: flax_parts(tx, 0))
    link = du.port.match(ours()["model"], theirs()["model"], X[:2])
    train(tmp_path / "straight", ours(), 12)
    train(tmp_path / "moved", ours(), 4)
    with pytest.raises(ValueError, match="other framework; pass link="):
        train(tmp_path / "moved", theirs(), 8, flax_step)
    for total in (7, 8):  # The second finds a checkpoint of its own.
        train(tmp_path / "moved", theirs(), total, flax_step, link=link)
    train(tmp_path / "moved", ours(), 12, link=link)
    moved, straight = (jax.tree.leaves(final(tmp_path / x)) for x in ("moved", "straight"))
    for x, y in zip(moved, straight, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_link_serves_linen_s_trees_too(tmp_path):
    def ours():
        parts = torch_parts(dropout=0)
        return {name: parts[name] for name in ("model", "optimizer", "scheduler")}

    def our_step(run, rows):
        (loss := run["model"](torch.tensor(X[rows])).square().mean()).backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
        run["scheduler"].step()
        return loss

    def their_step(run, rows):
        objective = jax.value_and_grad(lambda weights: (net.apply(weights, X[rows]) ** 2).mean())
        loss, gradients = objective(run["model"])
        updates, run["optimizer"] = ADAM.update(gradients, run["optimizer"])
        run["model"] = optax.apply_updates(run["model"], updates)
        return loss

    net = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(3)])
    weights = net.init(jax.random.key(0), X)
    link = du.port.match(ours()["model"], net, X[:2], variables=weights)
    train(tmp_path / "straight", ours(), 8, our_step)
    train(tmp_path / "moved", ours(), 3, our_step)
    theirs = {"model": weights, "optimizer": ADAM.init(weights)}
    train(tmp_path / "moved", theirs, 5, their_step, link=link)
    train(tmp_path / "moved", ours(), 8, our_step, link=link)
    moved, straight = (jax.tree.leaves(final(tmp_path / x)) for x in ("moved", "straight"))
    for x, y in zip(moved, straight, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


def test_trees_and_generators_come_back(eager, tmp_path):
    def parts():
        return {
            "state": du.ema.EMA().init(eager.array([0.0])),
            "notes": {"best": 0.0, "history": [], "rates": [1.0]},
            "python": random.Random(0),
            "legacy": np.random.RandomState(0),
            "flax": nnx.Rngs(0),
            "numpy": np.random.default_rng(0),
            "torch": torch.Generator().manual_seed(0),
        }

    def draw(run):
        sources = random, run["numpy"], run["python"], run["legacy"]
        arrays = torch.rand(1, generator=run["torch"]), jax.random.uniform(run["flax"]())
        return [x.random() for x in sources] + [x.item() for x in arrays]

    with Run(tmp_path, parts()) as run:
        for _ in run.steps(range(2)):
            run["state"] = run["state"]._replace(average=run["state"].average + 1)
            run["notes"]["history"] += draw(run)
            run["notes"]["rates"].append(0.5)
    expected, history = draw(run), run["notes"]["history"]
    with Run(tmp_path, fresh := parts()) as run:
        assert [draw(run) for _ in run.steps(range(run.step, 3))] == [expected]
    eager.check(run["state"].average, [2.0])
    assert fresh["notes"] == {"best": 0.0, "history": history, "rates": [1.0, 0.5, 0.5]}


def test_a_bare_parameter_stays_the_one_that_its_optimiser_moves(tmp_path):
    for total in (1, 3):
        optimizer = torch.optim.SGD([scale := nn.Parameter(torch.zeros(()))], 1)
        with Run(tmp_path, {"scale": scale, "optimizer": optimizer}) as run:
            for _ in run.steps(range(run.step, total)):
                scale.grad = torch.ones(())
                optimizer.step()
    assert run["scale"] is scale
    assert scale.item() == -3


def test_a_loop_over_epochs_of_a_plain_loader_resumes_between_them(tmp_path):
    def order(folder, epochs):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(range(6), 2, shuffle=True)
        with Run(tmp_path / folder, {"seen": []}) as run:
            for _ in range(run.step // 3, epochs):
                for batch in run.steps(loader):
                    run["seen"].append(batch.tolist())
        return run["seen"]

    order("resumed", 1)
    assert order("resumed", 3) == order("straight", 3)


@pytest.mark.parametrize("stop", ["signal", "exception", "end"])
@pytest.mark.parametrize("work", ["scheduler", "best", "both"])
def test_what_follows_each_epoch_s_loop_is_not_skipped(tmp_path, work, stop):
    def script(folder, stop=None):
        parts = torch_parts()
        best = None if work == "scheduler" else ("score", "min")
        with Run(tmp_path / folder, parts, best=best, save_every=2) as run:
            for epoch in range(run.step // 2, 1 if stop == "end" else 3):
                for rows in run.steps([[0, 1], [2, 3]]):
                    parts["model"](torch.tensor(X[rows])).sum().backward()
                    parts["optimizer"].step()
                    if work == "best":
                        parts["scheduler"].step()
                    if stop == "signal" and run.step == 1:
                        signal.raise_signal(signal.SIGUSR1)
                    parts["optimizer"].zero_grad()
                if stop == "exception":
                    raise SystemExit
                run.log(score=epoch + torch.rand(()))
                if best:
                    run.save({"score": epoch})
                if work != "best":
                    parts["scheduler"].step()
        assert not best or run.checkpoints.best().name == "step_00000002.safetensors"
        return final(tmp_path / folder)

    with contextlib.suppress(SystemExit):
        script("resumed", stop)
    assert saved_steps(tmp_path / "resumed") == ([] if stop == "exception" else [2])
    assert_identical(script("resumed"), script("straight"))


@pytest.mark.parametrize(
    "change", [{"n": 12}, {"global_batch_size": 2}, {"global_batch_size": 16}, {"seed": 1}]
)
def test_batches_in_another_order_are_refused_unless_their_loop_had_ended(tmp_path, change):
    def script(*phases, stop=None):
        with Run(tmp_path, {}) as run:
            for phase in phases:
                options = {"n": 16, "global_batch_size": 4, "epochs": 2} | phase
                for _ in run.steps(du.distributed.train_batches(**options, start=run.step)):
                    if run.step == stop:
                        return run.step
        return run.step

    assert script({}, stop=3) == 3
    with pytest.raises(ValueError, match=f"stopped with {next(iter(change))}="):
        script(change)
    assert script({}) == 8
    later = change | {"epochs": 12}
    assert script(later, stop=10) == 10
    assert script({}, later, stop=11) == 11


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_an_array_that_a_resume_has_replaced_may_not_be_trained(tmp_path, zeros):
    def script(read):
        with Run(tmp_path, {"w": (given := zeros(1))}) as run:
            for _ in run.steps(range(run.step, run.step + 2)):
                (run["w"] if read else given)[0] += 1
        return run["w"].item()

    assert script(read=False) == 2
    with pytest.raises(RuntimeError, match=r"resumed values are in another. Use run\['w'\]"):
        script(read=False)
    assert script(read=True) == 4


class Picky:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        if self.state == "refuses":
            raise ValueError("not mine")
        self.state = saved["state"]


def renamed(parts):
    parts["net"] = parts.pop("model")


def regrouped(parts):
    parts["optimizer"] = torch.optim.Adam([*parts["model"].parameters()][::-1])


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"width": 9}, None, r"parts\['model'\]\['0.weight'\] is .* \(9, 4\), but .* \(8, 4\)"),
        ({}, lambda x: x["model"].append(nn.LayerNorm(3)), r"parts\['model'\]\['4.weight'\]"),
        ({"rule": torch.optim.SGD}, None, r"parts\['optimizer'\] .* it is SGD, and was Adam"),
        ({}, regrouped, "it moves 3.bias in group 0 where it moved 0.weight"),
        ({}, renamed, r"parts\['model'\] was not given"),
        ({}, lambda x: x.update(more=0), r"parts\['more'\] is missing from"),
        ({}, lambda x: x.update(evidence=du.curriculum.LabelAudit(9).init()), "'evidence'"),
        ({}, lambda x: x.update(ema=du.torch.ModelEMA(nn.Linear(1, 1))), r"parts\['ema'\]"),
        ({}, lambda x: x.update(own=Picky("refuses")), r"parts\['own'\] .* not mine"),
        (
            {},
            lambda x: x.update(scheduler=torch.optim.lr_scheduler.StepLR(x["optimizer"], 1)),
            r"parts\['scheduler'\] .* lacks its '(gamma|step_size)'",
        ),
    ],
)
def test_a_part_that_does_not_fit_is_named_and_nothing_changes(tmp_path, options, change, message):
    def snapshot():
        states = {k: x.state_dict() for k, x in parts.items() if hasattr(x, "state_dict")}
        return repr(states), {x.name: x.read_bytes() for x in tmp_path.glob("[!.]*")}

    train(tmp_path, torch_parts() | {"own": Picky("trained")}, 2, config={"lr": 1})
    parts = torch_parts(**options) | {"own": Picky("fresh")}
    if change:
        change(parts)
    before = snapshot()
    with pytest.raises(ValueError, match=message), Run(tmp_path, parts, config={"lr": 2}):
        pass
    assert snapshot() == before


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([1], {}, "parts must map names"),
        ({"x": {"f": print}}, {}, r"parts\['x'\]\['f'\] is a builtin"),
        ({"x": [nn.Linear(1, 1)]}, {}, "make it a part of its own"),
        ({"x": torch.optim.SGD(nn.Linear(1, 1).parameters())}, {}, "weights that no part holds"),
        ({}, {"save_every": 0}, "save_every must be at least 1"),
        ({}, {"save_every": 0.5}, "save_every must be an integer"),
        ({}, {"link": "link.json"}, "link must be"),
    ],
)
def test_what_could_not_be_saved_is_refused_before_the_first_step(
    tmp_path, parts, options, message
):
    with pytest.raises((TypeError, ValueError), match=message), Run(tmp_path, parts, **options):
        pass
    assert list(tmp_path.iterdir()) == []


def test_misuse_is_named(tmp_path):
    run = Run(tmp_path, {"model": nn.Linear(1, 1)})
    for call in (lambda: run.step, lambda: run["model"], run.log, run.save, lambda: run.steps([])):
        with pytest.raises(RuntimeError, match="inside its block"):
            call()
    with run:
        with pytest.raises(TypeError, match="changes in place"):
            run["model"] = nn.Linear(1, 1)
        with pytest.raises(KeyError, match="no part is named 'modle'"):
            run["modle"] = 0
        with pytest.raises(RuntimeError, match="in use by another Run"), Run(tmp_path, {}):
            pass
        with pytest.raises(RuntimeError, match="in use"):
            du.run.prepare_directory(tmp_path, overwrite=True)
        for _ in run.steps([0]):
            with pytest.raises(RuntimeError, match="inside a step"):
                run.steps([0])
    du.checkpoint.Manager(tmp_path).save(9, {"model": {}})
    with pytest.raises(ValueError, match="not saved by a Run"), Run(tmp_path, {}):
        pass


@pytest.mark.parametrize(
    "batches", [lambda: range(5), lambda: list("abcde"), lambda: du.distributed.train_batches(5, 1)]
)
def test_batches_that_begin_anew_are_refused(tmp_path, batches):
    with Run(tmp_path, {}) as run:
        list(run.steps(batches(), total=2))
    with Run(tmp_path, {}) as run, pytest.raises(ValueError, match="batches begin anew"):
        run.steps(batches())


@pytest.mark.parametrize(
    "batches", [lambda: iter("abcde"), lambda: list("ab"), lambda: range(1, 9)]
)
def test_batches_that_cannot_know_the_step_are_refused_until_the_run_is_over(tmp_path, batches):
    for _ in range(2):
        with Run(tmp_path, {}) as run:
            list(run.steps(batches(), total=2))
    with Run(tmp_path, {}) as run:
        with pytest.raises(ValueError, match="batches begin anew"):
            run.steps(batches())
        assert list(run.steps(itertools.islice("abcde", run.step, None))) == list("cde")


def test_a_loader_that_is_a_part_keeps_its_own_place(tmp_path):
    class Loader(Picky):
        def __len__(self):
            return 4

        def __iter__(self):
            while self.state < 4:
                self.state += 1
                yield self.state

    for total, expected in ((1, [1]), (None, [2, 3, 4])):
        with Run(tmp_path, {"loader": (loader := Loader(0))}) as run:
            assert list(run.steps(loader, total=total)) == expected


def test_a_tree_that_the_loop_never_assigns_is_refused(tmp_path):
    def script(update):
        with Run(tmp_path, {"state": {"w": jax.numpy.zeros(1), "n": 0}}) as run:
            for _ in run.steps(range(run.step, run.step + 2)):
                update(run["state"])

    with pytest.raises(RuntimeError, match=r"assign each new tree, as run\['state'\]"):
        script(lambda state: state["w"] + 1)
    assert saved_steps(tmp_path) == []
    script(lambda state: state.update(w=state["w"] + 1))
    script(lambda state: state.update(n=1))
    assert saved_steps(tmp_path) == [2, 4]


def test_metrics_are_never_saved_with_weights_that_moved_since(tmp_path):
    def step(run, rows):
        run.save({"loss": 1.0})
        return torch_step(run, rows)

    with pytest.raises(RuntimeError, match="other weights would be saved than were scored"):
        train(tmp_path, torch_parts(), 2, step)
    assert saved_steps(tmp_path) == []


def test_an_optimiser_that_steps_less_often_than_another_keeps_its_gradients(tmp_path):
    for total in (1, 3):
        weights = {name: nn.Parameter(torch.zeros(())) for name in ("often", "seldom")}
        optimizers = {name: torch.optim.SGD([x], 1) for name, x in weights.items()}
        with Run(tmp_path, {"weights": weights, **optimizers}) as run:
            for number in run.steps(range(run.step, total)):
                sum(weights.values()).backward()
                for name in list(optimizers)[: 1 + (number == 2)]:
                    optimizers[name].step()
                    optimizers[name].zero_grad()
    assert [x.item() for x in weights.values()] == [-3, -3]


def test_a_stored_run_goes_on(tmp_path):
    """The sample is `train(folder, stored_parts(), 4, accumulating, config={"lr": 0.05})`."""
    shutil.unpack_archive(ROOT / "tests/data/run-1.zip", tmp_path / "stored")
    for name in ("stored", "straight"):
        run = train(tmp_path / name, stored_parts(), 6, accumulating, config={"lr": 0.05})
        assert run.meters["loss"].count == 6
    stored, straight = (jax.tree.leaves(final(tmp_path / x)) for x in ("stored", "straight"))
    for x, y in zip(stored, straight, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-7)
    assert "Resumed from step_00000004" in (tmp_path / "stored/log.txt").read_text()


def stored_parts():
    model = nn.Linear(4, 1)
    model.load_state_dict({"weight": torch.tensor(X[:1]), "bias": torch.zeros(1)})
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    return {"model": model, "optimizer": optimizer, "seen": {"rows": 0}}


def accumulating(run, rows):
    (loss := run["model"](torch.tensor(X[rows])).square().mean()).backward()
    run["seen"]["rows"] += len(rows)
    if run.step % 3 == 2:
        run["optimizer"].step()
        run["optimizer"].zero_grad()
    return loss


def test_which_steps_are_saved(tmp_path):
    with Run(tmp_path, {"n": 0}, save_every=4, keep=2, keep_every=10, best=("loss", "min")) as run:
        for number in run.steps(range(1, 26)):
            if number in (3, 7):
                run.save({"loss": number})
            run["n"] = number
        run.save({})
    assert saved_steps(tmp_path) == [3, 10, 20, 24, 25]
    assert du.checkpoint.load(run.checkpoints.best())["n"] == 3


def test_the_clock_saves_too_but_not_between_two_updates(tmp_path):
    def step(run, rows):
        if run.step == 3:
            run.save()
        return torch_step(run, rows, accumulation=3)

    train(tmp_path, torch_parts(), 10, step, save_every=timedelta(0), keep=None)
    assert saved_steps(tmp_path) == [3, 4, 6, 9, 10]


@pytest.mark.parametrize("work", ["none", "log", "torch", pytest.param("flax", marks=NEW_FLAX)])
def test_a_step_that_break_leaves_counts_if_it_did_something(tmp_path, work):
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    parts = torch_parts() | {"flax": nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param)}
    with Run(tmp_path, parts) as run:
        for number in run.steps(itertools.count()):
            if work == "log":
                run.log(number=number)
            elif work == "torch":
                run["optimizer"].step()
            elif work == "flax":
                run["flax"].update(model, nnx.state(model))
            if number == 2:
                break
    assert saved_steps(tmp_path) == [run.step] == [2 if work == "none" else 3]


def test_an_exception_saves_nothing_and_its_steps_are_logged_anew(tmp_path):
    def attempt(value):
        with Run(tmp_path, {}, save_every=4, report_every=2) as run:
            run.log(start=1)
            for number in run.steps(range(run.step, 8)):
                run.log(loss=value)
                assert value == 2 or number < 6
            run.log(score=float("nan"))

    with pytest.raises(AssertionError):
        attempt(1)
    assert saved_steps(tmp_path) == [4]
    attempt(2)
    attempt(2)
    lines = map(json.loads, (tmp_path / "scalars.jsonl").read_text().splitlines()[1:])
    counts = collections.Counter((row["step"], name) for row in lines for name in row["values"])
    assert set(counts.values()) == {1}
    curves = read_scalars(tmp_path)
    assert curves["loss"][1].tolist() == [1] * 4 + [2] * 4
    assert_identical(curves["score"], (np.array([8]), np.array([np.nan])))
    shown = [(x.step, x.value) for x in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")]
    assert shown == [(1, 1), (2, 1), (4, 1), (5, 2), (6, 2), (8, 2)]


@pytest.mark.parametrize("moment", [1, 2, "after"])
def test_no_signal_is_lost_and_the_code_after_it_does_not_run(tmp_path, moment):
    def script():
        with Run(tmp_path, {}) as run:
            for number in run.steps([1, 2]):
                if number == moment:
                    signal.raise_signal(signal.SIGUSR1)
            assert moment == "after"
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        script()
    assert saved_steps(tmp_path) == [1 if moment == 1 else 2]


def test_a_config_that_differs_is_shown_key_by_key(tmp_path):
    for config in (
        {"lr": 0.1, "net": {"depth": 2, "old": "100%s"}},
        {"lr": 0.1, "net": {"depth": 3}},
    ):
        with Run(tmp_path, {}, config=config):
            pass
    assert [line[22:] for line in (tmp_path / "log.txt").read_text().splitlines()] == [
        "config['net']['depth'] was 2, and is now 3",
        """config['net']['old'] was "100%s", and is now absent""",
    ]
    assert du.run.load_config(tmp_path) == config


def test_a_step_that_does_not_save_never_waits_for_a_value(tmp_path, monkeypatch):
    class Late:
        def ready(self):
            return False

        def result(self):
            waits.append(run.step)
            return 1.0

    waits = []
    monkeypatch.setitem(du.monitor._scalars.readers, Late, lambda late: late)
    with Run(tmp_path, {}, save_every=7, report_every=2) as run:
        for _ in run.steps(range(10)):
            run.log(loss=Late())
    assert waits == [7] * 7 + [10] * 3


@pytest.mark.parametrize(("seconds", "gap"), [(0.001, 32), (1, 1)])
def test_processes_vote_seldom_and_never_wait_for_the_vote_just_cast(monkeypatch, seconds, gap):
    class Pair:
        def size(self):
            return 2

        def start_max(self, values):
            cast_at = step
            return lambda: ages.append(step - cast_at) or values

    step, ages, heard = 0, [], []
    monkeypatch.setattr(_votes, "running", Pair)
    monkeypatch.setattr(_votes.time, "monotonic", lambda: step * seconds)
    votes = _votes.Votes()
    for step in range(1, 400):
        heard += [step] * bool(votes.poll(15 * (step >= 300), False)[0])
    assert min(ages) == 1
    assert ages[-1] == gap
    assert 300 < heard[0] <= 300 + 2 * gap


@pytest.mark.gpu
def test_on_cuda_no_step_waits_and_a_resume_is_exact(tmp_path):
    x = torch.tensor(X, device="cuda")
    for folder, total in (("straight", 120), ("resumed", 7), ("resumed", 120)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout()).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        with Run(tmp_path / folder, {"model": model, "optimizer": optimizer}) as run:
            try:
                for number in run.steps(range(run.step, total)):
                    optimizer.zero_grad()
                    (loss := model(x).square().mean()).backward()
                    optimizer.step()
                    run.log(loss=loss)
                    torch.cuda.set_sync_debug_mode("error" if number < total - 1 else "default")
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert_identical(final(tmp_path / "resumed"), final(tmp_path / "straight"))
