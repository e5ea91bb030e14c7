"""The link between two models: the public face of conversions, optimisers and files."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from dualutils._core.arrays import read_step
from dualutils._core.files import StrPath, as_path
from dualutils._core.types import Array
from dualutils.port import _file
from dualutils.port._conversion import Direction, convert
from dualutils.port._recipes import WeightMap
from dualutils.port._report import Report

_Target = TypeVar("_Target")


class Link:
    """Which weight of a torch model is which of a Flax model. `match` and `load` make one.

    It holds names and shapes, never values, so it serves every checkpoint of the two models.
    """

    _accepted = True  # A link that 0.2 pickled has no such attribute, and has always moved.

    def __init__(self, _weights: WeightMap, _report: Report, _accepted: bool = False) -> None:
        self._weights, self._report, self._accepted = _weights, _report, _accepted

    def __repr__(self) -> str:
        paired = len(self._weights.by_flax) + len(self._weights.custom)
        return f"<Link of {paired} Flax weights, ok={self._report.ok}>"

    @property
    def report(self) -> Report:
        """What `match` found."""
        return self._report

    def accept_findings(self) -> "Link":
        """A link that moves weights although the models differ, for differences that you mean.

        Returns:
            A new link with the same report. `save` keeps the acceptance.
        """
        return Link(self._weights, self._report, True)

    @overload
    def to_flax(self, source: Any, target: None = None, *, gradients: bool = False) -> Any: ...
    @overload
    def to_flax(self, source: Any, target: _Target, *, gradients: bool = False) -> _Target: ...
    def to_flax(self, source: Any, target: Any = None, *, gradients: bool = False) -> Any:
        """Move weights and BatchNorm statistics from torch to Flax.

        Args:
            source: A torch model, its state dict, a `ModelEMA` or its state, or any dict of arrays
                by torch name. Or a folder or file of safetensors, or a name on the Hugging Face
                hub, which is read one weight at a time.
            target: An NNX model or `ModelEMA`, which is filled in place. Or a tree, which is only
                a template: NNX state, Linen variables, a `TrainState` or just the parameters. It
                may be abstract. Each weight keeps its dtype, device and sharding. None gives dicts
                of NumPy arrays, and a new folder's path writes them to its `model.safetensors`.
            gradients: The values are gradients. Then `target` may hold only some parameters, and
                weights that are summed or shifted on the way are treated as derivatives are.

        Returns:
            The filled target.

        Raises:
            ValueError: If the link has unmatched weights or findings, or `source` or `target` does
                not fit it. Nothing has been written then.
        """
        return convert(Direction.to_flax(self._usable()), source, target, gradients)

    @overload
    def to_torch(self, source: Any, target: None = None, *, gradients: bool = False) -> Any: ...
    @overload
    def to_torch(self, source: Any, target: _Target, *, gradients: bool = False) -> _Target: ...
    def to_torch(self, source: Any, target: Any = None, *, gradients: bool = False) -> Any:
        """Move weights and BatchNorm statistics from Flax to torch. It is `to_flax` in reverse.

        Args:
            source: An NNX model or its state, Linen variables, a `TrainState`, a `ModelEMA` or its
                state, any tree of arrays like them, or a folder that `to_flax` wrote.
            target: A torch model or `ModelEMA`, which is filled in place, or a state dict, which
                is only a template. None gives a state dict of NumPy arrays. A new folder's path
                writes it, and for a model of transformers all that `from_pretrained` needs.
            gradients: As for `to_flax`.

        Returns:
            The filled target.

        Raises:
            ValueError: As for `to_flax`.
        """
        return convert(Direction.to_torch(self._usable()), source, target, gradients)

    def make_optax(
        self,
        model: Any,
        optimizer: Any,
        *,
        schedule: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None,
        max_norm: float | None = None,
    ) -> Any:
        """The optax transformation that steps as a torch optimiser does.

        It has the same parameter groups, and leaves frozen weights alone.

        Args:
            model: The torch model.
            optimizer: Its SGD, Adam, AdamW, RMSprop or Adagrad.
            schedule: The factor on each group's initial rate, as a function of the number of steps
                taken, or a list with one for each group. That is what `LambdaLR` takes, but here
                the step is a traced array.
            max_norm: Clip the gradients first, as `clip_grad_norm_(model.parameters(), max_norm)`
                does: frozen weights do not count.

        Returns:
            An `optax.GradientTransformation`, for NNX state or Linen parameters.

        Raises:
            ValueError: If the optimiser, or one of its options, has no equal in optax, or if
                `schedule` does not give the rates that the optimiser has now.
            TypeError: If JAX cannot trace `schedule`.
        """
        from dualutils.port._optimizers import rules

        return rules.make_optax(self._usable(), model, optimizer, schedule, max_norm)

    def optimizer_to_flax(
        self, model: Any, optimizer: Any, target: _Target, *, step: int | Array | None = None
    ) -> _Target:
        """Move an optimiser's moments and counters from torch to Flax.

        Args:
            model: The torch model.
            optimizer: Its optimiser.
            target: An `nnx.Optimizer`, which is filled in place. Or an optax state or a
                `TrainState`, which is only a template.
            step: The number of steps taken, which a schedule needs and torch's SGD does not count.

        Returns:
            The filled target.

        Raises:
            ValueError: If one side has a moment that the other lacks. Nothing has been written.
        """
        from dualutils.port._optimizers import moments

        filled: _Target = moments.to_flax(self._usable(), model, optimizer, target, _step(step))
        return filled

    def optimizer_to_torch(self, source: Any, model: Any, optimizer: _Target) -> _Target:
        """Move an optimiser's moments and counters from Flax to torch.

        Args:
            source: An `nnx.Optimizer`, an optax state or a `TrainState`.
            model: The torch model.
            optimizer: Its optimiser, which is filled in place. Its settings stay as they are, and
                a scheduler keeps a count of its own.

        Returns:
            `optimizer`.

        Raises:
            ValueError: If one side has a moment that the other lacks. Nothing has been written.
        """
        from dualutils.port._optimizers import moments

        moments.to_torch(self._usable(), source, model, optimizer)
        return optimizer

    def check_optimizer(
        self, model: Any, optimizer: Any, tx: Any, params: Any, *, step: int | Array | None = None
    ) -> Report:
        """Give copies of both optimisers the same gradients, and report whether they step alike.

        They are compared at the step that the torch optimiser has reached, and at its rate there.

        Args:
            model: The torch model.
            optimizer: Its optimiser.
            tx: Your own `optax.GradientTransformation`.
            params: What `tx.init` takes. It may be abstract.
            step: As for `optimizer_to_flax`.

        Returns:
            A report with one finding for each kind of difference.
        """
        from dualutils.port._optimizers import check

        return check.compare(self._usable(), model, optimizer, tx, params, _step(step))

    def save(self, path: StrPath) -> None:
        """Write the link and its report as JSON, atomically.

        Args:
            path: The file.

        Raises:
            ValueError: If `pairs` had functions that do more than rearrange and shift.
        """
        _file.write(as_path("path", path), self._weights, self._report, self._accepted)

    def _usable(self) -> WeightMap:
        report = self._report
        if report.unmatched_torch or report.unmatched_flax:
            raise ValueError(f"the link has unmatched weights, so nothing was moved.\n{report}")
        if report.findings and not self._accepted:
            raise ValueError(
                "the linked models differ, so nothing was moved. Mend them and match again, or "
                f"use link.accept_findings() if they are meant to differ.\n{report}"
            )
        return self._weights


def _step(step: int | Array | None) -> int | None:
    return None if step is None else read_step("step", step)


def load(path: StrPath) -> Link:
    """Read a link that `Link.save` wrote. It needs neither framework.

    Args:
        path: The file.

    Returns:
        The link, with the report that it had.

    Raises:
        ValueError: If the file is damaged, is no link, or comes from a newer dualutils.
    """
    return Link(*_file.read(as_path("path", path)))
