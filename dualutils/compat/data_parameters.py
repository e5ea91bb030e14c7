"""The `utils.py` of Data Parameters, with its `SparseSGD`.

`args` has `learn_class_parameters`, `learn_inst_parameters` and `skip_clamp_data_param`, and
`init_`, `lr_` and `wd_` settings for `class_param` and `inst_param`. The tables hold logarithms.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dualutils as du
from dualutils._core.files import StrPath, as_path
from dualutils._core.types import Array
from dualutils.compat import _torch
from dualutils.compat._meters import AverageMeter
from dualutils.curriculum._formulas import penalty, total_temperature
from dualutils.monitor import TensorBoard

__all__ = [
    "AverageMeter",
    "SparseSGD",
    "apply_weight_decay_data_parameters",
    "clamp_data_parameters",
    "compute_topk_accuracy",
    "generate_log_dir",
    "generate_save_dir",
    "get_class_inst_data_params_n_optimizer",
    "get_data_param_for_minibatch",
    "log_intermediate_iteration_stats",
    "log_stats",
    "log_value",
    "save_artifacts",
    "save_config",
    "set_seed",
]

if TYPE_CHECKING:
    from dualutils.compat._sparse_sgd import SparseSGD
else:

    def __getattr__(name: str) -> object:
        if name != "SparseSGD":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _sparse_sgd()


_board: TensorBoard | None = None


def _sparse_sgd() -> "type[SparseSGD]":
    _torch.import_torch()
    from dualutils.compat._sparse_sgd import SparseSGD

    return SparseSGD


def compute_topk_accuracy(
    prediction: Array, target: Array, topk: Sequence[int] = (1,)
) -> list[Array]:
    """A percentage of shape `(1,)` for each k.

    >>> compute_topk_accuracy([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2]], [2, 0], topk=(1, 2))
    [array([50.], dtype=float32), array([100.], dtype=float32)]
    """
    percentages = 100 * du.metrics.topk_accuracy(prediction, target, tuple(topk))
    return [percentages[i : i + 1] for i in range(len(topk))]


def save_artifacts(
    args: Any, epoch: int, model: Any, class_parameters: Array, inst_parameters: Array
) -> None:
    """Write the model and both tables to `epoch_{epoch}.pth.tar` in `args.save_dir`, atomically."""
    artifacts = {
        "epoch": epoch + 1,
        "arch": args.arch,
        "state_dict": model.state_dict(),
        "class_parameters": du.to_numpy(class_parameters),
        "inst_parameters": du.to_numpy(inst_parameters),
    }
    _torch.save(artifacts, as_path("args.save_dir", args.save_dir) / f"epoch_{epoch}.pth.tar")


def save_config(save_dir: StrPath, cfg: Any) -> None:
    """Write `config.json`, unless there is one."""
    if (file := as_path("save_dir", save_dir) / "config.json").exists():
        raise FileExistsError(f"{file} exists, and will not be overwritten")
    du.run.save_config(save_dir, cfg)


def generate_save_dir(args: Any) -> None:
    """Make `args.save_dir`. One that exists is emptied with `args.restart`, or else an error."""
    _make_folder("args.save_dir", args.save_dir, args.restart)


def generate_log_dir(args: Any) -> None:
    """Make `args.log_dir` as `generate_save_dir` would, and send `log_value` there."""
    global _board
    board = TensorBoard(args.log_dir)  # First, so that nothing is erased if its extra is missing.
    if _board is not None:
        _board.close()
    _make_folder("args.log_dir", args.log_dir, args.restart)
    _board = board
    # The script may log through this package itself, and expects it to be set up here.
    if (script_logger := sys.modules.get("tensorboard_logger")) is not None:
        try:
            script_logger.configure(args.log_dir)
        except ValueError:  # It is still set up for an earlier run.
            script_logger.unconfigure()
            script_logger.configure(args.log_dir)


def _make_folder(name: str, path: StrPath, restart: bool) -> None:
    exists = as_path(name, path).exists()
    if exists and not restart:
        raise FileExistsError(f"{name}, {path}, exists. Set args.restart to erase it")
    du.run.prepare_directory(path, overwrite=exists)


def set_seed(args: Any) -> None:
    """Seed Python, NumPy and torch with `args.seed`, and make cuDNN deterministic."""
    _torch.seed(args.seed)


def get_class_inst_data_params_n_optimizer(
    args: Any, nr_classes: int, nr_instances: int, device: Any
) -> tuple[Array, Array, "SparseSGD", "SparseSGD"]:
    """The class table, the instance table, and an optimiser for each."""
    settings = du.curriculum.DataParameters(
        num_classes=nr_classes,
        num_instances=nr_instances,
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
    """The `(B, 1)` temperatures, differentiable in the batch's rows; 1.0 if none is learned."""
    rows = _learned(args, class_param_minibatch, inst_param_minibatch).values()
    return total_temperature([_exp(logs).reshape(-1, 1) for logs in rows]) if rows else 1.0


def apply_weight_decay_data_parameters(
    args: Any, loss: Array, class_parameter_minibatch: Array, inst_parameter_minibatch: Array
) -> Array:
    """The loss, plus the weight decay on the batch's rows of each learned table."""
    for kind, logs in _learned(args, class_parameter_minibatch, inst_parameter_minibatch).items():
        if (decay := getattr(args, f"wd_{kind}_param")) > 0:
            loss = loss + penalty(logs, decay).sum()
    return loss


def clamp_data_parameters(
    args: Any, class_parameters: Array, config: Mapping[str, Any], inst_parameters: Array
) -> None:
    """Clamp the learned torch tables in place, to the `min` and `max` logarithms in `config`."""
    if not args.skip_clamp_data_param:
        for kind, table in _learned(args, class_parameters, inst_parameters).items():
            bounds = config["clamp_cls_sigma" if kind == "class" else "clamp_inst_sigma"]
            table.data.clamp_(bounds["min"], bounds["max"])


def _open_board() -> TensorBoard:
    if _board is None:
        raise RuntimeError("there is nowhere to log to; call generate_log_dir(args) first")
    return _board


def log_value(name: str, value: float | Array, step: int) -> None:
    """Record a scalar in the folder of `generate_log_dir`."""
    _open_board().scalar(name, value, step)


def log_stats(data: Array, name: str, step: int) -> None:
    """Record `name/highest`, `/lowest`, `/mean` and `/std`, and a histogram."""
    _open_board().stats(name, data, step)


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
    """Record the epoch, the meters' means, and the statistics of the learned temperatures."""
    log_value("train_iteration_stats/epoch", epoch, global_iter)
    for name, meter in {"loss": losses, "accuracy_top1": top1, "accuracy_top5": top5}.items():
        if meter is not None:
            log_value(f"train_iteration_stats/{name}", meter.avg, global_iter)
    for kind, table in _learned(args, class_parameters, inst_parameters).items():
        log_stats(_exp(table), f"iter_stats_{kind}_parameter", global_iter)
