"""Noticing that a scheduler is about to end the job, in time to save."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import Any, Self

from dualutils._core import validation
from dualutils._core.processes import failing_together

_DEFAULT_SIGNALS = tuple(getattr(signal, n) for n in ("SIGTERM", "SIGUSR1") if hasattr(signal, n))


class Preemption:
    """A context in which a scheduler's signal sets a flag, and does not end the process.

    The loop asks `requested` between steps, then saves and stops. The earlier handlers are not
    called meanwhile, and are put back at the end. Enter it on the main thread, and wait for
    the last save inside it, where a second signal cannot cut that short.

    Args:
        signals: The signals to catch. Schedulers send SIGTERM shortly before they kill a job, and
            SLURM's `--signal=USR1@120` sends SIGUSR1 two minutes before its time is up.

    >>> with Preemption() as preemption:
    ...     before = preemption.requested()
    ...     signal.raise_signal(signal.SIGTERM)
    ...     before, preemption.requested()
    (False, True)
    """

    def __init__(self, signals: Iterable[int] = _DEFAULT_SIGNALS) -> None:
        try:
            self._signals = list(dict.fromkeys(map(signal.Signals, signals)))
        except (TypeError, ValueError):
            raise TypeError(
                f"signals must be a sequence such as (signal.SIGTERM,), got {signals!r}"
            ) from None
        if not self._signals or {each.name for each in self._signals} & {"SIGKILL", "SIGSTOP"}:
            raise ValueError(f"signals must be one or more that can be caught, got {signals!r}")
        self._earlier_handlers: dict[int, Any] = {}
        self._pid: int | None = None
        self._number = 0  # Of a signal that this process, or any, has had.

    def requested(self, *, collective: bool = False) -> bool:
        """Whether to save and stop. Once it is True, it stays so.

        Args:
            collective: Whether every process calls this, at the same step. All then get True if
                any has had a signal, at the cost of one small exchange. Use it whenever the step
                or the save communicates, as signals reach the processes at different times.
        """
        with failing_together("requested", validation.flag("collective", collective)) as meeting:
            if self._pid is None:
                raise RuntimeError("no signal is being caught; use `with Preemption() as ...:`")
            meeting.note = self._number
        # Not `self._number`: a signal that came during the exchange counts from the next one.
        if agreed := max(meeting.notes):
            self._number = agreed
        return bool(agreed)

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("Preemption must be entered on the main thread, which gets signals")
        if self._earlier_handlers:
            raise RuntimeError("this Preemption has already been entered")
        self._pid = os.getpid()
        for number in self._signals:
            self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            # None stands for a handler that Python did not install, and cannot put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        self._number = number
        # A forked child inherits this handler, and `Process.terminate` must still end it.
        if number == signal.SIGTERM and os.getpid() != self._pid:
            self.__exit__()
            signal.raise_signal(number)
