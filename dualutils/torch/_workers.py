"""DataLoader workers that outlive a scheduler's signal.

Launchers signal every process of a job. A worker that died of it would make the loop raise before
it has saved. Workers catch the signals, and neither block nor ignore them, which the programs that
a dataset starts would inherit. A worker whose parent has gone ends by itself.
"""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, n)]
_SECONDS_TO_END = 5


def surviving(context: BaseContext | str | None) -> Any:
    """A `multiprocessing_context` like this one, whose workers must each call `catch_signals`."""
    if os.name != "posix":
        return context
    if not isinstance(context, BaseContext):
        context = multiprocessing.get_context(context)
    if context.get_start_method() == "fork":
        return _Context("fork")
    with _held_back():
        resource_tracker.ensure_running()  # SIGUSR1 would end it too.
    # Never forkserver: its server dies of the signal, and the workers follow it.
    return _Context("spawn")


def catch_signals() -> None:
    """Call this in the worker, after torch has set its own handlers."""
    worker = multiprocessing.current_process()
    if not isinstance(worker, _Worker):
        return
    pid = os.getpid()

    def handle(number: int, frame: object) -> None:
        if os.getpid() != pid:  # A fork of the dataset's own.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif worker.is_dismissed.value:
            os._exit(0)  # As torch's handler does: it reports any other end as a failure.

    for number in _SIGNALS:
        signal.signal(number, handle)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


@contextlib.contextmanager
def _held_back() -> Iterator[None]:
    """A process that starts in this block inherits the mask, so is safe before it has handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Worker(BaseProcess):
    def __init__(self, method: str, **options: Any) -> None:
        super().__init__(**options)
        self._start_method = method
        self.is_dismissed = multiprocessing.RawValue("b", False)

    @staticmethod
    def _Popen(worker: "_Worker") -> Any:
        context: Any = multiprocessing.get_context(worker._start_method)
        with _held_back():
            handle = context.Process._Popen(worker)

        # On the handle, since that is what multiprocessing calls as Python exits.
        def terminate() -> None:
            worker.is_dismissed.value = True
            type(handle).terminate(handle)
            handle.wait(_SECONDS_TO_END)
            handle.kill()  # If it is stuck outside Python, where no handler runs.

        handle.terminate = terminate
        return handle


class _Context(BaseContext):
    def __init__(self, method: str) -> None:
        self._name = method

    def Process(self, **options: Any) -> _Worker:
        return _Worker(self._name, **options)
