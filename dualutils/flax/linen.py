"""Adapters for Flax's Linen API. Those in `dualutils.flax` are for NNX."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from dualutils._core import validation
from dualutils._core.types import Across, Array
from dualutils.imbalance import _layers
from dualutils.imbalance._fds import FDS, FDSState

__all__ = ["FDSLayer"]

_COLLECTION = "fds"
_REMEDY = 'Apply the model to the training set with mutable="fds", and keep what it returns'


class FDSLayer(nn.Module):
    """Calibrates features in training, and observes them while the "fds" collection is mutable.

    Attributes:
        fds: The settings.
        feature_dim: The width D of the features.
        across: Under `pmap` or `shard_map`, the name of the batch's axis.
        online: Whether training steps gather the statistics. For the paper's procedure, pass False
            and leave "fds" immutable in training. After each epoch, apply the model to the training
            set with "fds" mutable, which observes the calibrated features, and then `end_epoch`.
        parent: Linen's own: the module that holds this one.
        name: Linen's own: this layer's key among the variables.

    >>> import jax
    >>> layer = FDSLayer(FDS(edges=[0, 1, 2], window=[0.5, 1.0, 0.5]), feature_dim=1)
    >>> features, labels = jnp.array([[0.0], [2.0], [8.0], [10.0]]), [0.1, 0.7, 1.2, 1.9]
    >>> variables = layer.init(jax.random.key(0), features)
    >>> _, variables = layer.apply(variables, features, labels, mutable="fds")
    >>> _, variables = layer.apply(variables, method="end_epoch", mutable="fds")
    >>> layer.apply(variables, features, labels, mutable="fds")[0].tolist()
    [[4.0], [6.0], [4.0], [6.0]]
    """

    fds: FDS
    feature_dim: int
    across: Across = dataclasses.field(default=None, kw_only=True)
    online: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        validation.require_type("fds", self.fds, FDS)
        validation.flag("online", self.online)
        super().__post_init__()

    def __call__(
        self,
        features: Array,
        labels: Array = None,
        *,
        mask: Array = None,
        deterministic: bool | None = None,
    ) -> Array:
        """Calibrate the features, and observe them if the "fds" collection is mutable.

        Args:
            features: `(..., D)`.
            labels: `(...)` or `(..., 1)`. Evaluation needs none.
            mask: Booleans over the leading axes of `(...)`. Where it is false, rows pass through
                and are not observed.
            deterministic: True for evaluation, where the layer is the identity, and False for
                training, as for `nn.Dropout`. None trains if "fds" is mutable. With `online=False`
                it is not mutable in a training step, which must therefore say False.

        Returns:
            `(..., D)` features in their own dtype.
        """
        if self.is_initializing():
            self._store(self._load())
            return features
        mutable = self.is_mutable_collection(_COLLECTION)
        if deterministic is None:
            if not (self.online or mutable or labels is None):
                raise ValueError(
                    "FDSLayer with online=False cannot tell a training step from evaluation. "
                    "Pass it deterministic=False in training, and True in evaluation"
                )
            deterministic = not mutable
        if deterministic:
            return features
        _layers.require_labels(labels)
        if not (self.online or mutable):
            return self.fds.apply(self._load(), features, labels, mask=mask)
        calibrated, state = _layers.step(
            self.fds,
            self._load(),
            features,
            labels,
            mask,
            in_pass=not self.online,
            across=self.across,
            donate=False,  # Linen's apply is pure, so the caller's variables must stay.
        )
        self._store(state)
        return calibrated

    def end_epoch(self) -> None:
        """Calibrate from now on with what has been observed so far. Never communicates."""
        self._store(_layers.end_epoch(self.fds, self._load(), online=self.online, remedy=_REMEDY))

    def _load(self) -> FDSState:
        if self.is_initializing():
            return FDSState(*map(jnp.asarray, self.fds.init(self.feature_dim)))
        if not self.has_variable(_COLLECTION, "tally"):
            raise ValueError(
                f'variables must hold the "{_COLLECTION}" collection that init returned, but have '
                f"none for the FDSLayer at /{'/'.join(self.path)}"
            )
        return FDSState(*[_uncast(self.get_variable(_COLLECTION, f)) for f in FDSState._fields])

    def _store(self, state: FDSState) -> None:
        if not self.is_mutable_collection(_COLLECTION):
            raise ValueError(
                f'the "{_COLLECTION}" collection must be mutable for an FDSLayer to change it; '
                f'pass mutable=["{_COLLECTION}"]'
            )
        for name, value in state._asdict().items():
            self.put_variable(_COLLECTION, name, value)


def _uncast(x: Array) -> Array:
    """Keep the sums in float32, even if all of the model's variables were cast."""
    return jnp.asarray(x, jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else None)
