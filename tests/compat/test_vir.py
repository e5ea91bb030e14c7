import io
import logging
import os
import pickle
import random
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn

from dualutils.compat import vir as utils
from support.reference import reference_cases


@pytest.fixture
def args(tmp_path):
    folders = {"store_root": str(tmp_path / "runs"), "store_name": "a"}
    return Namespace(**folders, resume="", pretrained="", evaluate=False, lr=0.1, schedule=[1, 2])


@pytest.fixture
def old_run(args, tmp_path):
    utils.prepare_folders(args)
    (file := tmp_path / "runs" / "a" / "result.txt").write_text("a week of work")
    return file


def test_a_training_script(args, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    utils.seed_torch()
    utils.prepare_folders(args)
    frozen, head = nn.Linear(2, 2), nn.Linear(2, 1)
    utils.set_requires_grad([frozen, None])
    optimizer = torch.optim.SGD([{"params": net.parameters()} for net in (frozen, head)], lr=9)
    losses, history, rates = utils.AverageMeter("Loss", ":.3f"), [], []
    progress = utils.ProgressMeter(120, [losses, losses], prefix="Epoch: ")
    x = torch.randn(16, 2)
    for epoch in range(3):
        utils.adjust_learning_rate(optimizer, epoch, args)
        rates += [group["lr"] for group in optimizer.param_groups]
        loss = (head(frozen(x)) - 3).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.update(loss, len(x))
        history.append(loss.item())
        if utils.is_main_process():
            utils.save_checkpoint(args, {"epoch": epoch, "loss": losses.avg}, epoch == 1, "vir_")
    progress.display(7)
    utils.cleanup()

    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert frozen.weight.grad is None
    assert history == sorted(history, reverse=True)
    shown = f"Loss {history[-1]:.3f} ({np.mean(history):.3f})"
    assert caplog.messages == [f"Epoch: [  7/120]\t{shown}\t{shown}"]
    saved = {path.name: torch.load(path)["epoch"] for path in (tmp_path / "runs" / "a").iterdir()}
    assert saved == {"vir_ckpt.pth.tar": 2, "vir_ckpt.best.pth.tar": 1}


def test_average_meter(eager):
    meter = utils.AverageMeter("x")
    assert str(meter) == "x 0.000000 (0.000000)"
    meter.update(eager.array(2.0), 3)
    meter.update(val=6)
    assert (meter.val, meter.avg, meter.sum, meter.count) == (6, 3, 12, 4)
    meter.reset()
    assert (meter.val, meter.avg, meter.sum, meter.count) == (0, 0, 0, 0)


def test_seeding():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002

    torch.backends.cudnn.benchmark = True
    utils.seed_torch(5)
    first = draw()
    utils.seed_torch(5)
    assert draw() == first
    assert os.environ["PYTHONHASHSEED"] == "5"
    assert (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark) == (True, False)
    assert not torch.are_deterministic_algorithms_enabled()
    utils.worker_init_fn(2)
    assert draw()[:2] == (random.Random(7).random(), np.random.RandomState(7).rand())


@pytest.mark.parametrize(("typed", "answer"), [("\n", True), ("what\n No\n", False), ("Y\n", True)])
def test_query_yes_no(typed, answer, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert utils.query_yes_no("Go on?") is answer


@pytest.mark.parametrize("typed", ["\n", "n\n", "", "maybe\n\n"])
def test_anything_but_yes_deletes_nothing(args, old_run, typed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    with pytest.raises(RuntimeError, match="already exists"):
        utils.prepare_folders(args)
    assert old_run.exists()


@pytest.mark.parametrize("name", ["", " ", ".", "..", "a/.."])
def test_a_name_that_is_no_run_deletes_nothing(args, old_run, name, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n"))
    (old_run.parents[1] / " ").mkdir()
    args.store_name = name
    with pytest.raises(RuntimeError, match="store_name"):
        utils.prepare_folders(args)
    assert old_run.exists()


@pytest.mark.parametrize("reason", ["resume", "pretrained", "evaluate", None])
def test_only_a_new_run_deletes_on_yes(args, old_run, reason, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("yes\n"))
    vars(args)[reason] = "ckpt.pth.tar"
    utils.prepare_folders(args)
    assert (old_run.parent.is_dir(), old_run.exists()) == (True, reason is not None)


def test_a_failed_save_keeps_the_last_checkpoint(args, old_run):
    utils.save_checkpoint(args, {"epoch": 1}, False)
    with pytest.raises((AttributeError, pickle.PicklingError)):
        utils.save_checkpoint(args, {"epoch": lambda: 2}, True)
    assert {path.name for path in old_run.parent.iterdir()} == {"result.txt", "ckpt.pth.tar"}
    assert torch.load(old_run.parent / "ckpt.pth.tar") == {"epoch": 1}


def test_calibration_takes_the_old_clip_arguments(eager):
    x, zeros, ones = eager.array([[1.0, 1.0]]), [0.0, 0.0], [1.0, 1.0]
    found = utils.calibrate_mean_var(x, zeros, ones, zeros, [100.0, 0.01], 0.25, clip_max=4)
    eager.check(found, [[2.0, 0.5]])
    found = utils.calibrate_mean_var_bayes(x, [0.0, 1.0], ones, [1.0, 2.0], [100.0, 0.0], 0.1, 9)
    eager.check(found, [[4.0, 8.0]])


@reference_cases("imbalance", "kernel_window")
def test_get_lds_kernel_window(inputs, expected):
    window = utils.get_lds_kernel_window(
        *[inputs[key] for key in ("kind", "size", "sigma", "bins")]
    )
    assert {type(window), *map(type, window)} == {list, float}
    assert window == pytest.approx(expected["window"], rel=1e-4)


def test_the_parent_project_passes_no_bins():
    window = utils.get_lds_kernel_window("gaussian", 5, 2)
    assert window == utils.get_lds_kernel_window("gaussian", 5, 2, 1)
