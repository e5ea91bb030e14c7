"""Feature distribution smoothing as a torch layer."""

import functools

from torch import Tensor

from dualutils._core import validation
from dualutils._core.types import Across, Array
from dualutils.imbalance._fds import FDS, FDSState, require_labels
from dualutils.torch._stateful import StatefulModule


class FDSLayer(StatefulModule[FDSState]):
    """Observes and calibrates features in training, and is the identity after `eval()`.

    >>> import torch
    >>> layer = FDSLayer(FDS(edges=[0, 1, 2], window=[0.5, 1.0, 0.5]), feature_dim=1)
    >>> features, labels = torch.tensor([[0.0], [2.0], [8.0], [10.0]]), [0.1, 0.7, 1.2, 1.9]
    >>> _ = layer(features, labels)
    >>> layer.end_epoch()
    >>> layer(features, labels).tolist()
    [[4.0], [6.0], [4.0], [6.0]]
    """

    def __init__(self, fds: FDS, feature_dim: int, *, across: Across = None) -> None:
        validation.require_type("fds", fds, FDS)
        super().__init__(functools.partial(fds.init, feature_dim), across)
        self.fds, self.feature_dim = fds, feature_dim

    def forward(self, features: Tensor, labels: Array = None, *, mask: Array = None) -> Tensor:
        """Calibrate `(..., feature_dim)` features. Labels are needed only in training."""
        if not self.training:
            return features
        require_labels(labels)
        self._require_across_in_a_job()
        state = self.fds.observe(
            self.state, features, labels, mask=mask, donate=True, across=self.across
        )
        self._store(state)
        calibrated: Tensor = self.fds.apply(state, features, labels, mask=mask)
        return calibrated

    def end_epoch(self) -> None:
        """Calibrate from now on with what has been observed so far. Never communicates."""
        self._store(self.fds.end_epoch(self.state))

    def extra_repr(self) -> str:
        return f"{self.fds!r}, feature_dim={self.feature_dim}"
