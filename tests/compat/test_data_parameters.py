import copy
import json
import math
from argparse import Namespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dualutils as du
from dualutils.compat import data_parameters as utils

BOUNDS = (0.45, 1.05)
CLAMP = {"min": math.log(BOUNDS[0]), "max": math.log(BOUNDS[1])}
CONFIG = {"clamp_cls_sigma": CLAMP, "clamp_inst_sigma": CLAMP}


@pytest.fixture
def args(tmp_path):
    return Namespace(
        learn_class_parameters=True,
        learn_inst_parameters=True,
        skip_clamp_data_param=False,
        init_class_param=1.0,
        init_inst_param=0.5,
        lr_class_param=0.3,
        lr_inst_param=0.8,
        wd_class_param=0.01,
        wd_inst_param=0.02,
        save_dir=str(tmp_path / "weights"),
        log_dir=str(tmp_path / "logs"),
        restart=False,
        arch="linear",
        seed=1,
    )


@pytest.mark.parametrize(("by_class", "by_instance"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_a_training_script_learns_what_the_curriculum_does(args, by_class, by_instance, tmp_path):
    args.learn_class_parameters, args.learn_inst_parameters = by_class, by_instance
    utils.generate_log_dir(args)
    utils.generate_save_dir(args)
    utils.save_config(args.save_dir, vars(args) | {"scale": np.float32(0.5)})
    utils.set_seed(args)
    x, y, model = 3 * torch.randn(12, 4), torch.arange(12) % 3, torch.nn.Linear(4, 3)
    classes, instances, *optimizers = utils.get_class_inst_data_params_n_optimizer(
        args, 3, 12, "cpu"
    )
    optimizers.append(torch.optim.SGD(model.parameters(), lr=0.1))
    losses, top1 = utils.AverageMeter("Loss"), utils.AverageMeter("Acc@1")
    curriculum = du.curriculum.DataParameters(
        num_classes=3 if by_class else None,
        num_instances=12 if by_instance else None,
        class_lr=0.3,
        instance_lr=0.8,
        instance_init=0.5,
        class_decay=0.01,
        instance_decay=0.02,
        bounds=BOUNDS,
    )
    state = curriculum.init(like=x)
    for _ in range(8):
        batch = torch.randint(12, (4,))
        logits, rows = model(x[batch]), (classes[y[batch]], instances[batch])
        sigma = utils.get_data_param_for_minibatch(args, *rows)
        loss = torch.nn.functional.cross_entropy(logits / sigma, y[batch])
        loss = utils.apply_weight_decay_data_parameters(args, loss, *rows)
        expected, state = curriculum.step(state, logits.detach(), y[batch], batch)
        torch.testing.assert_close(loss, expected)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        utils.clamp_data_parameters(args, classes, CONFIG, instances)
        losses.update(loss, 4)
        top1.update(utils.compute_topk_accuracy(logits, y[batch])[0][0], 4)
    utils.log_intermediate_iteration_stats(args, classes, 2, 8, instances, losses, top1)
    utils.save_artifacts(args, 2, model, classes, instances)

    assert (classes.requires_grad, instances.requires_grad) == (by_class, by_instance)
    saved = du.checkpoint.load_torch(tmp_path / "weights" / "epoch_2.pth.tar")
    assert (saved["epoch"], saved["arch"]) == (3, "linear")
    assert list(saved["state_dict"]) == ["weight", "bias"]
    assert json.loads((tmp_path / "weights" / "config.json").read_text())["scale"] == 0.5
    logged = {"train_iteration_stats/epoch": 2, "train_iteration_stats/loss": losses.avg}
    logged["train_iteration_stats/accuracy_top1"] = top1.avg
    for kind, table in (("class", state.log_class), ("inst", state.log_instance)):
        assert type(saved[f"{kind}_parameters"]) is np.ndarray
        if table is not None:
            np.testing.assert_allclose(saved[f"{kind}_parameters"], table, rtol=1e-4, atol=1e-5)
            t = table.exp()
            stats = {"highest": t.max(), "lowest": t.min(), "mean": t.mean(), "std": t.std()}
            logged |= {f"iter_stats_{kind}_parameter/{k}": v.item() for k, v in stats.items()}
    utils._board.close()
    events = EventAccumulator(args.log_dir).Reload()
    found = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}
    assert found == pytest.approx(logged, rel=1e-4, abs=1e-5)
    assert len(events.Tags()["histograms"]) == by_class + by_instance


def test_array_functions(eager, args):
    logits = eager.array(np.tile([3.0, 2.0, 1.0], (8, 1)))
    top1, top5 = utils.compute_topk_accuracy(logits, eager.array([0, 0] + [2] * 6), topk=(1, 5))
    eager.check(top1, [25.0])
    eager.check(top5, [100.0])
    rows = eager.array([0.0, 1.0]), eager.array([2.0, 0.0])
    sigma = utils.get_data_param_for_minibatch(args, *rows)
    eager.check(sigma, [[1 + math.e**2], [math.e + 1]])
    eager.check(utils.apply_weight_decay_data_parameters(args, 1.0, *rows), 1.045)


def test_clamping_leaves_alone_what_it_is_told_to(args):
    classes, instances = torch.full((1,), 9.0), torch.full((1,), -9.0)
    args.skip_clamp_data_param = True
    utils.clamp_data_parameters(args, classes, CONFIG, instances)
    assert (classes.item(), instances.item()) == (9, -9)
    args.skip_clamp_data_param = args.learn_class_parameters = False
    utils.clamp_data_parameters(args, classes, {"clamp_inst_sigma": CLAMP}, instances)
    assert (classes.item(), instances.item()) == (9, pytest.approx(CLAMP["min"]))


@pytest.mark.parametrize(
    "settings", [{}, {"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.9, "nesterov": True}]
)
@pytest.mark.parametrize("skip", [False, True])
def test_sparse_sgd_is_sgd_on_each_entrys_own_steps(settings, skip):
    gradients = torch.tensor([[1.0, 2.0], [0.0, 1.0], [0.0, 0.0], [3.0, -1.0]])
    table = torch.zeros(2, requires_grad=True)
    optimizer = utils.SparseSGD([table], lr=0.1, skip_update_zero_grad=skip, **settings)
    for gradient in gradients:
        table.grad = gradient.clone()
        assert optimizer.step(lambda: 7) == 7
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for entry, steps in zip(table, gradients.T, strict=True):
        alone = torch.zeros((), requires_grad=True)
        plain = torch.optim.SGD([alone], lr=0.1, **settings)
        for gradient in steps[steps != 0] if skip else steps:
            alone.grad = gradient.clone()
            plain.step()
        assert entry.item() == alone.item()


def test_sparse_sgd_refuses_bad_settings():
    table = torch.zeros(2)
    with pytest.raises(ValueError, match="weight_decay must be 0"):
        utils.SparseSGD([{"params": [table], "weight_decay": 0.1}])
    with pytest.raises(ValueError, match="nesterov"):
        utils.SparseSGD([table], nesterov=True)
    with pytest.raises(ValueError, match="lr"):
        utils.SparseSGD([table], lr=-1)


@pytest.mark.parametrize("name", ["save_dir", "log_dir"])
def test_an_existing_folder_is_erased_only_on_restart(args, name, tmp_path):
    generate, folder = getattr(utils, f"generate_{name}"), tmp_path / "run"
    vars(args)[name] = folder
    generate(args)
    utils.save_config(folder, {"lr": 1})
    with pytest.raises(FileExistsError, match="overwritten"):
        utils.save_config(folder, {"lr": 2})
    with pytest.raises(FileExistsError, match="restart"):
        generate(args)
    assert du.run.load_config(folder) == {"lr": 1}
    args.restart = True
    generate(args)
    assert list(folder.iterdir()) == []


def test_restart_says_what_it_deletes(args, capsys):
    utils.generate_save_dir(args)
    utils.generate_log_dir(args)
    assert capsys.readouterr().out == ""
    args.restart = True
    utils.generate_save_dir(args)
    utils.generate_log_dir(args)
    lines = capsys.readouterr().out.splitlines()
    for line, folder in zip(lines, (args.save_dir, args.log_dir), strict=True):
        assert line.startswith("Deleting")
        assert folder in line


@pytest.mark.parametrize(("skip", "expected"), [(True, [-2.5, -1]), (False, [-2.5, -1.5])])
def test_sparse_sgd_goes_on_from_the_state_of_plain_sgd(skip, expected):
    table = torch.zeros(2, requires_grad=True)
    plain = torch.optim.SGD([table], lr=1, momentum=0.5)
    table.grad = torch.ones(2)
    plain.step()
    optimizer, saved = utils.SparseSGD([table], skip_update_zero_grad=skip), plain.state_dict()
    optimizer.load_state_dict(saved)
    table.grad = torch.tensor([1.0, 0.0])
    optimizer.step()
    assert table.tolist() == expected
    assert "skip_update_zero_grad" not in saved["param_groups"][0]
    with pytest.raises(ValueError, match="weight_decay must be 0"):
        optimizer.load_state_dict(torch.optim.SGD([table], weight_decay=0.1).state_dict())


def test_logging_needs_one_folder(args):
    with pytest.raises(RuntimeError, match="generate_log_dir"):
        utils.log_value("x", 1.0, 0)
    utils.configure(args.log_dir, flush_secs=10)
    with pytest.raises(ValueError, match="already configured"):
        utils.configure(args.save_dir)
    with pytest.raises(ValueError, match=r"one more edge than counts, got lengths \[2, 2\]"):
        utils.log_histogram("x", ([0, 1], [3, 4]))
