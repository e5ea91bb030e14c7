"""How the processes agree to save or to stop, without waiting for each other at every step."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dualutils._core.processes import running

_SECONDS_BETWEEN = 0.1
_MAX_STEPS_BETWEEN = 32


class Votes:
    """Each vote travels while the next steps run, and is counted when the next one is cast.

    It also carries the number of steps until then, so that all processes vote at the same steps.
    """

    def __init__(self) -> None:
        group = running()
        self._group = group if group is not None and group.size() > 1 else None
        self._count: Callable[[], NDArray[np.int32]] | None = None
        self._gap = self._left = self._steps = 1
        self._cast_at = time.monotonic()

    def poll(self, signal: int, due: bool) -> tuple[int, bool]:
        """A signal that any process has had, or 0; and whether any wants to save."""
        if self._group is None:
            return signal, due
        self._left -= 1
        if self._left:
            return 0, False
        agreed = self.settle()
        before, self._cast_at = self._cast_at, time.monotonic()
        wanted = _SECONDS_BETWEEN * self._steps / max(self._cast_at - before, 1e-9)
        # Negative, so that the shortest wins. It doubles at most, as a first step may be unusual.
        gap = -max(1, min(int(wanted), 2 * self._gap, _MAX_STEPS_BETWEEN))
        self._count = self._group.start_max(
            np.array([signal, due and not agreed[1], gap], np.int32)
        )
        self._left = self._steps = self._gap
        return agreed

    def settle(self) -> tuple[int, bool]:
        """Count the vote that is under way."""
        if self._count is None:
            return 0, False
        (signal, due, gap), self._count = self._count().tolist(), None
        self._gap = -gap
        return signal, bool(due)
