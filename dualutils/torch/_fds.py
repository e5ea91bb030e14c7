"""Feature distribution smoothing as a torch layer."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from dualutils._core import validation
from dualutils._core.types import Across, Array
from dualutils.imbalance import _layers
from dualutils.imbalance._fds import FDS, FDSState
from dualutils.torch._recomputation import is_recomputing
from dualutils.torch._stateful import StatefulModule

_REMEDY = "Run the model over the training set inside `with layer.statistics_pass():`"


def _is_first_pass(like: Tensor) -> Tensor:
    return like.new_full((), not is_recomputing(), dtype=torch.bool)


torch.library.define("dualutils::is_first_pass", "(Tensor like) -> Tensor")
torch.library.impl("dualutils::is_first_pass", "default", _is_first_pass)
torch.library.register_fake("dualutils::is_first_pass", _is_first_pass)


class FDSLayer(StatefulModule[FDSState]):
    """Calibrates features in training, and is the identity after `eval()`.

    Args:
        fds: The settings.
        feature_dim: The width D of the features.
        across: In several processes, "data" or a process group to share one state, or False to
            keep one for each.
        online: Whether training steps gather the statistics, for `end_epoch`. For the paper's
            procedure, pass False and make a `statistics_pass` after each epoch.

    >>> layer = FDSLayer(FDS(edges=[0, 1, 2], window=[0.5, 1.0, 0.5]), 1, online=False)
    >>> features, labels = torch.tensor([[0.0], [2.0], [8.0], [10.0]]), [0.1, 0.7, 1.2, 1.9]
    >>> with layer.statistics_pass():
    ...     _ = layer(features, labels)
    >>> layer(features, labels).tolist()
    [[4.0], [6.0], [4.0], [6.0]]
    """

    def __init__(
        self, fds: FDS, feature_dim: int, *, across: Across = None, online: bool = True
    ) -> None:
        validation.require_type("fds", fds, FDS)
        super().__init__(functools.partial(fds.init, feature_dim), across)
        self.fds, self.feature_dim = fds, feature_dim
        self.online, self._in_pass = validation.flag("online", online), False

    def forward(self, features: Tensor, labels: Array = None, *, mask: Array = None) -> Tensor:
        """Calibrate the features, and observe them if the layer is online or in a pass.

        Args:
            features: `(..., D)`.
            labels: `(...)` or `(..., 1)`. Evaluation needs none.
            mask: Booleans over the leading axes of `(...)`. Where it is false, rows pass through
                and are not observed.

        Returns:
            `(..., D)` features in their own dtype.
        """
        if not (self.training or self._in_pass):
            return features
        _layers.require_labels(labels)
        self._require_across_in_a_job()
        # Activation checkpointing repeats the call, whose batch has been observed.
        if not (self.online or self._in_pass) or is_recomputing():
            return self.fds.apply(self.state, features, labels, mask=mask)
        if torch.compiler.is_compiling() and torch.is_grad_enabled() and not self._in_pass:
            # A repeat runs the same graph, so an operator masks its rows when it runs.
            first = torch.ops.dualutils.is_first_pass(features.detach())
            rows = first if mask is None else first * torch.as_tensor(mask, device=first.device)
            options: dict[str, Any] = {"mask": rows, "donate": True, "across": self.across}
            self._store(self.fds.observe(self.state, features, labels, **options))
            return self.fds.apply(self.state, features, labels, mask=mask)
        calibrated, state = _layers.step(
            self.fds,
            self.state,
            features,
            labels,
            mask,
            in_pass=self._in_pass,
            across=self.across,
            donate=True,
        )
        self._store(state)
        return cast(Tensor, calibrated)

    @contextlib.contextmanager
    def statistics_pass(self) -> Iterator[None]:
        """The paper's procedure: run the model over the training set, with labels, in this block.

        Gradients are off inside it, and the layer observes the features that it has calibrated,
        in either mode. Only these count, and not what was observed before. The block's end ends
        the epoch, and waits for the device.

        Raises:
            RuntimeError: If the layer observed nothing in the block.
        """
        self._store(_layers.without_this_epoch(self.state))
        self._in_pass = True
        try:
            with torch.no_grad():
                yield
        finally:
            self._in_pass = False
        if not (self.state.tally.is_meta or self.state.tally.any()):
            raise RuntimeError(
                "FDSLayer observed nothing in statistics_pass(). Call the model that holds this "
                "layer on the training batches, with their labels, inside the block"
            )
        self.end_epoch()

    def end_epoch(self) -> None:
        """Calibrate from now on with what has been observed so far. Never communicates."""
        self._store(_layers.end_epoch(self.fds, self.state, online=self.online, remedy=_REMEDY))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Layers that 0.1.0 pickled have none of these.
        init = functools.partial(state["fds"].init, state["feature_dim"])
        state = {"_init": init, "online": True, **state, "_in_pass": False}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        """The settings, for the module's `repr`."""
        return f"{self.fds!r}, feature_dim={self.feature_dim}, online={self.online}"
