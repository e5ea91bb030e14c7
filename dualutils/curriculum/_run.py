"""The settings that `DataParameters.for_run` returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualutils._core import states, upgrades, validation
from dualutils._core.arrays import to_numpy
from dualutils._core.backends import backend_for, backend_of
from dualutils._core.logits.batches import Batch
from dualutils._core.protocol import Backend
from dualutils._core.trees import replace
from dualutils._core.types import Array
from dualutils.curriculum import _review, _selection
from dualutils.curriculum._base import Curriculum, Numbers, Stepped
from dualutils.curriculum._review import Plan, Status
from dualutils.curriculum._selection import RunState

FEWEST_EPOCHS, FEWEST_SAMPLES = 8, 200
_HELD_SHARE, _MOST_HELD = 0.1, 2048


@dataclass(frozen=True, kw_only=True)
class RunParameters(Curriculum):
    """Cross-entropy that leaves out the likely wrong labels, once the model memorises them.

    Get it from `DataParameters.for_run`.

    Args:
        num_instances: The size of the dataset.
        batch_size: How many samples one optimiser step sees. A call with more indices is taken
            to have one for each token.
        epochs: How many times the run will see each sample.
        held_out: The share of the samples whose loss counts for nothing in the first half of the
            run. At 0, the loss is plain cross-entropy.
    """

    num_instances: int
    batch_size: int = 1
    epochs: float
    held_out: float

    def __post_init__(self) -> None:
        validation.set_fields(
            self,
            num_instances=validation.integer("num_instances", self.num_instances, minimum=0),
            batch_size=validation.integer("batch_size", self.batch_size),
            epochs=validation.number("epochs", self.epochs, 0, above=True),
            held_out=validation.number("held_out", self.held_out, 0, 0.5),
        )

    def init(self, like: Array = None) -> RunState:
        """A new state, of float32 tables.

        Args:
            like: An array whose backend and device the state takes. Without it, the state is on
                the default backend, and the first step moves it to the logits.
        """
        return states.place(_selection.new_state(self.num_instances), like, backend_for(like))

    def compute(self, state: RunState) -> dict[str, Any]:
        """What the rule has done, from `state`. Waits for the device.

        Returns:
            - `wrong_share`: the estimated share of wrong labels. Labels that the model cannot
              predict count as wrong. NaN if no sample has been held out for an epoch.
            - `began`: the epoch after which samples were first left out, or None.
            - `left_out`: the indices that are left out now, the most doubtful first.
            - `history`: arrays with an entry for each of up to 64 epochs: `epoch`, `wrong_share`,
              the share `left_out`, and the mean probability of the label among the `trained` and
              the `held_out` samples.
        """
        samples, _, _, numbers, rows = map(to_numpy, self._own(state))
        status, margins = Status(*numbers.tolist()), _selection.mean_margin(samples)
        out = np.flatnonzero(margins < status.threshold)
        history = dict(zip(_review.HISTORY, rows[rows[:, 0] > 0].T, strict=True))
        history["held_out"][history["held_out"] == 0] = math.nan
        history["wrong_share"][history["wrong_share"] == 1] = math.nan
        return {
            "wrong_share": status.share if status.share < 1 else math.nan,
            "began": status.began or None,
            "left_out": out[np.argsort(margins[out], kind="stable")],
            "history": history,
        }

    def _own(self, state: Any) -> RunState:
        own = validation.require_state("state", state, RunState)
        if own.samples is None:  # A pickle of 0.2.0, which had its temperatures in second place.
            own = RunState(**upgrade_state({"log_instance": own[1]}))
        states.require_shape("state", own.samples, (self.num_instances, 3), self)
        return own

    def _run(
        self,
        backend: Backend,
        state: RunState,
        batch: Batch,
        indices: Array,
        numbers: Numbers,
        used: Any,
        options: dict[str, Any],
    ) -> Stepped:
        plan = Plan(
            self.num_instances, self.batch_size, self.epochs, self.held_out, self.epochs / 2
        )
        return _selection.step(backend, state, batch, indices, numbers, used, plan=plan, **options)

    def _temperature(
        self, backend: Backend, state: RunState, given: Any, labels: Array, indices: Array
    ) -> Array:
        return _selection.temperature(backend, state, labels, indices)

    def _hardest(self, backend: Backend, state: RunState, n: int) -> Array:
        return _selection.lowest_margins(backend, state, n=n)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(_upgrade_settings(fields) if "patience" in fields else fields)


def held_out_share(num_instances: int, epochs: float) -> float:
    if epochs < FEWEST_EPOCHS or num_instances < FEWEST_SAMPLES:
        return 0.0
    return min(_HELD_SHARE, _MOST_HELD / num_instances)


def upgrade_state(old: Mapping[str, Any]) -> dict[str, Any]:
    """0.2.0 gave each sample a temperature. Those above 2 stay out, and the rule starts anew."""
    log = old["log_instance"]
    backend = backend_of(log)
    xp, state = backend.xp, _selection.new_state(log.shape[0])
    hot = xp.astype(log > math.log(2), log.dtype)
    samples = xp.stack([hot * log * (_review.NOBODY * 1e10), hot, xp.zeros_like(hot)], axis=1)
    return replace(state, samples=samples)._asdict()


def _upgrade_settings(old: Mapping[str, Any]) -> dict[str, Any]:
    """0.2.0 kept the length of the run only in its rate, 400 / (epochs + 20)."""
    size, epochs = old["num_instances"], max(round(400 / max(old["instance_lr"], 1e-6) - 20, 6), 1)
    return vars(
        RunParameters(num_instances=size, epochs=epochs, held_out=held_out_share(size, epochs))
    )


upgrades.register(
    ("gauge", "log_instance", "instance_velocity", "log_class", "class_velocity"),
    "histograms",
    upgrade_state,
)
upgrades.register(
    (
        *("patience", "window", "num_instances", "num_classes", "momentum", "bounds"),
        *(f"{kind}_{x}" for kind in ("class", "instance") for x in ("lr", "init", "decay")),
    ),
    "held_out",
    _upgrade_settings,
)
