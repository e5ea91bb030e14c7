"""Feature distribution smoothing as an NNX layer."""

from dualutils._core import validation
from dualutils._core.types import Across, Array
from dualutils.flax._stateful import StatefulModule
from dualutils.imbalance._fds import FDS, FDSState, require_labels


class FDSLayer(StatefulModule[FDSState]):
    """Observes and calibrates features in training, and is the identity after `eval()`.

    >>> layer = FDSLayer(FDS(edges=[0, 1, 2], window=[0.5, 1.0, 0.5]), feature_dim=1)
    >>> features, labels = [[0.0], [2.0], [8.0], [10.0]], [0.1, 0.7, 1.2, 1.9]
    >>> _ = layer(features, labels)
    >>> layer.end_epoch()
    >>> layer(features, labels).tolist()
    [[4.0], [6.0], [4.0], [6.0]]
    """

    def __init__(self, fds: FDS, feature_dim: int, *, across: Across = None) -> None:
        validation.require_type("fds", fds, FDS)
        super().__init__(fds.init(feature_dim), across)
        self.fds, self.feature_dim = fds, feature_dim

    def __call__(self, features: Array, labels: Array = None, *, mask: Array = None) -> Array:
        """Calibrate `(..., feature_dim)` features. Labels are needed only in training."""
        if self.deterministic:
            return features
        require_labels(labels)
        state = self.fds.observe(
            self.state, features, labels, mask=mask, donate=True, across=self.across
        )
        self._store(state)
        return self.fds.apply(state, features, labels, mask=mask)

    def end_epoch(self) -> None:
        """Calibrate from now on with what has been observed so far. Never communicates."""
        self._store(self.fds.end_epoch(self.state))
