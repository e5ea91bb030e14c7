"""The `utils.py` of Data Parameters, with its `SparseSGD`.

`args` has `learn_class_parameters`, `learn_inst_parameters` and `skip_clamp_data_param`, and
`init_`, `lr_` and `wd_` settings for `class_param` and `inst_param`. The tables hold logarithms.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dualutils as du
from dualutils._core.files import StrPath, as_path
from dualutils._core.types import Array
from dualutils.compat import _imports, _script_logger, _torch
from dualutils.compat._labels import as_class_ids
from dualutils.compat._meters import AverageMeter
from dualutils.compat._script_logger import ScriptLogger
from dualutils.curriculum._temperatures import penalty, total_temperature

__all__ = [
    "AverageMeter",
    "SparseSGD",
    "apply_weight_decay_data_parameters",
    "clamp_data_parameters",
    "compute_topk_accuracy",
    "configure",
    "generate_log_dir",
    "generate_save_dir",
    "get_class_inst_data_params_n_optimizer",
    "get_data_param_for_minibatch",
    "log_histogram",
    "log_intermediate_iteration_stats",
    "log_stats",
    "log_value",
    "save_artifacts",
    "save_config",
    "set_seed",
]
__all__ += _imports.names()

if TYPE_CHECKING:
    from dualutils.compat._sparse_sgd import SparseSGD
else:

    def __getattr__(name: str) -> object:
        return _sparse_sgd() if name == "SparseSGD" else _imports.find(__name__, name)


_board: ScriptLogger | None = None


def _sparse_sgd() -> "type[SparseSGD]":
    _torch.import_torch()
    from dualutils.compat._sparse_sgd import SparseSGD

    return SparseSGD


def compute_topk_accuracy(
    prediction: Array, target: Array, topk: Sequence[int] = (1,)
) -> list[Array]:
    """A percentage of shape `(1,)` for each k.

    Args:
        prediction: `(N, C)` logits.
        target: `(N,)` or `(N, 1)` classes, as integers, floats or booleans.
        topk: The values of k.

    >>> compute_topk_accuracy([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 0], topk=(1, 2))
    [array([50.], dtype=float32), array([100.], dtype=float32)]
    """
    target = as_class_ids("target", target)
    percentages = 100 * du.metrics.topk_accuracy(prediction, target, tuple(topk))
    return [percentages[i : i + 1] for i in range(len(topk))]


def save_artifacts(
    args: Any, epoch: int, model: Any, class_parameters: Array, inst_parameters: Array
) -> None:
    """Write the model and both tables to `epoch_{epoch}.pth.tar`, atomically.

    Args:
        args: Has `save_dir`, the folder, and `arch`, the model's name.
        epoch: The epoch that has ended. The file holds the next.
        model: A torch module.
        class_parameters: The `(classes,)` table.
        inst_parameters: The `(instances,)` table.
    """
    artifacts = {
        "epoch": epoch + 1,
        "arch": args.arch,
        "state_dict": model.state_dict(),
        "class_parameters": du.to_numpy(class_parameters),
        "inst_parameters": du.to_numpy(inst_parameters),
    }
    _torch.save(artifacts, as_path("args.save_dir", args.save_dir) / f"epoch_{epoch}.pth.tar")


def save_config(save_dir: StrPath, cfg: Any) -> None:
    """Write the dict `cfg` to `config.json` in the folder `save_dir`, unless there is one."""
    if (file := as_path("save_dir", save_dir) / "config.json").exists():
        raise FileExistsError(f"{file} exists, and will not be overwritten")
    du.run.save_config(save_dir, cfg)


def generate_save_dir(args: Any) -> None:
    """Make `args.save_dir`. One that exists is emptied with `args.restart`, or else an error."""
    _make_folder("args.save_dir", args.save_dir, args.restart)


def generate_log_dir(args: Any) -> None:
    """Make `args.log_dir` as `generate_save_dir` would, and log there from now on.

    If the script has imported `tensorboard_logger`, what it logs through that joins the same file.
    """
    board = ScriptLogger(args.log_dir)  # First, so that nothing is erased if its extra is missing.
    if _board is not None:
        _board.close()
    _make_folder("args.log_dir", args.log_dir, args.restart)
    _log_to(board)


def configure(logdir: StrPath, flush_secs: float = 2) -> None:
    """Say where to log, as `tensorboard_logger.configure` does.

    Args:
        logdir: The folder. It is made if need be, and nothing in it is erased.
        flush_secs: Not needed, since each event is written at once.

    Raises:
        ValueError: If there is a place to log to already.
    """
    if _board is not None or _script_logger.of_the_script() is not None:
        raise ValueError("the logger is already configured; generate_log_dir(args) moves it")
    board = ScriptLogger(logdir)
    as_path("logdir", logdir).mkdir(parents=True, exist_ok=True)
    _log_to(board)


def _log_to(board: ScriptLogger) -> None:
    global _board
    _board = board
    _script_logger.share(board)


def _make_folder(name: str, path: StrPath, restart: bool) -> None:
    exists = as_path(name, path).exists()
    if exists and not restart:
        raise FileExistsError(f"{name}, {path}, exists. Set args.restart to erase it")
    du.run.prepare_directory(path, overwrite=exists)
    if exists:
        print(f"Deleting everything in {path}, as args.restart is set")


def set_seed(args: Any) -> None:
    """Seed Python, NumPy and torch with `args.seed`, and make cuDNN deterministic."""
    _torch.seed(args.seed)


def get_class_inst_data_params_n_optimizer(
    args: Any, nr_classes: int, nr_instances: int, device: Any
) -> tuple[Array, Array, "SparseSGD", "SparseSGD"]:
    """Make the tables of log temperatures, and their optimisers.

    Args:
        args: Says which tables are learned, their first temperatures and their learning rates.
        nr_classes: How many classes there are.
        nr_instances: How many training samples there are.
        device: The torch device of the tables.

    Returns:
        The `(nr_classes,)` table, the `(nr_instances,)` table, and an optimiser for each.
    """
    settings = du.curriculum.DataParameters(
        num_classes=nr_classes,
        num_instances=nr_instances,
        instance_lr=0.0,  # Only `init` is used.
        class_init=args.init_class_param,
        instance_init=args.init_inst_param,
        bounds=None,
    )
    state = settings.init(like=_torch.import_torch().empty(0, device=device))
    by_class = state.log_class.requires_grad_(bool(args.learn_class_parameters))
    by_instance = state.log_instance.requires_grad_(bool(args.learn_inst_parameters))
    class_optimizer, instance_optimizer = (
        _sparse_sgd()([table], lr, settings.momentum, skip_update_zero_grad=True)
        for table, lr in ((by_class, args.lr_class_param), (by_instance, args.lr_inst_param))
    )
    return by_class, by_instance, class_optimizer, instance_optimizer


def _learned(args: Any, by_class: Array, by_instance: Array) -> dict[str, Array]:
    """Those that are being learned, by the word that their settings have in `args`."""
    both = {"class": by_class, "inst": by_instance}
    return {kind: x for kind, x in both.items() if getattr(args, f"learn_{kind}_parameters")}


def _exp(logs: Array) -> Array:
    return du.namespace(logs).exp(logs)


def get_data_param_for_minibatch(
    args: Any, class_param_minibatch: Array, inst_param_minibatch: Array
) -> Array:
    """The `(B, 1)` temperatures, differentiable in the batch's rows; 1.0 if no table is learned.

    Args:
        args: Says which tables are learned. Their temperatures are added.
        class_param_minibatch: `(B,)`: the class table at each sample's label.
        inst_param_minibatch: `(B,)`: the instance table at each sample's index.
    """
    rows = _learned(args, class_param_minibatch, inst_param_minibatch).values()
    return total_temperature([_exp(logs).reshape(-1, 1) for logs in rows]) if rows else 1.0


def apply_weight_decay_data_parameters(
    args: Any, loss: Array, class_parameter_minibatch: Array, inst_parameter_minibatch: Array
) -> Array:
    """The loss, plus the weight decay on the batch's rows of each learned table.

    Args:
        args: Says which tables are learned, and their decays.
        loss: A scalar.
        class_parameter_minibatch: `(B,)`: the class table at each sample's label.
        inst_parameter_minibatch: `(B,)`: the instance table at each sample's index.
    """
    for kind, logs in _learned(args, class_parameter_minibatch, inst_parameter_minibatch).items():
        if (decay := getattr(args, f"wd_{kind}_param")) > 0:
            loss = loss + penalty(logs, decay).sum()
    return loss


def clamp_data_parameters(
    args: Any, class_parameters: Array, config: Mapping[str, Any], inst_parameters: Array
) -> None:
    """Clamp the learned torch tables, in place.

    Args:
        args: Says which tables are learned. With its `skip_clamp_data_param`, nothing happens.
        class_parameters: The `(classes,)` table.
        config: Has "clamp_cls_sigma" and "clamp_inst_sigma", each with "min" and "max" logarithms.
        inst_parameters: The `(instances,)` table.
    """
    if not args.skip_clamp_data_param:
        for kind, table in _learned(args, class_parameters, inst_parameters).items():
            bounds = config["clamp_cls_sigma" if kind == "class" else "clamp_inst_sigma"]
            table.data.clamp_(bounds["min"], bounds["max"])


def _logger() -> Any:
    logger = _script_logger.of_the_script() or _board
    if logger is None:
        raise RuntimeError("there is nowhere to log to; call generate_log_dir(args) first")
    return logger


def log_value(name: str, value: float | Array, step: int | None = None) -> None:
    """Record a scalar, as `tensorboard_logger.log_value` does.

    Args:
        name: The curve's name. Characters other than letters, digits and `_./-` become `_`.
        value: A number, or any backend's array of one element.
        step: The position on the x axis. None is 0.
    """
    _logger().log_value(name, value, step)


def log_histogram(name: str, value: Array, step: int | None = None) -> None:
    """Record a histogram, as `tensorboard_logger.log_histogram` does.

    Args:
        name: As for `log_value`.
        value: A list or an array of any shape, or a tuple of `(K + 1,)` edges and `(K,)` counts.
        step: As for `log_value`.
    """
    _logger().log_histogram(name, value, step)


def log_stats(data: Array, name: str, step: int) -> None:
    """Record `name/highest`, `/lowest`, `/mean` and `/std`, and a histogram.

    Args:
        data: Real numbers, of any shape.
        name: As for `log_value`.
        step: As for `log_value`.
    """
    _script_logger.log_stats(_logger(), name, data, step)


def log_intermediate_iteration_stats(
    args: Any,
    class_parameters: Array,
    epoch: int,
    global_iter: int,
    inst_parameters: Array,
    losses: AverageMeter,
    top1: AverageMeter | None = None,
    top5: AverageMeter | None = None,
) -> None:
    """Record the epoch, the meters' means, and the statistics of the learned temperatures.

    Args:
        args: Says which tables are learned.
        class_parameters: The `(classes,)` table.
        epoch: The epoch's number.
        global_iter: The step to record them at.
        inst_parameters: The `(instances,)` table.
        losses: The meter of the loss.
        top1: The meter of the top-1 accuracy, if any.
        top5: The meter of the top-5 accuracy, if any.
    """
    log_value("train_iteration_stats/epoch", epoch, global_iter)
    for name, meter in {"loss": losses, "accuracy_top1": top1, "accuracy_top5": top5}.items():
        if meter is not None:
            log_value(f"train_iteration_stats/{name}", meter.avg, global_iter)
    for kind, table in _learned(args, class_parameters, inst_parameters).items():
        log_stats(_exp(table), f"iter_stats_{kind}_parameter", global_iter)
