"""What the FDS layers of torch, NNX and Linen share."""

from dualutils._core import tallies
from dualutils._core.backends import backend_of
from dualutils._core.types import Across, Array
from dualutils.imbalance._fds import FDS, FDSState

# One sample, or a few, may share a bin by chance.
_TOO_MANY_FOR_CHANCE = 16


def require_labels(labels: Array) -> None:
    if labels is None:
        raise ValueError(
            "FDSLayer needs labels in training, got None. Pass them, or switch to evaluation"
        )


def step(
    fds: FDS,
    state: FDSState,
    features: Array,
    labels: Array,
    mask: Array,
    *,
    in_pass: bool,
    across: Across,
    donate: bool,
) -> tuple[Array, FDSState]:
    """Calibrate and observe. The paper's pass observes features that are already calibrated."""
    if in_pass:
        calibrated = fds.apply(state, features, labels, mask=mask)
        state = fds.observe(state, calibrated, labels, mask=mask, donate=donate, across=across)
        return calibrated, state
    state = fds.observe(state, features, labels, mask=mask, donate=donate, across=across)
    return fds.apply(state, features, labels, mask=mask), state


def without_this_epoch(state: FDSState) -> FDSState:
    zeros_like = backend_of(state.tally).xp.zeros_like
    return state._replace(
        tally=zeros_like(state.tally),
        origin=zeros_like(state.origin),
        offset=zeros_like(state.offset),
        squares=zeros_like(state.squares),
    )


def end_epoch(fds: FDS, state: FDSState, *, online: bool, remedy: str) -> FDSState:
    """`fds.end_epoch`, unless it can be seen for free that the layer would never calibrate."""
    if backend_of(state.tally).peek(state.tally) is not None and not state.seen.any():
        counts = tallies.read(state.tally)
        if not online and sum(counts) == 0:
            raise RuntimeError(
                f"FDSLayer has observed nothing: with online=False, training steps do not. {remedy}"
            )
        if len(counts) > 1 and sum(counts) == max(counts) >= _TOO_MANY_FOR_CHANCE:
            raise ValueError(
                f"all of this epoch's labels lie in one bin of {fds!r}, which leaves nothing to "
                "smooth. Use edges=dualutils.imbalance.bin_edges(labels)"
            )
    return fds.end_epoch(state)
