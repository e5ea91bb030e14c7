"""Adapters for Flax's Linen API. Those in `dualutils.flax` are for NNX."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from dualutils._core import validation
from dualutils._core.types import Across, Array
from dualutils.imbalance._fds import FDS, FDSState, require_labels

__all__ = ["FDSLayer"]

_COLLECTION = "fds"


class FDSLayer(nn.Module):
    """Observes and calibrates features when the "fds" collection is mutable; else the identity.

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

    def __post_init__(self) -> None:
        validation.require_type("fds", self.fds, FDS)
        super().__post_init__()

    def __call__(
        self,
        features: Array,
        labels: Array = None,
        *,
        mask: Array = None,
        deterministic: bool | None = None,
    ) -> Array:
        """Calibrate `(..., feature_dim)` features. Labels are needed only in training.

        `deterministic` chooses evaluation or training outright, as it does for `nn.Dropout`.
        """
        if self.is_initializing():
            self._store(self._load())
            return features
        if deterministic is None:
            deterministic = not self.is_mutable_collection(_COLLECTION)
        if deterministic:
            return features
        require_labels(labels)
        # Linen's apply is pure, so the caller's variables are not donated.
        state = self.fds.observe(self._load(), features, labels, mask=mask, across=self.across)
        self._store(state)
        return self.fds.apply(state, features, labels, mask=mask)

    def end_epoch(self) -> None:
        """Calibrate from now on with what has been observed so far. Never communicates."""
        self._store(self.fds.end_epoch(self._load()))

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
